"""Decides whether a layer may save its output in place of its input."""

from typing import Any

import torch
from torch import Tensor

from ..activations import ACTIVATIONS, LEAKY_RELU, NONE
from ..compat import direct_apply, is_capturing, is_replaying, lazy_clone
from ..host_copy import HostCopy
from ..log import warn_once
from ..ops.options import (
    AMPLIFICATION,
    Options,
    Saved,
)
from ..ops.reference import input_from_output

# How much inversion may magnify the output's rounding, and leave gradients within their tolerance.
MOST_AMPLIFICATION = {
    torch.float16: 2.0,
    torch.bfloat16: 2.0,
    torch.float32: 32.0,
    torch.float64: 1e4,
}
# An answer from an earlier step must hold with this much to spare.
MARGIN = 1.5


def _keeps_input(reason: str) -> None:
    warn_once(f'An in-place layer keeps its input for backward, and saves no memory: {reason}.')


def is_possible(options: Options) -> bool:
    if lazy_clone is None:
        _keeps_input('that needs the copy-on-write tensors of torch 2.4 or later')
        return False
    if options.activation == NONE or (
        options.activation == LEAKY_RELU and 1e-6 <= options.activation_param <= 1
    ):
        return True
    name = ACTIVATIONS[options.activation].name
    _keeps_input(f'{name} cannot be inverted exactly; leaky_relu with a slope in (0, 1] can')
    return False


class Inversion:
    """One layer's judgement. On a GPU it rests on an earlier step, so the stream never waits."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Make the next step wait for its own answer."""
        self.is_exact: bool | None = None
        self.pending: HostCopy | None = None

    def __reduce__(self) -> tuple:
        return Inversion, ()

    def keep(self, y: Tensor, table: Tensor) -> Tensor | None:
        """Return what to save, which shares ``y``'s memory until either is written, or None."""
        if y.numel() == 0:
            return None
        if is_capturing(y):
            _keeps_input('a CUDA graph cannot check the weights when it is replayed')
            return None
        worst, limit = table[AMPLIFICATION].max(), MOST_AMPLIFICATION[y.dtype]
        if not (worst.item() <= limit if y.is_cpu else self.judge_late(worst, limit)):
            _keeps_input(f'a weight is too small beside its bias to invert {y.dtype} exactly')
            return None
        assert lazy_clone is not None
        return lazy_clone(y)

    def judge_late(self, worst: Tensor, limit: float) -> bool:
        if self.is_exact is None:
            self.is_exact = worst.item() * MARGIN <= limit
        elif not is_replaying():  # A checkpoint's replay must save what its forward saved.
            if self.pending is not None and self.pending.has_arrived():
                self.is_exact, self.pending = self.pending.value.item() * MARGIN <= limit, None
            if self.pending is None:
                self.pending = HostCopy(worst)
        return self.is_exact


class Overwriting(Inversion):
    """For one call whose output is then copied into its input, and should be kept only there."""

    def __init__(self, judge: Inversion) -> None:
        self.judge = judge
        self.kept: Tensor | None = None

    def keep(self, y: Tensor, table: Tensor) -> Tensor | None:
        self.kept = self.judge.keep(y, table)
        return self.kept

    def overwrite(self, x: Tensor, y: Tensor) -> Tensor:
        x.copy_(y)
        if self.kept is not None and lazy_clone is not None and not x._is_view():
            self.kept.data = lazy_clone(x.detach())
        return x


class Handle(torch.autograd.Function):
    """Zeros that take no memory and stand where ``x`` stands in the graph."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.new_zeros(()).expand_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


make_handle = direct_apply(Handle)


def recover_input(saved: Saved, options: Options, handle: Tensor | None) -> Saved:
    """Second derivatives need the input, and its place in the graph."""
    x = input_from_output(options, saved)
    return Saved(x if handle is None else x + handle, saved.coefficients)
