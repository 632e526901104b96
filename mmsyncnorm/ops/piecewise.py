"""The reference on one piece of the input at a time, so that it can train a real model.

Its float64 temporaries take about 40 bytes for each element. Sums add, so pieces lose nothing.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from .options import Options, Saved
from .reference import ReferencePasses, WidePasses, follows_add

# Each piece costs a GPU dozens of launches, so they are few and large.
MOST_PIECES, LEAST_ELEMENTS = 16, 2**21


class PiecewisePasses(WidePasses):
    def __init__(self, x: Tensor, per_sample: bool) -> None:
        super().__init__(x, per_sample)
        summed_dims = [*([] if per_sample else [0]), *range(2, x.dim())]
        self.dim = max(summed_dims, key=x.size, default=0)  # With none, the core refuses the input.
        self.pieces = min(x.numel() // LEAST_ELEMENTS, MOST_PIECES, x.size(self.dim))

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

    def repeat(self, options: Options, x: Tensor, table: Tensor, residual: Tensor | None) -> Tensor:
        y = torch.empty_like(x)
        for result, piece, added in self.cut(y, x, residual):
            result.copy_(super().repeat(options, piece, table, added))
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
    is_large = x.numel() >= 2 * LEAST_ELEMENTS
    return (PiecewisePasses if is_large else ReferencePasses)(x, per_sample)
