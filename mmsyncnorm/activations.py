"""The activations that run inside the kernels. Checks, fusion and the self-check read these."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Takes a value, the gradient of the activation's output, and the parameter.
Gate = Callable[[Tensor, Tensor, float], Tensor]


class Activation(NamedTuple):
    """Its position in ``ACTIVATIONS`` is its number in ``ops/csrc/activations.h``.

    Attributes:
        function: Takes the input and the parameter.
        module: Takes the parameter, and gives torch's module for ``revert``.
        gate_by_input: Multiplies a gradient by the derivative, in differentiable operations.
        gate_by_output: The same from the output, where that is exact even after rounding.
        spellings: The torch functions that compute it. torch's modules call these. A partial
            one counts only with those keywords.
        parameter: Its parameter's keyword in those functions, if it has one.
    """

    name: str
    function: Callable[[Tensor, float], Tensor]
    module: Callable[[float], nn.Module]
    gate_by_input: Gate
    gate_by_output: Gate | None = None
    spellings: tuple[Callable, ...] = ()
    parameter: str | None = None
    default_param: float = 0.0

    def output_is_enough(self, param: float) -> bool:
        """Whether backward can do without the input. A negative slope hides the input's sign."""
        return self.gate_by_output is not None and (self.parameter is None or param >= 0)


def _pass_on(_: Tensor, dy: Tensor, __: float) -> Tensor:
    return dy


def _relu_gate(z: Tensor, dy: Tensor, _: float) -> Tensor:
    return torch.ops.aten.threshold_backward(dy, z, 0)


def _leaky_relu_gate(z: Tensor, dy: Tensor, slope: float) -> Tensor:
    return torch.ops.aten.leaky_relu_backward(dy, z, slope, False)


def _elu_gate(z: Tensor, dy: Tensor, alpha: float) -> Tensor:
    return torch.where(z <= 0, dy * alpha * z.clamp(max=0).exp(), dy)


def _silu_gate(z: Tensor, dy: Tensor, _: float) -> Tensor:
    sigmoid = z.sigmoid()
    return dy * sigmoid * (1 + z * (1 - sigmoid))


def _gelu_gate(z: Tensor, dy: Tensor, _: float) -> Tensor:
    density = (-0.5 * z * z).exp() / math.sqrt(2 * math.pi)
    return dy * (0.5 * torch.erfc(-z / math.sqrt(2)) + z * density)


def _gelu_tanh_gate(z: Tensor, dy: Tensor, _: float) -> Tensor:
    scale, cubic = 2 * math.sqrt(2 / math.pi), 0.044715
    sigmoid = (scale * z * (1 + cubic * z * z)).sigmoid()
    return dy * sigmoid * (1 + z * (1 - sigmoid) * scale * (1 + 3 * cubic * z * z))


def _relu6_gate(z: Tensor, dy: Tensor, _: float) -> Tensor:
    return torch.where((z <= 0) | (z >= 6), 0, dy)


def _hardswish_gate(z: Tensor, dy: Tensor, _: float) -> Tensor:
    return torch.where(z <= -3, 0, torch.where(z >= 3, dy, dy * (z / 3 + 0.5)))


ACTIVATIONS = (
    Activation('none', lambda z, _: z, nn.Identity, _pass_on, _pass_on),
    Activation(
        'relu',
        lambda z, _: F.relu(z),
        lambda _: nn.ReLU(),
        _relu_gate,
        _relu_gate,
        spellings=(F.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_),
    ),
    Activation(
        'leaky_relu',
        F.leaky_relu,
        nn.LeakyReLU,
        _leaky_relu_gate,
        _leaky_relu_gate,
        spellings=(F.leaky_relu, F.leaky_relu_),
        parameter='negative_slope',
        default_param=0.01,
    ),
    Activation(
        'elu',
        F.elu,
        nn.ELU,
        _elu_gate,
        spellings=(F.elu, F.elu_),
        parameter='alpha',
        default_param=1.0,
    ),
    Activation(
        'silu', lambda z, _: F.silu(z), lambda _: nn.SiLU(), _silu_gate, spellings=(F.silu,)
    ),
    Activation(
        'gelu',
        lambda z, _: F.gelu(z),
        lambda _: nn.GELU(),
        _gelu_gate,
        spellings=(F.gelu, partial(F.gelu, approximate='none')),
    ),
    Activation(
        'gelu_tanh',
        lambda z, _: F.gelu(z, approximate='tanh'),
        lambda _: nn.GELU('tanh'),
        _gelu_tanh_gate,
        spellings=(partial(F.gelu, approximate='tanh'),),
    ),
    # A half type rounds what lies just under 6 up to it, so the output is not enough.
    Activation(
        'relu6',
        lambda z, _: F.relu6(z),
        lambda _: nn.ReLU6(),
        _relu6_gate,
        spellings=(F.relu6, partial(F.hardtanh, min_val=0, max_val=6)),
    ),
    Activation(
        'hardswish',
        lambda z, _: F.hardswish(z),
        lambda _: nn.Hardswish(),
        _hardswish_gate,
        spellings=(F.hardswish,),
    ),
)
NUMBERS = {activation.name: number for number, activation in enumerate(ACTIVATIONS)}
NONE, LEAKY_RELU = NUMBERS['none'], NUMBERS['leaky_relu']


def activation_name(given: object) -> str:
    """Return the name in lower case. ``'identity'`` is another name for ``'none'``."""
    name = given.lower() if isinstance(given, str) else None
    if name != 'identity' and name not in NUMBERS:
        names = ', '.join(repr(activation.name) for activation in ACTIVATIONS[1:])
        raise ValueError(f"Unknown activation {given!r}. Use 'none' (or 'identity'), {names}.")
    return name


def number_of(given: object) -> int:
    return NUMBERS.get(activation_name(given), NONE)
