"""The autograd function that every batch and instance layer runs."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..exchange.ranks import Link
from ..ops import Options, Passes, Saved, State
from ..ops.options import Gradients, GradientTypes
from . import second_order, steps


class Job(NamedTuple):
    """A call's arguments that need no gradient."""

    passes: Passes
    options: Options
    state: State
    link: Link | None


def gradient_types(state: State, needs_weight: bool, needs_bias: bool) -> GradientTypes:
    weight, bias = state[:2]
    return (
        weight.dtype if needs_weight and weight is not None else None,
        bias.dtype if needs_bias and bias is not None else None,
    )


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
        passes, options, state, link = ctx.job = job
        y, table = steps.forward(passes, options, x, state, link, residual)
        ctx.save_for_backward(x, table, None if residual is None else y, weight)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        passes, options, state, link = ctx.job
        values, table, output, _ = ctx.saved_tensors
        needs_input, needs_weight, needs_bias, _, _ = ctx.needs_input_grad
        types = gradient_types(state, needs_weight, needs_bias)
        gradients: Gradients
        if second_order.is_needed(dy):
            shard = second_order.Shard(Saved(values, table, output), state, dy, types)
            (gradients,) = second_order.gradients([shard], options, link)
        else:
            output = None if output is None else passes.conform(output)
            saved = Saved(passes.conform(values), table, output)
            dy = passes.conform(dy)
            gradients = steps.backward(passes, options, saved, dy, link, types, needs_input)
        return *gradients, None


# Function.apply spends a few microseconds on torch.func, which never gets this far.
apply = super(torch.autograd.Function, Normalization).apply  # type: ignore[misc]
