"""The spellings of an activation and of an addition, for the analysis and for run time alike."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Activation(NamedTuple):
    name: str
    param: float
    inplace: bool

    def may_follow_an_add(self) -> bool:
        """Backward then has only the output to tell it where the activation was active.

        ELU's must be saved as it is, which only the in-place form lets us do.
        """
        if self.name == 'elu':
            return self.inplace and self.param > 0
        return self.param >= 0


# A method is given by its name. Each has: the activation, its parameter's keyword and default, and
# whether it is in place whatever its arguments.
_RELU, _LEAKY, _ELU = (
    ('relu', None, 0.0),
    ('leaky_relu', 'negative_slope', 0.01),
    ('elu', 'alpha', 1.0),
)
_ACTIVATIONS: dict[Any, tuple[str, str | None, float, bool]] = {
    **dict.fromkeys([F.relu, torch.relu, 'relu'], (*_RELU, False)),
    **dict.fromkeys([torch.relu_, 'relu_'], (*_RELU, True)),
    F.leaky_relu: (*_LEAKY, False),
    F.leaky_relu_: (*_LEAKY, True),
    F.elu: (*_ELU, False),
    F.elu_: (*_ELU, True),
}
ADDITIONS = {operator.add, torch.add, Tensor.add, Tensor.__add__, 'add'}
INPLACE_ADDITIONS = {operator.iadd, 'add_'}


def activation_of_call(
    function: Any, rest: Sequence[Any], kwargs: Mapping[str, Any]
) -> Activation | None:
    """``rest`` are the positional arguments after the tensor."""
    if function not in _ACTIVATIONS:
        return None
    name, keyword, default, inplace = _ACTIVATIONS[function]
    given = {**dict(zip([keyword, 'inplace'] if keyword else ['inplace'], rest)), **kwargs}
    param = given.get(keyword or '', default)
    if not isinstance(param, (int, float)):
        return None
    return Activation(name, param, inplace or given.get('inplace') is True)


def activation_of_module(module: nn.Module) -> Activation | None:
    if type(module) is nn.ReLU:
        return Activation('relu', 0.0, module.inplace)
    if type(module) is nn.LeakyReLU:
        return Activation('leaky_relu', module.negative_slope, module.inplace)
    if type(module) is nn.ELU:
        return Activation('elu', module.alpha, module.inplace)
    return None
