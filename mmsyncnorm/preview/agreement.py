"""Whether two models agree, as far as rounding lets anyone tell.

No fixed tolerance fits: a deep net amplifies rounding, and a value beside a ReLU's kink may fall on
either side. So the stock model runs twice more, with its weights nudged one way and then the other,
which takes such a value across in one of the two. That movement is each tensor's yardstick.
"""

import copy
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from mmengine.runner import set_random_seed
from torch import Tensor, nn

from .steps import Step

NUDGES = {torch.float32: 2e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}
MARGIN = 4  # A tensor may differ by so many yardsticks.
LOOSEST_LIMIT = 0.5  # Beyond it, a wrong result would pass too.
KINDS = 'outputs', 'gradients', 'running statistics'

Results = dict[str, list[tuple[str, Tensor]]]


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


def _statistics(model: nn.Module) -> list[tuple[str, Tensor]]:
    return [(name, buffer) for name, buffer in model.named_buffers() if '.running_' in name]


def _results(model: nn.Module, images: Tensor, dtype: torch.dtype, start: list[Tensor]) -> Results:
    for buffer, value in zip(model.buffers(), start, strict=True):
        buffer.copy_(value)
    set_random_seed(0)  # For dropout.
    outputs = [(f'output {i}', y) for i, y in enumerate(Step(model, images, dtype)())]
    gradients = [(name, p.grad) for name, p in model.named_parameters() if p.grad is not None]
    return {
        kind: [(name.removeprefix('model.'), t.to('cpu', copy=True)) for name, t in tensors]
        for kind, tensors in zip(KINDS, (outputs, gradients, _statistics(model)))
    }


def _nudged(model: nn.Module, size: float) -> nn.Module:
    model = copy.deepcopy(model)
    torch.manual_seed(0)
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data *= 1 + size * torch.randn_like(parameter)
    return model


def _counted_twice(stock: nn.Module, ours: nn.Module, start: list[Tensor]) -> set[str]:
    """Under ``with_cp`` torch's layers take each batch into their statistics twice, ours once."""
    return {
        name.removeprefix('model.').rpartition('.')[0]
        for (name, theirs), own, before in zip(stock.named_buffers(), ours.buffers(), start)
        if name.endswith('num_batches_tracked') and theirs - before == 2 * (own - before) > 0
    }


def _distances(kind: str, expected: Results, others: Sequence[Results]) -> Tensor:
    """For each tensor, the farthest of the others."""
    rows = [
        [
            (a.double() - b.double()).norm().item() if a.shape == b.shape else math.inf
            for (_, a), (_, b) in zip(expected[kind], other[kind], strict=True)
        ]
        for other in others
    ]
    return torch.tensor(rows, dtype=torch.float64).amax(0)


def compare(
    stock: nn.Module, ours: Sequence[nn.Module], images: Tensor, dtype: torch.dtype
) -> list[Agreement]:
    """Hold one step of each of ``ours`` against one of ``stock``, from the same state."""
    start, nudge = [buffer.clone() for buffer in stock.buffers()], NUDGES[dtype]
    # TF32 would round a float32 convolution as half precision does.
    with torch.backends.cudnn.flags(torch.backends.cudnn.enabled, allow_tf32=False):
        expected = _results(stock, images, dtype, start)
        nearby = [_results(_nudged(stock, s), images, dtype, start) for s in (nudge, -nudge)]
        actual = [_results(model, images, dtype, start) for model in ours]
    skipped = _counted_twice(stock, ours[0], start)
    agreements = []
    for kind in KINDS:
        names = [name for name, _ in expected[kind]]
        is_compared = [kind != KINDS[2] or n.rpartition('.')[0] not in skipped for n in names]
        if not any(is_compared):
            continue
        sizes = torch.stack([tensor.double().norm() for _, tensor in expected[kind]])
        limits = MARGIN * (_distances(kind, expected, nearby) + nudge * sizes)
        errors = _distances(kind, expected, actual)
        # Where the stock model itself overflows there is no limit.
        is_beyond = limits.isfinite() & ~(errors <= limits)
        beyond = [n for n, *both in zip(names, is_compared, is_beyond) if all(both)]
        error, limit = (float(t[is_compared].norm() / sizes.norm()) for t in (errors, limits))
        # In half precision, or where all is noise, single tensors stray by chance.
        if math.isfinite(error) and (
            limit >= LOOSEST_LIMIT or (dtype != torch.float32 and error <= limit)
        ):
            beyond = []
        agreements.append(Agreement(kind, dtype, error, limit, beyond))
    return agreements
