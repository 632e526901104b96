"""Traces one module's forward with torch.fx, confined so that no Python state can be frozen.

The forward gets a ``self`` that guards each read and refuses each write, and of its globals only
constants, functions and torch's operators. If it gets through, it depends on nothing unguarded.
"""

import builtins
import copy
import inspect
import operator
from collections.abc import Callable
from functools import partial
from itertools import chain
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from ..compat.hooks import hooks_of
from ..compat.instance_forward import InstanceForward
from ..compat.modules import children_of
from .guard import MISSING, Guard
from .norm_fusion import is_fused
from .values import Untraceable, Value, obstacle_in

_CONSTANTS = bool, int, float, str, type(None), torch.dtype, torch.memory_format
_BUILTINS = 'len', 'range', 'enumerate', 'zip', 'reversed', 'tuple', 'list', 'min', 'max', 'sum'
_MODULE_CALL, _LISTS = nn.Module.__call__, (nn.Sequential, nn.ModuleList)


class _NotInlined(BaseException):
    """Has the child's path. It is no Exception, so that it passes the children around that one."""


def _is_constant(value: Any) -> bool:
    if type(value) in (tuple, list):
        return all(map(_is_constant, value))
    return type(value) in _CONSTANTS


class _Globals(dict):
    def __init__(self, real: dict, tracer: 'Tracer') -> None:
        super().__init__(__builtins__={})
        self.real, self.tracer = real, tracer

    def __missing__(self, name: str) -> Any:
        source = f'{self.tracer.guard.constant(self.real)}.get({name!r}, MISSING)'
        if name in self.real or name not in (*_BUILTINS, 'getattr', 'hasattr'):
            return self.tracer.admit(self.real.get(name, MISSING), source, name)
        if name in _BUILTINS:
            return getattr(builtins, name)
        return partial(_ask_module, getattr(builtins, name))


def _ask_module(question: Callable, target: Any, *arguments: Any) -> Any:
    if type(target) is not _View:
        raise Untraceable(f'it calls {question.__name__} on no module')
    return question(target, *arguments)


class _View:
    """What the forward sees in place of a module, or of ``torch`` and ``F``."""

    def __init__(self, target: Any) -> None:
        object.__setattr__(self, 'target', target)

    def __getattribute__(self, name: str) -> Any:
        return _target_of(self).read(name)

    def __setattr__(self, name: str, *_: Any) -> NoReturn:
        raise Untraceable(f'it sets .{name}')

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _target_of(self).call(args, kwargs)

    def __bool__(self) -> bool:
        return _target_of(self).is_true()

    def __len__(self) -> int:
        return len(_target_of(self).items())

    def __getitem__(self, index: int) -> Any:
        return _target_of(self).items()[operator.index(index)]

    def __eq__(self, other: object) -> NoReturn:
        raise Untraceable('it compares modules')

    __delattr__ = __setattr__


def _target_of(view: _View) -> Any:
    return object.__getattribute__(view, 'target')


class _Namespace:
    def __init__(self, namespace: Any, tracer: 'Tracer') -> None:
        self.namespace, self.tracer = namespace, tracer

    def read(self, name: str) -> Any:
        source = f'getattr({self.tracer.guard.constant(self.namespace)}, {name!r}, MISSING)'
        return self.tracer.admit(getattr(self.namespace, name, MISSING), source, name)


