"""Measures a stock model and its contenders, and holds each against it."""

import gc
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import nn

from ..conversion import ConversionError
from ..conversion.outcomes import Outcome, outcomes
from ..launch import UsageError
from ..layers.base import ActivatedNorm
from ..ops import self_check
from .agreement import Agreement, Yardstick, first_and_settled, verdict_of
from .contenders import Contender, entered, free_memory
from .measure import growth, largest_that_fits, median_and_spread, seconds_per_call
from .models import cause_of, quietly
from .steps import Step, Workload

DOES_NOT_FIT = "it does not fit in the GPU's memory"
CHECK_DOES_NOT_FIT = "the first-use check of our kernels does not fit in the GPU's memory"
NEEDS_ITS_LAYOUT = 'the model calls view() on a tensor that must be channels-first for that'
LARGEST_BATCH = 4096


@dataclass
class Cost:
    """Bytes. All but the total are beyond the weights and the optimiser's state."""

    first_peak: int  # The highest of the first steps, in which the optimiser's state is made too.
    held: int  # By a forward, for its backward.
    peak: int
    total: int  # On a GPU, all that torch has reserved.
    seconds: float = 0  # The median.
    spread: float | None = None  # Of the times, if there are several.


@dataclass
class Result:
    """It has a cost, or else a failure."""

    contender: Contender
    cost: Cost | None = None
    failure: str | None = None
    agreements: list[Agreement] = field(default_factory=list)
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    converted: int = 0
    largest_batch: int | None = None

    @property
    def fused(self) -> int:
        return sum(outcome.fused is not None for outcome in self.outcomes.values())

    @property
    def agrees(self) -> bool | None:
        return verdict_of(self.agreements)

    @property
    def is_broken(self) -> bool:
        harmless = None, DOES_NOT_FIT, CHECK_DOES_NOT_FIT, NEEDS_ITS_LAYOUT
        return self.failure not in harmless or self.agrees is False


@dataclass
class Trial:
    stock: Result
    others: list[Result]
    is_compared_without_loss: bool = False

    @property
    def applicable(self) -> list[Result]:
        return [r for r in self.others if r.failure != NEEDS_ITS_LAYOUT] or self.others

    @property
    def agrees(self) -> bool | None:
        """False if any contender disagrees or fails, and None if any is undecided."""
        if any(result.is_broken for result in self.others):
            return False
        return all(result.agrees for result in self.applicable) or None


@contextmanager
def _noting_failure(result: Result) -> Iterator[None]:
    """The others can still be measured."""
    try:
        yield
    except (ConversionError, UsageError):
        raise
    except Exception as error:
        result.cost, result.failure = None, cause_of(error)
        is_laid_out = (result.contender.options or {}).get('channels_last')
        if isinstance(error, torch.cuda.OutOfMemoryError):
            files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
            result.failure = CHECK_DOES_NOT_FIT if self_check.__file__ in files else DOES_NOT_FIT
        elif is_laid_out and 'view size is not compatible' in str(error):
            result.failure = NEEDS_ITS_LAYOUT


@contextmanager
def _model_of(result: Result, workload: Workload) -> Iterator[nn.Module]:
    """Afterwards it notes what became of the norms, also if the model failed to run."""
    with entered(result.contender, workload) as model:
        try:
            yield model
        finally:
            if not result.fused:
                result.outcomes = outcomes(model)
            result.converted = sum(isinstance(layer, ActivatedNorm) for layer in model.modules())


def _memory(step: Step, first_steps: int) -> Cost:
    device = step.workload.device
    first_peak = max(growth(step, device).peak for _ in range(first_steps))
    free_memory()  # What cuDNN took to try out its algorithms is not needed again.
    held, _, peak = growth(step, device)
    if device.type == 'cuda':
        return Cost(first_peak, held, peak, torch.cuda.max_memory_reserved())
    return Cost(first_peak, held, peak, step.lasting_bytes() + peak)


def _measure_together(workload: Workload, results: Sequence[Result], timed_steps: int) -> None:
    with ExitStack() as stack:
        running: list[tuple[Result, Step, list[float]]] = []
        for result in results:
            with _noting_failure(result):
                model = stack.enter_context(_model_of(result, workload))
                step = Step(workload, model, result.contender.compile)
                result.cost = _memory(step, result.contender.first_steps)
                running.append((result, step, []))
        for _ in range(timed_steps):  # In turns, so that noise reaches all alike.
            for result, step, times in running:
                with _noting_failure(result):
                    if result.cost is not None:
                        times.append(seconds_per_call(step, workload.device))
                        result.cost.seconds, result.cost.spread = median_and_spread(times)


