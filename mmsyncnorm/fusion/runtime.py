"""Runs a module's own ``forward``, with its proven norms told to wait for their activations."""

import threading
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from ..compat import constant_when_compiling, is_compiling
from ..core import recompute
from ..layers.base import ActivatedNorm
from ..log import warn_once
from .analysis import Plan, Site, analyse
from .deferred import Deferred, resolved
from .trace import is_constant

_MOST_PLANS = 32


class _Thread(threading.local):
    armed: tuple[nn.Module, ...] = ()  # The modules that may now return a Deferred.


_thread = _Thread()


def defer(layer: ActivatedNorm, x: Tensor) -> Any:
    if not is_compiling() and layer in _thread.armed and not layer.has_activation:
        if getattr(layer, 'replica_slot', None) is None:
            return Deferred(layer, x)
        warn_once('encodingSyncBN runs unfused under DataParallel. Give it its own activation.')
    return layer.normalize(x, layer.activation, layer.activation_param)


def _flag(value: object) -> object:
    return value if is_constant(value) else ...


def _find(module: Any, path: str) -> Any:
    for name in path.split('.'):
        module = module._modules[name]
    return module


def _watches_output(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._backward_hooks or module._backward_pre_hooks)


def _is_hooked(module: nn.Module, site: Site) -> bool:
    for path in site.watched:
        watched = _find(module, path)
        if watched._forward_pre_hooks or _watches_output(watched):
            return True
    return _watches_output(_find(module, site.producer)) or bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


class Fusion:
    """A fused module's plans: one for each combination of the flags that may steer its forward."""

    def __init__(self, module: nn.Module, recomputes: bool, defers: bool) -> None:
        self.recomputes, self.defers = recomputes, defers
        self.flags = [name for name, value in vars(module).items() if is_constant(value)]
        self.plans: dict[tuple, Plan] = {}

    def __getstate__(self) -> dict:
        return {**vars(self), 'plans': {}}

    def plan(self, module: nn.Module, args: tuple, kwargs: dict) -> Plan:
        key = (
            *map(_flag, map(vars(module).get, self.flags)),
            *map(type, module._modules.values()),
            *map(_flag, (*args, *kwargs, *kwargs.values())),
        )
        plan = self.plans.get(key)
        if plan is None:
            if len(self.plans) >= _MOST_PLANS:
                warn_once(f'A {type(module).__name__} runs unfused: its flags keep changing.')
                return Plan()
            plan = self.plans[key] = analyse(module, args, kwargs)
        return plan

    def run(self, module: nn.Module, forward: Any, args: tuple, kwargs: dict) -> Any:
        if self.recomputes and recompute.may_open():
            with recompute.dropping_outputs():
                return self.run(module, forward, args, kwargs)
        if not self.defers:
            return forward(module, *args, **kwargs)
        plan, outer = self.plan(module, args, kwargs), _thread.armed
        caller_waits = plan.tail is not None and module in outer
        sites = [*plan.sites, plan.tail] if caller_waits else plan.sites
        hooked = [site.producer for site in sites if site and _is_hooked(module, site)]
        if hooked:
            warn_once('A norm runs unfused, because a hook looks at its output.')
        _thread.armed = tuple(
            _find(module, site.producer) for site in sites if site and site.producer not in hooked
        )
        try:
            result = forward(module, *args, **kwargs)
        finally:
            _thread.armed = outer
        if type(result) is Tensor or not sites or (caller_waits and type(result) is Deferred):
            return result
        return resolved(result)


@constant_when_compiling
def _report_compilation() -> bool:
    warn_once('A compiled model ignores fuse(): its activations and adds are left to the compiler.')
    return True


def _blank(base: type) -> nn.Module:
    return object.__new__(fused_class(base))


@cache
def fused_class(base: Any) -> type:
    """A subclass, and not hooks or a bound method, is what survives copies, replicas and errors."""

    @wraps(base.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        fusion = getattr(self, '_fusion', None)  # A slice of a Sequential has none.
        if fusion is None or (is_compiling() and _report_compilation()) or torch.jit.is_tracing():
            return base.forward(self, *args, **kwargs)
        return fusion.run(self, base.forward, args, kwargs)

    def reduce(self: Any, protocol: int) -> tuple:
        return _blank, (base,), *base.__reduce_ex__(self, protocol)[2:]

    members = {'forward': forward, '__reduce_ex__': reduce, 'unfused_class': base}
    return type(base)(base.__name__, (base,), {**members, '__module__': base.__module__})


def install(module: Any, recomputes: bool, defers: bool) -> None:
    vars(module)['_fusion'] = Fusion(module, recomputes, defers)
    module.__class__ = fused_class(module.__class__)


def uninstall(module: Any) -> None:
    vars(module).pop('_fusion', None)
    module.__class__ = getattr(type(module), 'unfused_class', type(module))
