"""What the passes take besides tensors."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

CUMULATIVE = -1.0

# Rows of the coefficients that `normalize` leaves for backward. reference.py defines them.
MEAN, SCALE, SHIFT, INVSTD, OFFSET, BIAS, INVERSE_WEIGHT, AMPLIFICATION = range(8)


def coefficient_rows(invertible: bool) -> int:
    return AMPLIFICATION + 1 if invertible else OFFSET + 1


Record = TypeVar('Record', bound=tuple)


def maker(record: type[Record]) -> Callable[[Iterable], Record]:
    """``record._make`` in a third of the time, for what is built at every call. Not traceable."""
    return partial(tuple.__new__, record)


class Options(NamedTuple):
    """The compiled module reads these by position."""

    activation: int
    activation_param: float
    eps: float
    momentum: float  # Or CUMULATIVE.
    batch_statistics: bool  # Otherwise the running ones.
    rank_weighted: bool  # Each rank counts once, whatever its size.
    per_sample: bool  # Instance and group norm.
    pooled_channels: int = 1  # Adjacent channels that share their statistics, in group norm.


class State(NamedTuple):
    """A layer's tensors. With batch statistics, the buffers that are given are updated."""

    weight: Tensor | None = None
    bias: Tensor | None = None
    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    batches: Tensor | None = None

    # By name, since slicing a named tuple crashes the compiler of torch 2.6 and 2.8.
    def without_counter(self) -> 'State':
        return State(self.weight, self.bias, self.running_mean, self.running_var)

    def without_buffers(self) -> 'State':
        return State(self.weight, self.bias)


# A State, or its fields in a plain tuple, which is quicker to build and to index.
StateFields = tuple[Tensor | None, ...]


class Saved(NamedTuple):
    """What backward works from."""

    values: Tensor  # The input or, with `from_output`, the output.
    coefficients: Tensor
    # After a residual add, the activation's derivative comes from `output` where the activation's
    # row says that this is enough, and otherwise from its input, made again with `residual`.
    output: Tensor | None = None
    from_output: bool = False
    residual: Tensor | None = None


class Envelope(NamedTuple):
    """A float64 buffer that a reduction writes its sums into, from the start.

    Unless ``tag_at`` is 0, the reduction also writes ``tag`` there, and its square after it.
    """

    buffer: Tensor
    tag: int = 0
    tag_at: int = 0


# Of the input, the weight, the bias and the residual.
Gradients = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]
# The types of the weight's and the bias's gradients. None where there is no use for one.
GradientTypes = tuple[torch.dtype | None, torch.dtype | None]