@quietly()
def measure(workload: Workload, results: Sequence[Result], timed_steps: int) -> None:
    """A GPU holds one contender at a time, and so does the compiler's cache."""
    is_on_gpu = workload.device.type == 'cuda'
    is_alone = [is_on_gpu or result.contender.compile is not None for result in results]
    together = [result for result, alone in zip(results, is_alone) if not alone]
    singles = [[result] for result, alone in zip(results, is_alone) if alone]
    for group in filter(None, (together, *singles)):
        gc.collect()  # An earlier model that is freed during a step would lower its peak.
        free_memory()
        _measure_together(workload, group, timed_steps)
        if is_on_gpu and (cost := group[0].cost):
            # What outlives the row, such as the caller's tensors and workspaces, is not its own.
            # The gaps around those do count, since the row fills them before it reserves more.
            free_memory()
            cost.total -= torch.cuda.memory_allocated()


def _yardstick(workload: Workload, stock: Contender) -> Yardstick:
    """On as many of the samples as fit."""
    while True:
        free_memory()
        try:
            return Yardstick(workload, stock)
        except torch.cuda.OutOfMemoryError as error:
            if (workload.batch_size or 0) <= 2:
                message = 'The stock model does not fit in the GPU. Give smaller samples.'
                raise UsageError(message) from error
        workload = replace(workload, batch_size=max(2, (workload.batch_size or 0) // 2))


def _yardsticks(workload: Workload, trial: Trial) -> Iterator[Yardstick]:
    """In float32, and then in the workload's type if that is another."""
    stock, dtype, size = trial.stock.contender, workload.dtype, workload.batch_size
    if size and dtype != torch.float32:
        size = min(size, max(4, size // 2))  # Float32 takes twice the memory.
    exact = _yardstick(replace(workload, dtype=torch.float32, batch_size=size), stock)
    if workload.without_loss and not exact.is_conclusive:  # As when a detector samples its boxes.
        with suppress(UsageError):
            workload = replace(workload.without_loss(), set_up=workload.set_up)
            exact = _yardstick(replace(workload, batch_size=size), stock)
            trial.is_compared_without_loss = True
    yield exact
    if dtype != torch.float32:
        yield _yardstick(replace(workload, dtype=dtype), stock)


def _compare(result: Result, yardstick: Yardstick) -> None:
    free_memory()
    with _noting_failure(result):
        with _model_of(result, yardstick.workload) as model:
            found = first_and_settled(yardstick.workload, model, result.contender.first_steps)
        del model  # Judging may run the stock model again.
        result.agreements += yardstick.judge(found)


@quietly()
def run_trial(
    workload: Workload,
    stock: Contender,
    others: Sequence[Contender],
    timed_steps: int = 0,
    on_result: Callable[[Result], None] | None = None,
) -> Trial:
    """With ``on_result`` each row is finished before the next begins, so none takes turns."""
    trial = Trial(Result(stock), list(map(Result, others)))
    measure(workload, [trial.stock] if on_result else [trial.stock, *trial.others], timed_steps)
    if trial.stock.is_broken:
        cure = ' Try it in float32.' * (workload.dtype != torch.float32)
        cure += ' Try it uncompiled.' * (stock.compile is not None)
        raise UsageError(f'The stock model cannot train: {trial.stock.failure}.{cure}')
    if on_result:
        on_result(trial.stock)
    yardsticks = list(_yardsticks(workload, trial))
    for result in trial.others:
        if on_result:
            measure(workload, [result], timed_steps)
        for yardstick in yardsticks:
            if not result.is_broken:
                _compare(result, yardstick)
        if on_result:
            on_result(result)
    return trial


def _fits(workload: Workload, contender: Contender, batch_size: int) -> bool:
    free_memory()
    try:
        with entered(contender, workload) as model:
            step = Step(replace(workload, batch_size=batch_size), model, contender.compile)
            for _ in range(contender.first_steps + 1):
                step()
    except (RuntimeError, ValueError):  # Also an operator's limit, or a norm's of two values.
        return False
    return True


@quietly()
def find_largest_batch(workload: Workload, result: Result) -> None:
    """By real steps, until the GPU runs out of memory."""
    assert workload.batch_size is not None
    fits = partial(_fits, workload, result.contender)
    result.largest_batch = largest_that_fits(fits, workload.batch_size, LARGEST_BATCH)
    free_memory()