class _TracedModule:
    """``variable`` stands for the module in the guard."""

    def __init__(self, module: nn.Module, path: str, variable: str, tracer: 'Tracer') -> None:
        self.module, self.path, self.variable, self.tracer = module, path, variable, tracer
        self.guard = tracer.guard

    def path_of(self, name: str) -> str:
        return f'{self.path}.{name}' if self.path else name

    def of_class(self, name: str) -> Any:
        found = getattr(type(self.module), name, MISSING)
        self.guard.expect(f'getattr(type({self.variable}), {name!r}, MISSING)', found)
        return found

    def child(self, name: str) -> _View | None:
        child = children_of(self.module)[name]
        variable = self.guard.expect_child(self.variable, name, child)
        if child is None:
            return None
        return _View(_TracedModule(child, self.path_of(name), variable, self.tracer))

    def read(self, name: str) -> Any:
        module = self.module
        if type(module).__getattr__ is not nn.Module.__getattr__:
            raise Untraceable('it reads from a module that has a __getattr__ of its own')
        found = inspect.getattr_static(module, name, MISSING)
        if found is MISSING and name in children_of(module):
            return self.child(name)
        if isinstance(found, (property, FunctionType)) and name not in vars(module):
            self.of_class(name)
            self.guard.expect(f'({name!r} in vars({self.variable}))', False)
            if isinstance(found, property):
                return self.tracer.confined(found.fget)(_View(self))
            return MethodType(self.tracer.confined(found), _View(self))
        found = getattr(module, name, MISSING)
        source = f'getattr({self.variable}, {name!r}, MISSING)'
        if isinstance(found, Tensor):
            self.guard.expect(f'type({source})', type(found))
            return self.tracer.create_proxy('get_attr', self.path_of(name), (), {})
        if any(f'{self.path}.'.startswith(f'{path}.') for path in self.tracer.called):
            raise Untraceable(f'it reads .{name} of a child that it has called')
        if found is MISSING:
            self.guard.expect(source, MISSING)
            raise AttributeError(f'it reads .{name}, which is missing')
        return self.tracer.admit(found, source, f'self.{self.path_of(name)}')

    def items(self) -> list[_View | None]:
        for name in ('__iter__', '__len__', '__getitem__'):
            if self.of_class(name) not in [getattr(cls, name) for cls in _LISTS]:
                raise Untraceable(f'it indexes a {type(self.module).__name__}')
        names = list(children_of(self.module))
        self.guard.expect(f'([*children_of({self.variable})] == {names!r})', True)
        return list(map(self.child, names))

    def is_true(self) -> bool:
        if hasattr(self.module, '__len__'):
            return bool(self.items())
        if hasattr(self.module, '__bool__') and not is_fused(self.module):
            raise Untraceable(f'it branches on a {type(self.module).__name__}')
        return True

    def is_called_plainly(self) -> bool:
        """Whether a call only runs the class's forward, so that we may do its work instead."""
        hooks, own = any(hooks_of(self.module)), vars(self.module).get('forward')
        self.guard.expect_hooks(f'any(hooks_of({self.variable}))', hooks)
        own_class = f"type(vars({self.variable}).get('forward'))"
        self.guard.expect_hooks(f'{own_class} is {self.guard.constant(type(own))}', True)
        is_plain = own is None or (isinstance(own, InstanceForward) and own.inner is None)
        return self.of_class('__call__') is _MODULE_CALL and is_plain and not hooks

    def forward(self, args: tuple, kwargs: dict) -> Any:
        forward = _norm_drop_act if is_fused(self.module) else self.of_class('forward')
        return self.tracer.confined(forward)(_View(self), *args, **kwargs)

    def call(self, args: tuple, kwargs: dict) -> Any:
        tracer, module, path = self.tracer, self.module, self.path
        may_inline = path and path not in tracer.opaque and _is_worth_inlining(module)
        if may_inline and self.is_called_plainly():
            try:
                return self.forward(args, kwargs)
            except Exception as error:
                raise _NotInlined(path) from error
        if any(isinstance(each, (list, dict)) for each in (*args, *kwargs.values())):
            raise Untraceable('it gives a child a list, which that may change')
        if not (path or is_fused(module)):
            raise Untraceable('it calls itself')
        result = tracer.create_proxy('call_module', path, args, kwargs)
        if is_fused(module):
            home = getattr(self.of_class('forward'), '__globals__', {}).get('__name__', '')
            is_plain = not path or (self.is_called_plainly() and not hasattr(module, 'act'))
            result.node.meta['is_bypassable'] = is_plain and home.startswith('mmsyncnorm.')
        else:
            tracer.called.append(path)
        return result


