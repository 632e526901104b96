"""Records the data flow of one module's own ``forward``, with its submodules as single steps.

The forward runs on a stand-in for the module, so that neither its state nor its hooks are touched.
"""

import copy
import inspect
import operator
import random
import sys
import warnings
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import fx, nn

# A stand-in for a tensor fails these, so the code that has them may take another branch.
_TYPE_TESTS = {'isinstance', 'is_tensor'}


def is_constant(value: object) -> bool:
    """Flags steer a forward. Anything else is traced as data."""
    return value is None or type(value) in (bool, str)


class Value(fx.Proxy):
    def __iadd__(self, other: object) -> fx.Proxy:  # fx would record it as a plain addition.
        return self.tracer.create_proxy('call_function', operator.iadd, (self, other), {})


class Recorder(fx.proxy.GraphAppendingTracer):
    def proxy(self, node: fx.Node) -> fx.Proxy:
        return Value(node, self)

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, (fx.Proxy, tuple, list, dict, slice, int, float)) or is_constant(a):
            return super().create_arg(a)
        if (
            isinstance(a, (torch.Tensor, torch.dtype, torch.device, torch.memory_format))
            or a is ...
        ):
            return None
        raise fx.proxy.TraceError(f'it passes on a {type(a).__name__}, which may hide tensors')

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        node = super().create_node(*args, **kwargs)
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame.f_code is not trace.__code__:
            module = frame.f_globals.get('__name__', '')
            if module == 'torch.utils.checkpoint':  # Backward repeats it outside this forward.
                node.meta['obstacle'] = 'it is checkpointed'
            elif not module.startswith('torch.') and _TYPE_TESTS & set(frame.f_code.co_names):
                node.meta['obstacle'] = f'{frame.f_code.co_name} tests the types of its values'
            frame = frame.f_back
        node.meta['grad_enabled'] = torch.is_grad_enabled()
        return node

    def call_module(self, path: str, *args: Any, **kwargs: Any) -> fx.Proxy:
        return self.create_proxy('call_module', path, args, kwargs)


def _harmless(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return torch.empty_like(value, device='meta')
    if type(value) in (dict, OrderedDict):
        return type(value)((key, _harmless(item)) for key, item in value.items())
    return copy.copy(value) if isinstance(value, (list, set)) else value


def _stand_in(module: nn.Module, path: str, recorder: Recorder, seen: dict[int, Any]) -> Any:
    twin = seen[id(module)] = object.__new__(getattr(module, 'unfused_class', type(module)))
    for name, value in vars(module).items():
        twin.__dict__[name] = OrderedDict() if name.endswith('_hooks') else _harmless(value)
    twin.__dict__.pop('_compiled_call_impl', None)
    for name, child in module._modules.items():
        if child is not None:
            own_path = f'{path}.{name}' if path else name
            known = id(child) in seen
            twin._modules[name] = (
                seen[id(child)] if known else _stand_in(child, own_path, recorder, seen)
            )
    if path:
        twin.__dict__['forward'] = partial(recorder.call_module, path)
    return twin


def usual_arguments(module: nn.Module) -> list[Any]:
    """Return a stand-in for each positional argument of ``forward`` that has no default."""
    parameters = inspect.signature(module.forward).parameters.values()
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [object() for parameter in positional if parameter.default is parameter.empty]


def trace(
    module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], attributes: Mapping[str, Any]
) -> fx.Graph:
    """Trace a call like this one, as if the module had ``attributes``. It may raise anything."""
    recorder = Recorder(fx.Graph())
    twin = _stand_in(module, '', recorder, {})
    twin.__dict__.update(attributes)

    def symbolic(value: Any) -> Any:
        return value if is_constant(value) else recorder.create_proxy('placeholder', 'x', (), {})

    random_state = random.getstate()
    try:
        with torch.enable_grad(), torch.random.fork_rng([]), warnings.catch_warnings():
            warnings.simplefilter('ignore')
            named = {name: symbolic(value) for name, value in kwargs.items()}
            result = type(twin).forward(twin, *map(symbolic, args), **named)
            recorder.create_node('output', 'output', (recorder.create_arg(result),), {})
    finally:
        random.setstate(random_state)
    # What the forward stored on a module is used too, by whoever reads it later.
    for stored in _stored_values(twin):
        recorder.create_node('call_function', setattr, (stored.node,), {})
    return recorder.graph


def _stored_values(twin: nn.Module) -> list[fx.Proxy]:
    found: list[fx.Proxy] = []
    for module in twin.modules():
        own = {name: value for name, value in vars(module).items() if name != '_modules'}
        fx.node.map_aggregate(
            own, lambda item: found.append(item) if isinstance(item, fx.Proxy) else None
        )
    return found
