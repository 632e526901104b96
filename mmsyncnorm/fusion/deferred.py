"""What a norm returns in place of a tensor, until the model's own code applies the activation."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from ..layers.base import ActivatedNorm
from ..log import warn_once
from .operations import ADDITIONS, Activation, activation_of_call


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _surprise(what: str) -> RuntimeError:
    return RuntimeError(
        f'A fused norm {what}, which fuse() did not see when it traced the forward. Leave that '
        'module out of fuse().'
    )


def resolved(values: Any) -> Any:
    return tree_map(lambda item: item.tensor() if type(item) is Deferred else item, values)


class Deferred:
    """Any use that the analysis did not foresee runs the norm unfused, or raises."""

    __slots__ = ('grad_enabled', 'layer', 'residual', 'value', 'versions', 'x')

    def __init__(self, layer: ActivatedNorm, x: Tensor) -> None:
        self.layer = layer
        self.x: Tensor | None = x
        self.residual: Tensor | None = None
        self.value: Tensor | None = None
        self.versions, self.grad_enabled = [_version(x)], torch.is_grad_enabled()

    def _take(self) -> tuple[Tensor, Tensor | None]:
        x, residual = self.x, self.residual
        if x is None:
            raise _surprise('had its output used twice')
        if self.versions != [_version(tensor) for tensor in (x, residual) if tensor is not None]:
            raise _surprise('had its input or its residual overwritten before its activation')
        if self.grad_enabled != torch.is_grad_enabled():
            raise _surprise('had its output used where gradients are switched on or off')
        self.x = self.residual = None
        return x, residual

    def tensor(self) -> Tensor:
        if self.value is None:
            warn_once('A fused norm ran unfused: its output met an operation that does not fit it.')
            x, residual = self._take()
            y = self.layer.normalize(x, 'none', 0.0)
            self.value = y if residual is None else y + residual
        return self.value

    def _activate(self, activation: Activation | None) -> Tensor | None:
        if activation is None or self.value is not None:
            return None
        if self.residual is not None and not activation.may_follow_an_add():
            return None
        x, residual = self._take()
        y = self.layer.normalize(x, activation.name, activation.param, residual)
        if activation.inplace:
            self.value = y
        return y

    def _add(self, other: Any, inplace: bool) -> 'Deferred | None':
        x = self.x
        if x is None or self.residual is not None or not isinstance(other, Tensor):
            return None
        if (other.shape, other.dtype, other.device) != (x.shape, x.dtype, x.device):
            return None
        total = self if inplace else Deferred(self.layer, self._take()[0])
        total.residual = other
        total.versions.append(_version(other))
        return total

    @classmethod
    def __torch_function__(
        cls, function: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs, result = kwargs or {}, None
        if function in ADDITIONS and len(args) == 2 and not kwargs:
            mine, other = args if type(args[0]) is cls else args[::-1]
            result = mine._add(other, inplace=False)
        elif args and type(args[0]) is cls:
            result = args[0]._activate(activation_of_call(function, args[1:], kwargs))
        return function(*resolved(args), **resolved(kwargs)) if result is None else result

    def add(self, other: Any, **kwargs: Any) -> Any:
        return self.__torch_function__(torch.add, (), (self, other), kwargs)

    def add_(self, other: Any, **kwargs: Any) -> Any:
        total = None if kwargs else self._add(other, inplace=True)
        return self.tensor().add_(resolved(other), **kwargs) if total is None else total

    def relu(self) -> Tensor:
        return self.__torch_function__(torch.relu, (), (self,))

    def relu_(self) -> Tensor:
        return self.__torch_function__(torch.relu_, (), (self,))

    __add__ = __radd__ = add
    __iadd__ = add_

    def __getattr__(self, name: str) -> Any:
        return getattr(self.tensor(), name)


def _forward_operator(name: str) -> None:
    def method(self: Deferred, *args: Any) -> Any:
        return getattr(self.tensor(), name)(*resolved(args))

    setattr(Deferred, name, method)


# Python looks operators up on the class, where __getattr__ does not help.
for _name in ('sub', 'mul', 'truediv', 'pow', 'matmul'):
    _forward_operator(f'__{_name}__')
    _forward_operator(f'__r{_name}__')
for _name in ('neg', 'abs', 'getitem', 'setitem', 'len', 'iter', 'lt', 'le', 'gt', 'ge'):
    _forward_operator(f'__{_name}__')
