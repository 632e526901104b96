"""Whether two models agree, as far as rounding lets anyone tell.

No fixed tolerance fits: a deep net amplifies rounding, and a value beside a ReLU's kink may fall on
either side. So the stock model runs twice more, with its weights nudged one way and then the other,
which takes such a value across in one of the two. That movement is each tensor's yardstick.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from mmengine.runner import set_random_seed
from torch import Tensor, nn

from .contenders import Contender, entered
from .steps import Step, Workload

NUDGES = {torch.float32: 2e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}
MARGIN = 4  # A tensor may differ by so many yardsticks.
LOOSEST_LIMIT = 0.5  # Beyond it, a wrong result would pass too.
MOST_DIRECTIONS = 3  # One may barely move the value at a kink, so a doubt gets more.
KINDS = 'outputs', 'gradients', 'running statistics'


class Results(NamedTuple):
    """Of one step, on the CPU. Models may name a tensor differently, but keep the order."""

    tensors: dict[str, list[tuple[str, Tensor]]]  # By kind.
    batches_counted: list[tuple[str, int]]  # By each norm that counts them.


class Agreement(NamedTuple):
    """Of one kind of tensor. ``error`` and ``limit`` are relative, and over all of them."""

    kind: str
    dtype: torch.dtype
    error: float
    limit: float
    beyond_limit: list[str]

    @property
    def is_conclusive(self) -> bool:
        return bool(self.beyond_limit) or self.limit < LOOSEST_LIMIT


def verdict_of(agreements: Sequence[Agreement]) -> bool | None:
    """None if even float32 is too noisy to tell. Half precision often is."""
    if any(each.beyond_limit for each in agreements):
        return False
    exact = [each for each in agreements if each.dtype == torch.float32]
    return (bool(exact) and all(each.is_conclusive for each in exact)) or None


@contextmanager
def _comparably() -> Iterator[None]:
    """Dropout draws its mask in the order of memory, so it gets the same layout in every model.

    TF32 is off, since it would round a float32 convolution as half precision does.
    """
    real = F.dropout

    def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
        return real(input.contiguous() if p and training else input, p, training, inplace)

    with (
        mock.patch.object(F, 'dropout', dropout),
        torch.backends.cudnn.flags(torch.backends.cudnn.enabled, allow_tf32=False),
    ):
        yield


def _results(workload: Workload, model: nn.Module) -> Results:
    start = list(workload.model.buffers())
    with torch.no_grad():
        for buffer, value in zip(model.buffers(), start, strict=True):
            buffer.copy_(value)
    step = Step(workload, model)
    set_random_seed(0)  # For dropout, and for sampling in a loss.
    outputs = [(f'output {i}', y) for i, y in enumerate(step())]
    gradients = [(name, p.grad) for name, p in model.named_parameters() if p.grad is not None]
    statistics = [(name, buffer) for name, buffer in model.named_buffers() if '.running_' in name]
    tensors = {
        kind: [(name, tensor.to('cpu', copy=True)) for name, tensor in named]
        for kind, named in zip(KINDS, (outputs, gradients, statistics))
    }
    counted = [
        (name.rpartition('.')[0], int(buffer) - int(before))
        for (name, buffer), before in zip(model.named_buffers(), start)
        if name.endswith('num_batches_tracked')
    ]
    return Results(tensors, counted)


def _distances(kind: str, expected: Results, others: Sequence[Results]) -> Tensor:
    """For each tensor, the farthest of the others."""
    rows = [
        [
            (a.double() - b.double()).norm().item() if a.shape == b.shape else math.inf
            for (_, a), (_, b) in zip(expected.tensors[kind], other.tensors[kind], strict=True)
        ]
        for other in others
    ]
    return torch.tensor(rows, dtype=torch.float64).amax(0)


def first_and_settled(workload: Workload, model: nn.Module, first_steps: int) -> list[Results]:
    """Of the first step, and of the one after its ``first_steps``."""
    with _comparably():
        first = _results(workload, model)
        for _ in range(first_steps - 1):
            Step(workload, model)()
        return [first, _results(workload, model)]


class Yardstick:
    """One eager step of the stock model with no optimiser, and how far rounding moves it."""

    def __init__(self, workload: Workload, stock: Contender) -> None:
        self.workload = replace(workload, make_optimiser=None, uses_train_step=False)
        self.stock, self.nudge, self.directions = stock, NUDGES[workload.dtype], 0
        self.expected = self._nudged(0)
        self.moves = {kind: _distances(kind, self.expected, [self.expected]) for kind in KINDS}
        self._try_another_direction()

    def _nudged(self, size: float) -> Results:
        with _comparably(), entered(self.stock, self.workload) as model:
            torch.manual_seed(self.directions)
            for parameter in model.parameters():
                if parameter.is_floating_point():
                    parameter.data *= 1 + size * torch.randn_like(parameter)
                if self.directions:  # On a CPU, torch's norms round far more in channels-last.
                    parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
            return _results(self.workload, model)

    def _try_another_direction(self) -> None:
        nearby = [self._nudged(size) for size in (self.nudge, -self.nudge)]
        for kind, moves in self.moves.items():
            self.moves[kind] = moves.maximum(_distances(kind, self.expected, nearby))
        self.directions += 1

    @property
    def is_conclusive(self) -> bool:
        return all(each.is_conclusive for each in self.judge([self.expected]))

    def judge(self, actual: list[Results]) -> list[Agreement]:
        while True:
            found = [each for kind in KINDS if (each := self._agreement(kind, actual))]
            if self.directions == MOST_DIRECTIONS or not any(each.beyond_limit for each in found):
                return found
            self._try_another_direction()

    def _agreement(self, kind: str, actual: list[Results]) -> Agreement | None:
        # Under with_cp torch's layers take each batch into their statistics twice, ours once.
        counts = zip(self.expected.batches_counted, actual[0].batches_counted)
        skipped = {path for (path, theirs), (_, own) in counts if theirs == 2 * own > 0}
        names = [name for name, _ in self.expected.tensors[kind]]
        is_compared = [kind != KINDS[2] or n.rpartition('.')[0] not in skipped for n in names]
        if not any(is_compared):
            return None
        sizes = torch.stack([tensor.double().norm() for _, tensor in self.expected.tensors[kind]])
        limits = MARGIN * (self.moves[kind] + self.nudge * sizes)
        errors = _distances(kind, self.expected, actual)
        # Where the stock model itself overflows there is no limit.
        is_beyond = limits.isfinite() & ~(errors <= limits)
        beyond = [n for n, *both in zip(names, is_compared, is_beyond) if all(both)]
        error, limit = (float(t[is_compared].norm() / sizes.norm()) for t in (errors, limits))
        # In half precision, or where all is noise, single tensors stray by chance.
        dtype = self.workload.dtype
        if math.isfinite(error) and (
            limit >= LOOSEST_LIMIT or (dtype != torch.float32 and error <= limit)
        ):
            beyond = []
        return Agreement(kind, dtype, error, limit, beyond)
