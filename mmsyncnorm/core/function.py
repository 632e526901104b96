"""The autograd function that every batch and instance layer runs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..activations import LEAKY_RELU
from ..compat import direct_apply, lazy_clone, never_compiled
from ..exchange.ranks import LayerExchange
from ..ops import Options, Passes, Saved, State
from ..ops.options import GradientTypes, maker
from . import inversion as inverting
from . import recompute, second_order, steps
from .inversion import Inversion

make_saved = maker(Saved)


class Job(NamedTuple):
    """A call's arguments that need no gradient, and what it does to save and restore tensors."""

    passes: Passes
    options: Options
    state: State
    exchange: LayerExchange | None
    inversion: Inversion | None = None
    handle: Tensor | None = None

    def with_inversion(self, inversion: Inversion | None, x: Tensor) -> 'Job':
        tensors = x, self.state.weight, self.state.bias
        needs_backward = any(tensor is not None and tensor.requires_grad for tensor in tensors)
        # Recomputation saves as much, and is exact for any weight.
        is_wanted = inversion is not None and needs_backward and recompute.current() is None
        if not is_wanted or not inverting.is_possible(self.options):
            return self
        return Job(*self[:4], inversion, inverting.make_handle(x) if x.requires_grad else None)

    def pack(self, x: Tensor, y: Tensor, table: Tensor, residual: Tensor | None) -> tuple:
        """Return the four tensors to save. The weight is there for autograd's version check."""
        kept = None if self.inversion is None else self.inversion.keep(y, table)
        if kept is not None:
            # The table's shape tells which tensor this is, even after a checkpoint's replay.
            return kept, table[None], None, self.state.weight
        scope = recompute.current()
        is_dropped = scope and scope.offer(y, self.passes, self.options, table, x, residual)
        if residual is not None and self.options.activation == LEAKY_RELU and not is_dropped:
            y = (lazy_clone or torch.clone)(y)  # torch's own lets the model overwrite its output.
        return x, table, None if residual is None else y, self.state.weight

    def unpack(self, tensors: Sequence[Tensor]) -> Saved:
        values, table, output, _ = tensors
        conform, from_output = self.passes.conform, table.dim() == 3
        output = None if output is None else conform(output)
        return make_saved(
            (conform(values), table[0] if from_output else table, output, from_output, None)
        )

    def gradient_types(self, needs_weight: bool, needs_bias: bool) -> GradientTypes:
        weight, bias, _, _, _ = self.state
        return (
            weight.dtype if needs_weight and weight is not None else None,
            bias.dtype if needs_bias and bias is not None else None,
        )

    def differentiable(self, saved: Saved, dy: Tensor, types: GradientTypes) -> second_order.Shard:
        if saved.from_output:
            saved = inverting.recover_input(saved, self.options, self.handle)
        return second_order.Shard(saved, self.state, dy, types)


class Normalization(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        job: Job,
    ) -> Tensor:
        passes, options, state, exchange, inversion, _ = ctx.job = job
        y, table = steps.forward(
            passes, options, x, state, exchange, residual, inversion is not None
        )
        ctx.save_for_backward(*job.pack(x, y, table, residual))
        return y

    @staticmethod
    @never_compiled
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return differentiate(ctx.job, ctx.needs_input_grad, ctx.saved_tensors, dy)


def differentiate(
    job: Job, needs: Sequence[bool], tensors: Sequence[Tensor], dy: Tensor
) -> tuple[Tensor | None, ...]:
    """Takes the saved tensors, since a checkpoint lets them be unpacked only once."""
    passes, options, _, exchange, _, _ = job
    needs_input, needs_weight, needs_bias, _, _ = needs
    saved, types = job.unpack(tensors), job.gradient_types(needs_weight, needs_bias)
    if second_order.is_needed(dy):
        shard = job.differentiable(saved, dy, types)
        return *second_order.gradients([shard], options, exchange)[0], None
    dy = passes.arrange(dy)
    return *steps.backward(passes, options, saved, dy, exchange, types, needs_input), None


apply = direct_apply(Normalization)
make_job = maker(Job)
