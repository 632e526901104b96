"""The statistics as one ``torch.library`` operator, for ``torch.compile``.

Traced through, the sampling would be compiled again for each shape.
"""

from typing import Any

import torch
from torch import Tensor

from ..compat.autograd import is_in_backward
from ..compat.compiler import can_order_operators, is_compiling, is_exporting
from ..core import custom_operators
from ..core.compiled import has_other_ranks
from ..exchange.ranks import SyncGroup, sync_group_of
from . import statistics, warn_if_the_runner_lacks_the_hook
from .sampling import Sampling
from .statistics import Settings

_SETTINGS = (
    'SymInt group, int populations, int size, int[] kernel, int[] dilation, int[] padding, '
    'int[] stride, float eps, int iterations, ScalarType dtype'
)
_FORWARD = f'(Tensor x, Tensor? anchor, {_SETTINGS}) -> (Tensor, Tensor, Tensor, Tensor)'
_BACKWARD = (
    '(Tensor grad_mean, Tensor grad_matrix, Tensor x, Tensor? anchor, Tensor total, '
    f'Tensor centre, {_SETTINGS}) -> (Tensor, Tensor)'
)


def _settings(flat: tuple) -> Settings:
    return Settings(Sampling(*flat[:6]), *flat[6:])


def _forward(x: Tensor, anchor: Tensor | None, group: int, *flat: Any) -> tuple[Tensor, ...]:
    warn_if_the_runner_lacks_the_hook()
    settings, exchange = _settings(flat), sync_group_of(anchor, group).exchange()
    with torch.autocast(x.device.type, enabled=False):
        total, centre = statistics.moments(x, settings)
        if exchange is not None:
            total = exchange.sum(total, 'forward')[: len(total)]
        elif settings.sampling.count(x) == 1:
            raise statistics.single_patch_error(x)
        return *statistics.whiten(total, settings)[:2], total, centre


def _forward_shapes(x: Tensor, anchor: Tensor | None, group: int, *flat: Any) -> tuple[Tensor, ...]:
    (populations, size), dtype = flat[:2], flat[-1]
    mean = x.new_empty((populations, size, 1), dtype=dtype)
    total = x.new_empty(populations * size * (size + 1) + 1, dtype=torch.float64)
    return mean, mean.new_empty(populations, size, size), total, torch.empty_like(mean)


def _backward(grad_mean: Tensor, grad_matrix: Tensor, x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    anchor, total, centre, group = rest[:4]
    settings, exchange = _settings(rest[4:]), sync_group_of(anchor, group).exchange()
    with torch.autocast(x.device.type, enabled=False):
        saved = statistics.whiten(total, settings)[2]
        gradient = statistics.whiten_backward(grad_mean, grad_matrix, saved, settings)
        if exchange is not None:
            gradient = exchange.sum(gradient, 'backward of forward')[: len(gradient)]
        dx = statistics.moments_backward(gradient, x, centre, settings)
    return dx.contiguous(), x.new_zeros(())


def _backward_shapes(grad_mean: Tensor, grad_matrix: Tensor, x: Tensor, *_: Any) -> tuple:
    return x.new_empty(x.shape), x.new_empty(())


def _save(ctx: Any, inputs: tuple, output: tuple) -> None:
    ctx.save_for_backward(*inputs[:2], *output[2:])
    ctx.mark_non_differentiable(*output[2:])
    ctx.settings = inputs[2:]


def _define(name: str) -> None:
    backward = custom_operators.define(f'{name}_backward', _backward, _BACKWARD, _backward_shapes)

    def differentiate(ctx: Any, grad_mean: Tensor, grad_matrix: Tensor, *_: Tensor) -> tuple:
        saved = ctx.saved_tensors
        dx, zero = backward(grad_mean, grad_matrix, *saved, *ctx.settings)
        # The anchor's zero gradient keeps the exchange in a graph whose input needs none.
        anchor = zero.expand_as(saved[1]) if ctx.needs_input_grad[1] else None
        return dx, anchor, *[None] * len(ctx.settings)

    forward = custom_operators.define(name, _forward, _FORWARD, _forward_shapes)
    forward.register_autograd(differentiate, setup_context=_save)


def _is_first_pass(like: Tensor) -> Tensor:
    return like.new_full((), not is_in_backward(), dtype=torch.bool)


if custom_operators.IS_AVAILABLE:
    custom_operators.define(
        'is_first_pass', _is_first_pass, '(Tensor like) -> Tensor', _is_first_pass
    )
    _define('whiten')
    _define('ordered_whiten')


def is_first_pass(like: Tensor) -> Tensor | bool:
    """False while checkpointing repeats a forward. Compiled code asks again each time it runs."""
    if not is_compiling():
        return not is_in_backward()
    if is_exporting():
        return True
    return torch.ops.mmsyncnorm.is_first_pass(like.detach())


def whiten(
    x: Tensor, anchor: Tensor | None, sync_group: SyncGroup, settings: Settings
) -> tuple[Tensor, ...]:
    """Return the mean, the matrix and the total of all ranks' sums."""
    is_ordered = has_other_ranks(sync_group) and can_order_operators()
    operator = custom_operators.operator_named('whiten', is_ordered)
    sampling, *rest = settings
    return operator(x, anchor, sync_group.group_key, *sampling, *rest)[:3]
