"""How a layer appears in a graph of ``torch.fx``."""

import copy
from typing import Any

from torch import Tensor, nn
from torch.fx import Proxy

_HOOKS = ('_forward_pre_hooks', '_forward_hooks', '_backward_pre_hooks', '_backward_hooks')


def record_call(layer: nn.Module, input: Proxy) -> Any:
    """Add one opaque step, which no pass can fold as a plain norm."""
    # fx traces through the hooks of a module that is not torch's, so those must not run again.
    traced = tuple(key for name in _HOOKS for key in getattr(layer, name))
    return input.tracer.create_proxy('call_function', call_layer, (layer, input, traced), {})


def call_layer(layer: nn.Module, input: Tensor, traced_hooks: tuple[int, ...]) -> Tensor:
    if traced_hooks:
        layer = copy.copy(layer)
        for name in _HOOKS:
            hooks = getattr(layer, name).items()
            setattr(layer, name, {key: hook for key, hook in hooks if key not in traced_hooks})
    return layer(input)
