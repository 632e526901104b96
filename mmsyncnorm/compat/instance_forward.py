"""A forward on an instance that follows its module into copies, pickles and replicas."""

import inspect
import weakref
from collections.abc import Callable, Iterator
from operator import attrgetter
from types import MethodType
from typing import Any

from torch import nn

_REPLICATE = '_replicate_for_data_parallel'


class _WeakModule:
    # With slots, the compiler of torch 2.1 evaluates the property, which it could not trace.
    __slots__ = ('reference',)

    def __init__(self, module: nn.Module) -> None:
        self.reference = weakref.ref(module)

    @property
    def module(self) -> Any:
        return self.reference()


class InstanceForward:
    """It holds its module weakly, so that ``del model`` frees that. A copy starts afresh.

    Attributes:
        inner: The forward that the instance had before, if any.
    """

    inner: Callable | None = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def install(self, module: nn.Module) -> None:
        self.__setstate__((module, vars(module).get('forward')))
        vars(module).update({'forward': self, _REPLICATE: self.replicate})

    def __reduce__(self) -> tuple:
        return type(self), self.arguments, (self.module, self.inner)

    def __setstate__(self, state: tuple) -> None:
        self.weak, self.inner = _WeakModule(state[0]), state[1]

    @property
    def module(self) -> Any:
        module = self.weak.module
        if module is None:
            raise ReferenceError(
                'The module of this fused forward is gone. Keep the module, and not only its '
                'forward, and copy it with copy.deepcopy.'
            )
        return module

    @property
    def __wrapped__(self) -> Callable:
        return self.inner or MethodType(type(self.module).forward, self.module)

    # Exporters and wrappers read these of a forward.
    __code__ = property(attrgetter('__wrapped__.__code__'))
    __name__ = property(attrgetter('__wrapped__.__name__'))
    __signature__ = property(lambda self: inspect.signature(self.__wrapped__))

    def run_wrapped(self, args: tuple, kwargs: dict) -> Any:
        if self.inner is not None:
            return self.inner(*args, **kwargs)
        module = self.module
        return type(module).forward(module, *args, **kwargs)

    def for_replica(self, replica: nn.Module) -> 'InstanceForward':
        """The twin shares all else with this forward."""
        twin, inner = object.__new__(type(self)), self.inner
        vars(twin).update(vars(self))
        if isinstance(inner, InstanceForward):
            inner = inner.for_replica(replica)
        twin.__setstate__((replica, inner))
        return twin

    def replicate(self) -> nn.Module:
        replica = getattr(type(self.module), _REPLICATE)(self.module)
        attributes = vars(replica)
        for name, value in attributes.items():
            if isinstance(value, InstanceForward):
                attributes[name] = value.for_replica(replica)
        attributes[_REPLICATE] = self.for_replica(replica).replicate
        return replica


def forwards_on(module: nn.Module) -> Iterator[InstanceForward]:
    """The outermost first, also where accelerate's wrapper keeps it under another name."""
    for forward in list(vars(module).values()):
        while isinstance(forward, InstanceForward):
            yield forward
            forward = forward.inner


def remove_forwards(module: nn.Module) -> None:
    attributes = vars(module)
    for name in list(attributes):
        while isinstance(forward := attributes.get(name), InstanceForward):
            attributes.pop(_REPLICATE, None)
            attributes[name] = forward.__wrapped__
            if name == 'forward' and forward.inner is None:
                del attributes[name]
