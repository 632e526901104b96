"""Opens whole models that earlier releases pickled, which name things that have since moved."""

import sys
from types import ModuleType, SimpleNamespace
from typing import Any

from torch import nn

from . import fusion
from .compat.compiler import is_compiling
from .compat.modules import is_replica
from .conversion.fusing import StoredHook, fuse
from .exchange import ranks
from .fusion.norm_fusion import is_fused
from .layers.abn import InPlaceABN, InPlaceABNSync
from .layers.base import Layer
from .layers.self_fusing import SelfFusingABN, SelfFusingABNSync
from .replay import replayer

# These were ``_BatchNorm``s then, which `norm_eval` relies on.
_NEW_CLASSES: dict[type, type] = {InPlaceABN: SelfFusingABN, InPlaceABNSync: SelfFusingABNSync}


def _migrate_layer(layer: nn.Module) -> None:
    attributes = vars(layer)
    attributes.pop('defer', None)
    if 'peers' in attributes:
        attributes['sync_group'] = attributes.pop('peers')
    if attributes.pop('inversion', None):
        layer.__class__ = _NEW_CLASSES.get(type(layer), type(layer))


def _fused_module(kind: type[nn.Module]) -> nn.Module:
    """Return a blank module that is fused again once pickle has given it its state."""
    module = object.__new__(kind)

    def set_state(state: dict[str, Any]) -> None:
        del vars(module)['__setstate__']
        settings = state.pop('_fusion', None)
        module.__setstate__(state)
        if settings is not None:
            fuse(module, settings.recomputes)

    vars(module)['__setstate__'] = set_state
    return module


class _FusesAtFirstCall(StoredHook):
    """Formats 2 and 3 hung hooks on a fused model, and pickle tells no hook of its module."""

    def __init__(self, *_: Any) -> None:
        self.enter = self.leave = self  # Format 3's hooks were these two methods.

    def __call__(self, model: nn.Module, *_: Any) -> None:
        if not (is_compiling() or is_replica(model)):
            layers: Any = filter(is_fused, model.modules())
            recomputes = any(layer.fusion.recomputes for layer in layers)
            fuse(model, recomputes, graphs=isinstance(model.forward, replayer.GraphedForward))


def _graphed_forward(model: nn.Module, own_forward: Any) -> replayer.GraphedForward:
    forward = replayer.GraphedForward(recomputes=True)
    forward.__setstate__((model, own_forward))
    return forward


def _add_module(name: str, **members: Any) -> None:
    module = sys.modules[f'{__package__}.{name}'] = ModuleType(name)
    vars(module).update(members)


# Format 1.
Layer.migrations.append(_migrate_layer)
vars(ranks)['Peers'] = ranks.SyncGroup
_add_module('fusion.runtime', _blank=_fused_module, Fusion=SimpleNamespace, defer=None)
# Format 2.
_add_module('fusion.layers', SelfFusingABN=SelfFusingABN, SelfFusingABNSync=SelfFusingABNSync)
vars(fusion)['EndOfForward'] = _FusesAtFirstCall
# Format 3.
_add_module('fusion.region', Region=_FusesAtFirstCall)
vars(replayer)['Replayer'] = _graphed_forward