def _norm_drop_act(self: Any, x: Any) -> Any:
    """The forward of timm's layers, which hold their activation."""
    return self.act(self.drop(self(x)))


def ends_in_a_norm(module: nn.Module) -> bool:
    return any(map(is_fused, list(module.children())[-1:]))


def _is_worth_inlining(module: nn.Module) -> bool:
    """An activation has no state, and a shortcut ends in a norm."""
    has_state = any(True for _ in chain(module.parameters(), module.buffers()))
    return not is_fused(module) and (ends_in_a_norm(module) or not has_state)


class Tracer(fx.proxy.GraphAppendingTracer):
    """One attempt at one block. ``opaque`` has the children that others could not inline."""

    def __init__(self, opaque: set[str], guard: Guard) -> None:
        super().__init__(fx.Graph())
        self.opaque, self.guard = opaque, guard
        self.called: list[str] = []  # These children may have changed their attributes.
        self.lists: list[tuple[Any, Any, str]] = []

    def proxy(self, node: fx.Node) -> Value:
        return Value(node, self)

    def record(self, function: Callable, /, *args: Any, **kwargs: Any) -> Any:
        leaves: list[Any] = []
        fx.node.map_aggregate((args, kwargs), leaves.append)
        if Value not in map(type, leaves):
            raise Untraceable(f'it calls {function.__name__} on no tensor')
        return self.create_proxy('call_function', function, args, kwargs)

    def confined(self, function: Any) -> Callable:
        if not isinstance(function, FunctionType) or function.__closure__:
            raise Untraceable('it is decorated, is a closure or calls super()')
        if obstacle := obstacle_in(function.__code__):
            raise Untraceable(obstacle)
        source = self.guard.constant(function)
        self.guard.expect(f'{source}.__code__', function.__code__)
        defaults = function.__defaults__ and self.admit(
            function.__defaults__, f'{source}.__defaults__', 'a default that is no constant'
        )
        scope = _Globals(function.__globals__, self)
        # Unlike a function, its `__call__` takes no attributes.
        return FunctionType(function.__code__, scope, None, defaults).__call__

    def admit(self, value: Any, source: str, name: str) -> Any:
        """Guard a value that the forward reads, and return what it sees in its place."""
        is_function = isinstance(value, (FunctionType, BuiltinFunctionType))
        if _is_constant(value):
            saved, given = copy.deepcopy(value), copy.deepcopy(value)
            if saved is value:
                self.guard.expect(source, value)
            else:
                self.guard.expect(f'({source} == {self.guard.constant(saved)})', True)
                self.lists.append((saved, given, name))
            return given
        if not is_function and not any(value is each for each in (torch, nn, F)):
            self.guard.expect(f'type({source})', type(value))
            raise Untraceable(f'it uses {name}')
        self.guard.expect(source, value)
        if not is_function:
            return _View(_Namespace(value, self))
        if any(vars(each).get(value.__name__) is value for each in (torch, F)):
            return partial(self.record, value).__call__
        try:
            return self.confined(value)
        except Untraceable:
            raise Untraceable(f'it uses {name}') from None


def trace(block: nn.Module, count: int, guard: Guard) -> fx.Graph:
    """Trace a call with so many tensors. The guard also covers what made a trace fail."""
    guard.expect('type(block)', type(block))
    opaque: set[str] = set()
    while True:
        tracer = Tracer(opaque, guard)
        inputs = tuple(tracer.create_proxy('placeholder', f'x{i}', (), {}) for i in range(count))
        try:
            result = _TracedModule(block, '', 'block', tracer).forward(inputs, {})
            tracer.graph.output(tracer.create_arg(result))
        except _NotInlined as failure:
            opaque.add(str(failure))
            continue
        except Exception as error:
            raise Untraceable(str(error)) from None
        for saved, given, name in tracer.lists:
            if saved != given:
                raise Untraceable(f'it changes {name}')
        return tracer.graph
