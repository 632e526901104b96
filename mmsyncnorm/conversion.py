"""Swaps a model's torch layers for ours, and back."""

from collections.abc import Callable, Mapping
from typing import Any

from mmengine.logging import print_log
from mmengine.registry import MODELS
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.modules.instancenorm import _InstanceNorm

from .activations import activation_name
from .fusion import unfuse
from .layers.base import ActivatedNorm, BatchStatisticsNorm
from .layers.batch_norm import NaiveSyncBatchNorm, SynchronisedBatchNorm
from .layers.deconv import SyncND, SyncNDConv2d
from .layers.encoding import EncodingSyncBatchNorm
from .layers.instance_norm import FusedInstanceNorm
from .openmmlab.registry import LAYERS

_SETTINGS = ('eps', 'momentum', 'affine', 'track_running_stats')
_PLAIN_FORWARDS = (
    _BatchNorm.forward,
    nn.SyncBatchNorm.forward,
    _InstanceNorm.forward,
    ActivatedNorm.forward,
    FusedInstanceNorm.forward,
    EncodingSyncBatchNorm.forward,
)
_ACTIVATIONS: dict[str, Callable[[float], nn.Module]] = {
    'relu': lambda _: nn.ReLU(),
    'leaky_relu': nn.LeakyReLU,
    'elu': nn.ELU,
}


def _swap(model: nn.Module, replacements: dict[nn.Module, nn.Module]) -> nn.Module:
    """All replacements are built first, so that an error leaves the model as it was."""
    for parent in list(model.modules()):
        for name, child in parent._modules.items():
            if child in replacements:
                parent._modules[name] = replacements[child]
    return replacements.get(model, model)


def _hand_over_hooks(old: nn.Module, new: nn.Module, kinds: tuple[str, ...] = ('_',)) -> None:
    for name, value in vars(old).items():
        if '_hook' in name and name.startswith(kinds):
            vars(new)[name] = value


def _hand_over_state(old: _NormBase, new: _NormBase) -> None:
    for name in (*_SETTINGS, 'training', '_parameters', '_buffers', '_non_persistent_buffers_set'):
        vars(new)[name] = vars(old)[name]


def _dimensions(layer: nn.Module) -> int | None:
    if len(getattr(layer, 'input_ranks', ())) == 4:
        return getattr(layer, 'source_dimensions', None)
    for count in (1, 2, 3):
        if isinstance(
            layer, (getattr(nn, f'BatchNorm{count}d'), getattr(nn, f'InstanceNorm{count}d'))
        ):
            return count
    return getattr(layer, 'source_dimensions', None)


def _target_class(norm_cfg: Mapping[str, Any]) -> Any:
    name = norm_cfg.get('type') if isinstance(norm_cfg, Mapping) else None
    target = LAYERS.get(name) or MODELS.get(name) if isinstance(name, str) else name
    if not (isinstance(target, type) and issubclass(target, ActivatedNorm)):
        names = ', '.join(key for key, layer in LAYERS.items() if issubclass(layer, ActivatedNorm))
        raise ValueError(
            f'Cannot convert to {norm_cfg!r}. Give dict(type=...) with one of {names}.'
        )
    if activation_name(norm_cfg.get('activation', 'none')) not in ('none', 'identity'):
        raise ValueError(
            'An activation in norm_cfg would change what the model computes. Convert without '
            "one, then call fuse() to move the model's own activations into the norms."
        )
    return target


def _converted(old: _NormBase, target: Any, options: dict[str, Any]) -> ActivatedNorm:
    dimensions = _dimensions(old)
    if issubclass(target, SynchronisedBatchNorm):
        target = LAYERS.get(f'naiveSyncBN{dimensions}d', NaiveSyncBatchNorm)
    elif issubclass(target, FusedInstanceNorm):
        target = LAYERS[f'fusedIN{dimensions}d']
    new = target(old.num_features, **options)
    _hand_over_state(old, new)
    _hand_over_hooks(old, new)
    vars(new).update({name: options[name] for name in ('eps', 'momentum') if name in options})
    new.source_dimensions = dimensions
    if isinstance(old, ActivatedNorm):
        new.activation, new.activation_param = old.activation, old.activation_param
    if getattr(new, 'sync_group', None) is not None and new.process_group is None:
        new.process_group = getattr(old, 'process_group', None)
    return new


def convert(model: nn.Module, norm_cfg: Mapping[str, Any]) -> nn.Module:
    """Swap the model's batch norm layers, or for a ``fusedIN`` type its instance norms, for ours.

    Each new layer has the old one's dimensions, settings, mode and hooks, and the same
    ``Parameter`` objects and buffers, so an optimiser stays valid. No activation is added.
    """
    target = _target_class(norm_cfg)
    options = {
        key: value for key, value in norm_cfg.items() if key not in ('type', 'requires_grad')
    }
    options['activation'] = 'identity'
    kind = _InstanceNorm if issubclass(target, _InstanceNorm) else _BatchNorm
    replacements: dict[nn.Module, nn.Module] = {}
    for path, layer in model.named_modules():
        if not isinstance(layer, kind) and not (
            kind is _BatchNorm and isinstance(layer, BatchStatisticsNorm)
        ):
            continue
        is_lazy = isinstance(layer, nn.modules.lazy.LazyModuleMixin)
        if type(layer).forward in _PLAIN_FORWARDS and not is_lazy and not layer._modules:
            replacements[layer] = _converted(layer, target, options)
        else:
            print_log(
                f'convert left {path}: {type(layer).__name__} is not a plain norm.', 'current'
            )
    return _swap(model, replacements)


def _reverted(old: ActivatedNorm, dimensions: int) -> nn.Module:
    kind = 'InstanceNorm' if isinstance(old, _InstanceNorm) else 'BatchNorm'
    new = getattr(nn, f'{kind}{dimensions}d')(old.num_features)
    _hand_over_state(old, new)
    if not old.has_activation:
        _hand_over_hooks(old, new)
        return new
    activation = _ACTIVATIONS[activation_name(old.activation)](old.activation_param)
    pair = nn.Sequential(new, activation).train(old.training)
    _hand_over_hooks(old, pair, ('_forward', '_backward', '_is_full'))
    return pair


def revert(model: nn.Module) -> nn.Module:
    """Undo ``fuse`` and give plain torch layers, for export and deployment.

    A layer with an activation of its own becomes ``Sequential(norm, activation)``. A layer that
    takes any number of dimensions gets those of the convolution or linear layer defined before it.
    A whitening layer in eval mode is folded into a convolution; in training it has no plain form.
    """
    replacements: dict[nn.Module, nn.Module] = {}
    nearby: int = 2
    after_linear = False
    for path, layer in model.named_modules():
        if isinstance(layer, nn.modules.conv._ConvNd):
            nearby, after_linear = len(layer.kernel_size), False
        elif isinstance(layer, nn.Linear):
            nearby, after_linear = 1, True
        if isinstance(layer, ActivatedNorm):
            replacements[layer] = _reverted(layer, _dimensions(layer) or nearby)
        elif isinstance(layer, (SyncND, SyncNDConv2d)):
            if layer.training or (isinstance(layer, SyncND) and after_linear):
                print_log(f'revert left {path}: it folds only in eval, on images.', 'current')
            else:
                replacements[layer] = (
                    layer.fold(nearby) if isinstance(layer, SyncND) else layer.fold()
                )
    unfuse(model)
    return _swap(model, replacements)
