"""The four passes, bound to one shape, layout, type and device."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..activations import ACTIVATIONS, NONE
from .options import Envelope, Gradients, GradientTypes, Options, Saved, State, StateFields

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
# Counts travel in float64, and a CUDA grid has 2^31 - 1 blocks. Expanded views can claim more.
MOST_ELEMENTS = 2**40
MOST_STATISTICS = 2**30


def check_size(elements: int, statistics: int) -> None:
    if elements > MOST_ELEMENTS or statistics > MOST_STATISTICS:
        raise ValueError(
            f'The input has {elements} elements and {statistics} statistics; the limits are 2^40 '
            'and 2^30. Split the batch.'
        )


def memory_format_of(x: Tensor) -> torch.memory_format:
    """Return the format that ``x`` has or, for a crop or a permutation, that torch would choose."""
    last = CHANNELS_LAST.get(x.dim())
    if last is None or x.is_contiguous():
        return torch.contiguous_format
    least = 1  # By strides, since vmap cannot be asked about channels-last.
    for dim in (1, *range(x.dim() - 1, 1, -1), 0):
        if x.size(dim) > 1:
            if x.stride(dim) < least:
                return torch.contiguous_format
            least = x.stride(dim) * x.size(dim)
    return last if x.size(1) > 1 else torch.contiguous_format


class Passes(ABC):
    """Memory is ``[groups, rows, channels, inner]``, with a statistic per group and channel.

    The sums are float64 ``[first sums | second sums | weight | count]``, and add across ranks.
    The weight divides the sums. It is the count, or 1 where each rank counts once.
    """

    def __init__(self, x: Tensor, per_sample: bool) -> None:
        self.shape, self.dtype, self.device = x.shape, x.dtype, x.device
        self.memory_format = memory_format_of(x)
        self.is_dense = x.is_contiguous(memory_format=self.memory_format)
        self.strides = x.stride() if self.is_dense else None
        samples, self.channels, positions = x.size(0), x.size(1), math.prod(x.shape[2:])
        self.groups, self.rows = (samples, 1) if per_sample else (1, samples)
        self.inner = positions
        if self.memory_format != torch.contiguous_format:
            self.rows, self.inner = self.rows * positions, 1
        self.stats, self.count = self.groups * self.channels, self.rows * self.inner
        check_size(self.stats * self.count, self.stats)

    def accepts(self, state: StateFields, batch_statistics: bool, /) -> bool:
        """A quick test of the common state. Otherwise ``core.checks`` has the last word."""
        return False

    def matches(self, tensor: Tensor, /) -> bool:
        """A quick test that ``conform`` has nothing to do."""
        return False

    def conform(self, tensor: Tensor) -> Tensor:
        """Return a tensor that goes with the input, such as its gradient, in the same layout."""
        if self.matches(tensor):
            return tensor
        if tensor.shape != self.shape or tensor.dtype != self.dtype or tensor.device != self.device:
            raise RuntimeError(
                f'Expected a {self.dtype} tensor of shape {tuple(self.shape)} on {self.device}, '
                f'got {tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}. Do not '
                'replace the `.data` of a tensor between forward and backward.'
            )
        return self.arrange(tensor)

    def arrange(self, tensor: Tensor) -> Tensor:
        """As ``conform``, for a gradient, whose shape, type and device autograd has checked."""
        if tensor.is_neg():
            tensor = tensor.resolve_neg()
        if tensor.stride() == self.strides:
            return tensor
        return tensor.contiguous(memory_format=self.memory_format)

    @abstractmethod
    def moments(self, options: Options, x: Tensor, into: Envelope | None = None) -> Tensor:
        """Return the sums of x and of x^2."""

    @abstractmethod
    def normalize(
        self,
        options: Options,
        x: Tensor,
        sums: Tensor | None,
        state: State,
        invertible: bool = False,
        residual: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the output and the coefficients, and move the buffers.

        Without sums, batch statistics are those of ``x`` alone. ``invertible`` adds the rows
        that a backward from the output needs. A residual is added before the activation.
        """

    def find_coefficients(
        self, options: Options, x: Tensor, sums: Tensor | None, state: State
    ) -> Tensor:
        """As ``normalize``, for a caller that makes the output later with ``repeat``."""
        return self.normalize(options, x, sums, state)[1]

    @abstractmethod
    def repeat(
        self, options: Options, x: Tensor, coefficients: Tensor, residual: Tensor | None
    ) -> Tensor:
        """Return the output for these coefficients. A residual is added before the activation."""

    @abstractmethod
    def grad_sums(
        self,
        options: Options,
        saved: Saved,
        dy: Tensor,
        types: GradientTypes,
        into: Envelope | None = None,
    ) -> tuple[Tensor, Gradients]:
        """Return the sums of g and of g * xhat, and all gradients but the input's.

        g is the gradient after the activation's derivative. It is also the residual's gradient.
        """

    @abstractmethod
    def grad_input(self, options: Options, saved: Saved, dy: Tensor, sums: Tensor | None) -> Tensor:
        """Return the input's gradient. After a residual add, ``dy`` is the residual's gradient.

        Running statistics need no sums.
        """

    def gradients(
        self, options: Options, saved: Saved, dy: Tensor, types: GradientTypes
    ) -> Gradients:
        """Run both backward passes, with no exchange between them."""
        return two_pass_gradients(options, [BackwardPart(self, saved, dy, types)], list)[0]

    def frozen_gradients(
        self,
        options: Options,
        coefficients: Tensor,
        output: Tensor | None,
        dy: Tensor,
        has_residual: bool,
    ) -> Gradients:
        """Backward with running statistics and no parameter gradient: no input, and no reduction.

        The activation's output must be enough. It is None where there is no activation.
        """
        gate = ACTIVATIONS[options.activation].gate_by_output
        assert gate is not None
        gated = dy if output is None else self.arrange(gate(output, dy, options.activation_param))
        plain = options._replace(activation=NONE)
        dx = self.grad_input(plain, Saved(gated, coefficients), gated, None)
        return dx, None, None, gated if has_residual else None


class BackwardPart(NamedTuple):
    """This process's part of a batch, or one replica's."""

    passes: Passes
    saved: Saved
    dy: Tensor
    types: GradientTypes
    needs_input: bool = True
    into: Envelope | None = None


def two_pass_gradients(
    options: Options, parts: Sequence[BackwardPart], add_up: Callable[[list[Tensor]], list[Tensor]]
) -> list[Gradients]:
    """Reduce each part, let ``add_up`` turn the parts' sums into a total for each, and map each.

    The sums are added even if no input here needs a gradient, since another rank's may.
    """
    all_sums, gradients = [], []
    for passes, saved, dy, types, _, into in parts:
        sums, own = passes.grad_sums(options, saved, dy, types, into)
        all_sums.append(sums)
        gradients.append(own)
    for index, (part, total) in enumerate(zip(parts, add_up(all_sums))):
        if part.needs_input:
            _, weight, bias, residual = gradients[index]
            gated = part.dy if residual is None else residual
            dx = part.passes.grad_input(options, part.saved, gated, total)
            gradients[index] = dx, weight, bias, residual
    return gradients
