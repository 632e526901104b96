"""The reference as a back end: in float32, and on one piece of a large input at a time.

Its temporaries are several times the size of what it works on. Sums add, so pieces lose nothing.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from .options import Options, Saved
from .reference import ReferencePasses, follows_add

# Each piece costs a GPU some thirty launches, so they are large. A CPU's stay in its cache.
MOST_PIECES, GPU_PIECE_BYTES, CPU_PIECE_BYTES = 16, 2**24, 2**21


class PiecewisePasses(ReferencePasses):
    def __init__(self, x: Tensor, per_sample: bool, pieces: int) -> None:
        super().__init__(x, per_sample)
        summed_dims = [*([] if per_sample else [0]), *range(2, x.dim())]
        self.dim = max(summed_dims, key=x.size, default=0)  # With none, the core refuses the input.
        self.pieces = min(pieces, MOST_PIECES, x.size(self.dim))

    def narrow(self, values: Tensor, copy: bool = False) -> Tensor:
        return values  # The copy into the whole result converts it.

    def cut(self, *tensors: Tensor | None) -> Iterator[tuple]:
        absent = [None] * self.pieces
        return zip(
            *(absent if t is None else t.tensor_split(self.pieces, self.dim) for t in tensors)
        )

    def cut_saved(self, saved: Saved) -> Iterator[Saved]:
        for values, output, residual in self.cut(saved.values, saved.output, saved.residual):
            yield saved._replace(values=values, output=output, residual=residual)

    def input_sums(self, x: Tensor) -> Tensor:
        whole = super().input_sums
        return torch.stack([whole(piece) for (piece,) in self.cut(x)]).sum(0)

    def repeat(
        self, options: Options, x: Tensor, coefficients: Tensor, residual: Tensor | None
    ) -> Tensor:
        y = torch.empty_like(x)
        for result, piece, added in self.cut(y, x, residual):
            result.copy_(super().repeat(options, piece, coefficients, added))
        return y

    def gated_sums(
        self, options: Options, saved: Saved, dy: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        residual = torch.empty_like(saved.values) if follows_add(saved) else None
        all_sums = []
        for piece, (given, result) in zip(self.cut_saved(saved), self.cut(dy, residual)):
            sums, gated = super().gated_sums(options, piece, given)
            all_sums.append(sums)
            if result is not None:
                result.copy_(gated)
        return torch.stack(all_sums).sum(0), residual

    def combine(self, options: Options, saved: Saved, dy: Tensor, terms: Tensor | None) -> Tensor:
        dx = torch.empty_like(saved.values)
        for piece, (given, result) in zip(self.cut_saved(saved), self.cut(dy, dx)):
            result.copy_(super().combine(options, piece, given, terms))
        return dx


def bind_reference(x: Tensor, per_sample: bool) -> ReferencePasses:
    precision = torch.promote_types(x.dtype, torch.float32)
    piece_bytes = CPU_PIECE_BYTES if x.is_cpu else GPU_PIECE_BYTES
    pieces = math.ceil(x.numel() * precision.itemsize / piece_bytes)
    passes = (
        PiecewisePasses(x, per_sample, pieces) if pieces > 1 else ReferencePasses(x, per_sample)
    )
    passes.precision = precision
    return passes
