"""Tries the hook's options on a workload, and chooses among them."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from .contenders import hook_variants, in_a_group_of_one, stock, synchronises
from .steps import Workload
from .table import printing_rows
from .trial import Result, Trial, find_largest_batch, run_trial

LEVEL = 1.03  # Figures within this factor count as equal.


@dataclass
class Preview:
    """``fastest`` and ``smallest`` are among the contenders that agree with stock, if any does."""

    trial: Trial
    fastest: Result | None
    smallest: Result | None
    is_on_gpu: bool
    is_synchronised: bool

    @property
    def agrees(self) -> bool | None:
        return self.trial.agrees


def _seconds(result: Result) -> float:
    assert result.cost is not None
    return result.cost.seconds


def _total(result: Result) -> float:
    assert result.cost is not None
    return result.cost.total


def _best(results: list[Result], *measures: Callable[[Result], float]) -> Result | None:
    """Each measure decides among those that are level in the ones before, and then their order."""
    for measure in measures:
        least = min(map(measure, results), default=0)
        results = [result for result in results if measure(result) <= LEVEL * least]
    return next(iter(results), None)


def choose(trial: Trial) -> tuple[Result | None, Result | None]:
    """Return the fastest and the smallest."""
    usable = [result for result in trial.others if result.cost and result.agrees]
    return _best(usable, _seconds, _total), _best(usable, _total, _seconds)


def try_options(
    workload: Workload,
    options: dict[str, bool],
    channels_last: bool,
    compile: dict | None,
    timed_steps: int | None,
) -> Preview:
    """Prints the table. ``options`` are tried first, and ``channels_last`` holds for stock too."""
    is_on_gpu, sync = workload.device.type == 'cuda', options.get('sync', False)
    is_synchronised = synchronises(workload.model, sync)
    peer = stock(workload.device, sync, channels_last, compile)
    variants = hook_variants(workload, options, channels_last, compile)
    with ExitStack() as stack:
        if is_synchronised:
            stack.enter_context(in_a_group_of_one(workload.device))
        names = [contender.name for contender in (peer, *variants)]
        print_row = stack.enter_context(printing_rows(names, then='the largest batch'))
        steps = timed_steps or (20 if is_on_gpu else 3)
        trial = run_trial(workload, peer, variants, steps, print_row)
        if is_on_gpu and workload.batch_size:
            # Running out of memory while a graph is captured can leave CUDA unusable.
            eager = [r for r in trial.others if not (r.is_broken or r.contender.graphs)]
            smallest = _best([result for result in eager if result.cost], _total)
            for result in (trial.stock, *([smallest] if smallest else eager[:1])):
                find_largest_batch(workload, result)
    return Preview(trial, *choose(trial), is_on_gpu, is_synchronised)
