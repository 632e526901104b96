"""Puts activations in the layout that tensor cores want."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial, wraps
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from ..layers.base import ActivatedNorm, Layer
from ..log import warn_once
from .to_ours import Model


def to_channels_last(model: Model) -> Model:
    """Make our norms in the model give channels-last output, in place, and return the model.

    Convolutions follow their input. Parameters keep their strides, since DDP, ZeRO and fused
    optimisers have noted those.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f'to_channels_last() takes an nn.Module, got {type(model).__name__}.')
    norms = [layer for layer in model.modules() if isinstance(layer, ActivatedNorm)]
    if not norms:
        warn_once('channels_last does nothing in a model with no norm that convert() made ours.')
        return model
    for norm in norms:
        norm.channels_last = norm.keep_layout = True
    for weight in model.parameters():
        if _fits_both_layouts(weight) and weight.requires_grad:
            weight.register_hook(partial(_with_strides, weight.stride()))
    give_mmcv_contiguous_tensors()
    return model


def _fits_both_layouts(weight: Tensor) -> bool:
    """As the weight of a pointwise or a depthwise convolution does."""
    if nn.parameter.is_lazy(weight) or weight.dim() < 4:
        return False
    return weight.is_contiguous() and weight.movedim(1, -1).is_contiguous()


def _with_strides(strides: tuple[int, ...], gradient: Tensor | None) -> Tensor | None:
    """Autograd gives a gradient its weight's strides, except in dimensions of size one.

    For those, DDP would warn, and the multi-tensor optimisers of older torch would refuse or slow.
    """
    if gradient is None or not gradient.is_contiguous():
        return gradient
    return gradient.as_strided(gradient.shape, strides)


@cache
def give_mmcv_contiguous_tensors() -> None:
    """mmcv's kernels read and write every tensor as contiguous, and few of them check that.

    Its modules and functions reach the kernels through autograd functions, whose methods torch
    looks up at each call. So wrapping those serves every caller in this process.
    """
    with suppress(ImportError):  # mmcv-lite has no kernels.
        import_module('mmcv.ops')
    for function in torch.autograd.Function.__subclasses__():
        if function.__module__.startswith('mmcv.ops.'):
            for name in {'forward', 'backward'} & vars(function).keys():
                setattr(function, name, staticmethod(_on_contiguous(getattr(function, name))))


def _on_contiguous(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return method(*map(_contiguous, args), **{k: _contiguous(v) for k, v in kwargs.items()})

    return wrapper


def _contiguous(value: Any) -> Any:
    if not isinstance(value, Tensor) or value.is_contiguous():
        return value
    # A copy made inside a forward has no requires_grad, by which CARAFE decides what to save.
    return value.contiguous().requires_grad_(value.requires_grad)


def _after_unpickling(layer: nn.Module) -> None:
    """The model may be opened in a process that has not called ``to_channels_last``."""
    if vars(layer).get('channels_last'):
        give_mmcv_contiguous_tensors()


Layer.migrations.append(_after_unpickling)
