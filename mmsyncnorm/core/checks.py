"""Refuses bad options and tensors, before any buffer moves or any rank is kept waiting."""

import math

import torch
from torch import Tensor

from ..activations import ACTIVATIONS, LEAKY_RELU, number_of
from ..ops.options import CUMULATIVE, Options, State

FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def number(name: str, value: float) -> float:
    if not isinstance(value, (int, float)) and (
        isinstance(value, str) or not hasattr(value, '__float__')
    ):
        raise TypeError(f'{name} must be a number, got {value!r}.')
    if not -math.inf < value < math.inf:
        raise ValueError(f'{name} must be finite, got {value}.')
    return float(value)


def activation_param_of(activation: str, param: float | None) -> float:
    if param is not None:
        return number('The slope or activation_param', param)
    # Without a parameter of its own it gets the slope's, for those who switch to leaky_relu later.
    row = ACTIVATIONS[number_of(activation)]
    return (row if row.parameter else ACTIVATIONS[LEAKY_RELU]).default_param


def make_options(
    activation: str,
    activation_param: float | None,
    eps: float,
    momentum: float | None,
    batch_statistics: bool,
    rank_weighted: bool = False,
    per_sample: bool = False,
    pooled_channels: int = 1,
) -> Options:
    if number('eps', eps) < 0 or (batch_statistics and eps == 0):
        raise ValueError(f'eps must be positive in training and at least 0 in eval, got {eps}.')
    if momentum is not None and number('momentum', momentum) < 0:
        raise ValueError(f'momentum must be at least 0, or None for an average. Got {momentum}.')
    return Options(
        number_of(activation),
        activation_param_of(activation, activation_param),
        float(eps),
        CUMULATIVE if momentum is None else float(momentum),
        bool(batch_statistics),
        rank_weighted,
        per_sample,
        pooled_channels,
    )


def check_input(x: Tensor) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f'The input must be a tensor, got {type(x).__name__}.')
    if x.dtype not in FLOAT_TYPES:
        raise TypeError(
            f'The input must be float32, float16, bfloat16 or float64, got {x.dtype}. '
            'Convert it with .float().'
        )
    if x.layout != torch.strided or x.is_nested:
        raise TypeError('The input must be a dense tensor. Use .to_dense(), or pass its values.')
    if x.dim() < 2:
        raise ValueError(
            f'Expected shape (N, C, ...), got {tuple(x.shape)}. Add a batch dimension.'
        )


def check_channels(x: Tensor, channels: int) -> None:
    if x.size(1) != channels:
        raise ValueError(
            f'Expected shape (N, {channels}, ...), got {tuple(x.shape)}. Build the layer with the '
            'size of dim 1 or, if channels are the last dim, pass x.movedim(-1, 1).'
        )


def check_device(name: str, tensor: Tensor, x: Tensor) -> None:
    if tensor.device != x.device:
        raise RuntimeError(
            f'The input is on {x.device} and {name} is on {tensor.device}. Move the layer with '
            '.to(input.device).'
        )


def check_state(x: Tensor, state: State, options: Options) -> None:
    for name, vector in zip(State._fields[:4], state):
        if vector is None:
            continue
        if not isinstance(vector, Tensor) or vector.layout != torch.strided:
            raise TypeError(f'{name} must be a dense tensor or None, got {vector!r}.')
        if name == 'weight' and vector.dim() == 1:
            check_channels(x, vector.size(0))
        if vector.shape != x.shape[1:2]:
            raise ValueError(
                f'{name} must have shape ({x.size(1)},), one value for each channel of the input, '
                f'got {tuple(vector.shape)}.'
            )
        check_device(name, vector, x)
        if vector.dtype not in (torch.float32, x.dtype):
            raise TypeError(
                f'The input is {x.dtype} and {name} is {vector.dtype}. Keep the layer in float32, '
                "or in the input's type."
            )
    if (state.running_mean is None) != (state.running_var is None):
        raise ValueError('Pass both running_mean and running_var, or neither.')
    if state.running_mean is None and not options.batch_statistics:
        raise ValueError('Eval needs running_mean and running_var. Pass them, or train.')
    if state.batches is not None:
        check_device('num_batches_tracked', state.batches, x)
        if state.batches.numel() != 1:
            raise ValueError(
                f'num_batches_tracked must be one number, got shape {tuple(state.batches.shape)}. '
                'Set it to torch.tensor(0).'
            )


def single_value_error(shape: torch.Size) -> ValueError:
    return ValueError(
        f'Expected more than 1 value per channel when training, got input size {shape}. One value '
        'has no variance: use a larger batch, several ranks or eval mode.'
    )


def check_positions(x: Tensor) -> None:
    """For instance norm with each sample's own statistics."""
    if not torch.jit.is_tracing() and math.prod(x.shape[2:]) == 1:
        raise ValueError(
            f'Expected more than 1 spatial element when training, got input size {x.shape}. One '
            'value has no variance: use a larger input or eval mode.'
        )
