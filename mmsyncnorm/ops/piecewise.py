"""The reference on one piece of the input at a time, so that it can train a real model.

Its float64 temporaries take over 40 bytes for each element. Messages add, so pieces lose nothing.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from .options import Gradients, GradientTypes, Options, Saved
from .reference import ReferencePasses

# Each piece costs a GPU dozens of launches, so they are few and large.
MOST_PIECES, LEAST_ELEMENTS = 16, 2**21


class PiecewisePasses(ReferencePasses):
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
        for values, output in self.cut(saved.values, saved.output):
            yield saved._replace(values=values, output=output)

    def moments(self, options: Options, x: Tensor) -> Tensor:
        whole = super().moments
        return _add([whole(options, piece) for (piece,) in self.cut(x)])

    def repeat(self, options: Options, x: Tensor, table: Tensor, residual: Tensor | None) -> Tensor:
        y = torch.empty_like(x)
        for result, piece, added in self.cut(y, x, residual):
            result.copy_(super().repeat(options, piece, table, added))
        return y

    def grad_sums(
        self, options: Options, saved: Saved, dy: Tensor, types: GradientTypes
    ) -> tuple[Tensor, Gradients]:
        residual = None if saved.output is None else torch.empty_like(saved.values)
        messages = []
        for piece, (given, result) in zip(self.cut_saved(saved), self.cut(dy, residual)):
            message, gradients = super().grad_sums(options, piece, given, (None, None))
            messages.append(message)
            if result is not None:
                result.copy_(gradients[3])
        total = _add(messages)
        return total, (None, *self.parameter_gradients(total, types), residual)

    def grad_input(self, options: Options, saved: Saved, dy: Tensor, message: Tensor) -> Tensor:
        dx = torch.empty_like(saved.values)
        for piece, (given, result) in zip(self.cut_saved(saved), self.cut(dy, dx)):
            result.copy_(super().grad_input(options, piece, given, message))
        return dx


def _add(messages: list[Tensor]) -> Tensor:
    """Each piece's message already has the weight and the count of the whole input."""
    return torch.cat([torch.stack(messages)[:, :-2].sum(0), messages[0][-2:]])


def bind_reference(x: Tensor, per_sample: bool) -> ReferencePasses:
    is_large = x.numel() >= 2 * LEAST_ELEMENTS
    return (PiecewisePasses if is_large else ReferencePasses)(x, per_sample)
