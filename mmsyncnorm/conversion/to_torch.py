"""``revert``."""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from types import NoneType
from typing import Any

import torch
from mmengine.logging import print_log
from torch import nn
from torch.nn.modules.conv import _ConvNd

from ..activations import ACTIVATIONS, number_of
from ..compat.hooks import swap_hooks_after_forward
from ..compat.modules import children_of, parameters_of
from ..layers.base import ActivatedNorm
from ..layers.deconv import SyncND, SyncNDConv2d, SyncNDLinear
from ..layers.whitening import Whitening
from . import classes
from .fusing import unfuse

_TELL_DIMENSIONS = _ConvNd, nn.Linear, nn.Flatten


def activation_module(layer: ActivatedNorm) -> nn.Module:
    return ACTIVATIONS[number_of(layer.activation)].module(layer.activation_param)


def _activation_settings(layer: ActivatedNorm) -> dict[str, Any]:
    """inplace_abn's blocks read these from their norm, to choose their own activation."""
    if 'activation' not in vars(layer) or 'source_dimensions' in vars(layer):
        return {}  # The layer was torch's, which has none.
    param = layer.activation_param
    return {'activation': layer.activation, 'activation_param': param, 'slope': param}


def _keep_settings(old: nn.Module, new: nn.Module) -> None:
    """Let a block go on reading ``num_features``, ``eps`` and the like from what stands there."""
    for name, value in vars(old).items():
        if isinstance(value, (int, float, str, tuple, NoneType)) and not hasattr(new, name):
            vars(new)[name] = value


def _likely_dimensions(modules: list[nn.Module], position: int) -> int:
    """Go by the layer defined before, or by the one after if only that has the right width."""
    guesses = []
    for side, neighbours in (('out', modules[:position][::-1]), ('in', modules[position:])):
        nearest = next((m for m in neighbours if isinstance(m, _TELL_DIMENSIONS)), None)
        if isinstance(nearest, _ConvNd):
            width, dimensions = getattr(nearest, f'{side}_channels'), len(nearest.kernel_size)
            guesses.append((width == modules[position].num_features, dimensions))
        elif nearest is not None and side == 'out':
            return 1
    return max(guesses, key=itemgetter(0), default=(False, 2))[1]


def _make_plain(layer: Any, likely_dimensions: Callable[[], int]) -> None:
    row = classes.row_of(layer)
    assert row is not None
    group = getattr(layer, 'process_group', None)
    if row.torch is None and classes.parts_of(layer).theirs is None:
        # A wrong guess must not refuse an input. Unlike a function of ours, this one needs no
        # import in a pickle, and scripts.
        layer._check_input_dim = torch.numel
    classes.change_class(layer, row.torch or getattr(nn, f'BatchNorm{likely_dimensions()}d'))
    for name in (*ActivatedNorm.OWN_ATTRIBUTES, 'source_dimensions'):
        vars(layer).pop(name, None)
    if isinstance(layer, nn.SyncBatchNorm):  # The user's subclass.
        layer.process_group = group


def _split_off_activation(layer: ActivatedNorm) -> nn.Sequential:
    """The norm is a twin, so that whoever still holds the layer keeps its activation."""
    norm = object.__new__(type(layer))
    vars(norm).update(vars(layer))
    vars(norm).pop('forward', None)
    pair = nn.Sequential(norm, activation_module(layer))
    pair.training = pair[1].training = layer.training
    # Not registered, or the state dict would hold them twice.
    vars(pair).update(parameters_of(layer))
    # These hooks saw the activated output. Those before forward may prune the weight.
    swap_hooks_after_forward(pair, norm)
    return pair


def revert(model: nn.Module) -> nn.Module:
    """Undo ``fuse`` and ``convert``, and return a model of plain, local torch layers.

    A layer with an activation of its own becomes ``Sequential(norm, activation)``. A whitening
    layer in eval mode is folded into a convolution; in training it has no plain form.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f'revert() takes an nn.Module, got {type(model).__name__}.')
    unfuse(model)
    paths, modules = map(list, zip(*model.named_modules()))
    replacements: dict[nn.Module, nn.Module] = {}
    nearby: int | None = 2  # The dimensions of the last convolution; None after a linear layer.
    for position, (path, layer) in enumerate(zip(paths, modules)):
        if isinstance(layer, (_ConvNd, nn.Linear)):
            nearby = len(layer.kernel_size) if isinstance(layer, _ConvNd) else None
        if isinstance(layer, ActivatedNorm):
            # A wrapper is bound to this layer, and could not follow the norm into a Sequential.
            is_tied = layer.has_activation and classes.is_wrapped(layer)
            if is_tied or not classes.has_known_forward(layer):
                print_log(f'revert left {path}: it has its own forward.', 'current')
                continue
            settings, attributes = _activation_settings(layer), vars(layer)
            if layer.has_activation:
                pair = replacements[layer] = _split_off_activation(layer)
                layer, attributes = pair[0], vars(pair)
            _make_plain(layer, partial(_likely_dimensions, modules, position))
            attributes.update(settings)
        elif isinstance(layer, (SyncNDConv2d, SyncNDLinear)) and not layer.training:
            replacements[layer] = layer.fold()
        elif isinstance(layer, SyncND) and not layer.training and nearby:
            replacements[layer] = layer.fold(nearby)
        elif isinstance(layer, Whitening):
            print_log(f'revert left {path}: it folds only in eval, on images.', 'current')
    for old, new in replacements.items():
        _keep_settings(old, new)
    for parent in modules:
        children = children_of(parent)
        children.update({name: replacements.get(child, child) for name, child in children.items()})
    return replacements.get(model, model)
