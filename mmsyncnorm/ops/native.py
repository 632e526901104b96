"""The passes on the compiled module, which trusts the tensors that it is given.

A layer's own arrive through ``accepts``, and the others through ``Passes.conform``.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..compat.tensors import read_address
from . import _C
from .options import (
    Envelope,
    Gradients,
    GradientTypes,
    Options,
    Saved,
    State,
    StateFields,
    coefficient_rows,
)
from .passes import Passes

# The numbers of csrc/call.h.
DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
REDUCE, MAP, BOTH = 1, 2, 3
_ROWS = coefficient_rows(False), coefficient_rows(True)

_C.remember_torch(read_address, Tensor.data_ptr, Tensor.stride, Tensor.is_neg, *DTYPES, torch.int64)


class NativePasses(Passes):
    """Args:
    target: An instruction set's number, or an open GPU.
    threads_or_stream: Gives the CPU's thread count, or the GPU's stream, at each call.
    """

    def __init__(
        self, x: Tensor, per_sample: bool, target: object, threads_or_stream: Callable[[], int]
    ) -> None:
        super().__init__(x, per_sample)
        self.target, self.threads_or_stream = target, threads_or_stream
        self.geometry = self.groups, self.rows, self.channels, self.inner, DTYPES[x.dtype]
        expected_state = self.channels, self.device, DTYPES[x.dtype]
        expected_tensor = self.shape, self.strides, x.dtype, self.device
        self.accepts = partial(_C.state_fits, expected_state)  # type: ignore[method-assign]
        self.matches = partial(_C.is_like, expected_tensor)  # type: ignore[method-assign]
        # The quickest of torch's ways to allocate.
        self.new_coefficients = partial(torch.empty_strided, dtype=torch.float32, device=x.device)
        self.coefficient_layouts = [((rows, self.stats), (self.stats, 1)) for rows in _ROWS]

    def new_sums(self, like: Tensor) -> Envelope:
        return Envelope(like.new_empty(2 * self.stats + 2, dtype=torch.float64))

    def moments(self, options: Options, x: Tensor, into: Envelope | None = None) -> Tensor:
        into = into or self.new_sums(x)
        _C.forward(
            self.target, self.threads_or_stream(), REDUCE, self.geometry, options, False,
            into, None, x, None, None, None, False,
        )  # fmt: skip
        return into.buffer

    def normalize(
        self,
        options: Options,
        x: Tensor,
        sums: Tensor | None,
        state: StateFields,
        invertible: bool = False,
        residual: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        stages = BOTH if sums is None and options.batch_statistics else MAP
        y = torch.empty_like(x)
        coefficients = self.new_coefficients(*self.coefficient_layouts[invertible])
        _C.forward(
            self.target, self.threads_or_stream(), stages, self.geometry, options, invertible,
            sums, coefficients, x, y, residual, state, False,
        )  # fmt: skip
        return y, coefficients

    def find_coefficients(
        self, options: Options, x: Tensor, sums: Tensor | None, state: State
    ) -> Tensor:
        stages = BOTH if sums is None and options.batch_statistics else MAP
        coefficients = self.new_coefficients(*self.coefficient_layouts[False])
        _C.forward(
            self.target, self.threads_or_stream(), stages, self.geometry, options, False,
            sums, coefficients, x, None, None, state, False,
        )  # fmt: skip
        return coefficients

    def repeat(
        self, options: Options, x: Tensor, coefficients: Tensor, residual: Tensor | None
    ) -> Tensor:
        y = torch.empty_like(x)
        _C.forward(
            self.target, self.threads_or_stream(), MAP, self.geometry, options, False,
            None, coefficients, x, y, residual, None, True,
        )  # fmt: skip
        return y

    def _backward(
        self,
        stages: int,
        options: Options,
        saved: Saved,
        dy: Tensor,
        sums: Tensor | Envelope | None,
        types: GradientTypes,
    ) -> Gradients:
        values, coefficients, output, from_output, residual = saved
        dx = torch.empty_like(values) if stages & MAP else None
        weight: Any = types[0] and coefficients.new_empty(self.channels, dtype=types[0])
        bias: Any = types[1] and coefficients.new_empty(self.channels, dtype=types[1])
        gated = None
        if output is not None or residual is not None:
            gated = torch.empty_like(values) if stages & REDUCE else dy
        _C.backward(
            self.target, self.threads_or_stream(), stages, self.geometry, options, from_output,
            sums, coefficients, values, dx, residual, dy, output, gated, weight, bias,
        )  # fmt: skip
        return dx, weight, bias, gated

    def grad_sums(
        self,
        options: Options,
        saved: Saved,
        dy: Tensor,
        types: GradientTypes,
        into: Envelope | None = None,
    ) -> tuple[Tensor, Gradients]:
        into = into or self.new_sums(dy)
        return into.buffer, self._backward(REDUCE, options, saved, dy, into, types)

    def grad_input(self, options: Options, saved: Saved, dy: Tensor, sums: Tensor | None) -> Tensor:
        dx = self._backward(MAP, options, saved, dy, sums, (None, None))[0]
        assert dx is not None
        return dx

    def gradients(
        self, options: Options, saved: Saved, dy: Tensor, types: GradientTypes
    ) -> Gradients:
        return self._backward(BOTH, options, saved, dy, None, types)

    def frozen_gradients(
        self,
        options: Options,
        coefficients: Tensor,
        output: Tensor | None,
        dy: Tensor,
        has_residual: bool,
    ) -> Gradients:
        if output is None:  # Without an activation that is a single map already.
            return super().frozen_gradients(options, coefficients, output, dy, has_residual)
        dx, gated = torch.empty_like(dy), torch.empty_like(dy) if has_residual else None
        _C.backward(
            self.target, self.threads_or_stream(), MAP, self.geometry, options, False,
            None, coefficients, None, dx, None, dy, output, gated, None, None,
        )  # fmt: skip
        return dx, None, None, gated
