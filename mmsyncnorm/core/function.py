"""The one autograd function of the batch, instance and group layers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..activations import ACTIVATIONS, NONE
from ..compat.autograd import direct_apply
from ..compat.compiler import never_compiled
from ..compat.devices import is_capturing
from ..compat.tensors import lazy_clone
from ..exchange.ranks import LayerExchange
from ..log import warn_once
from ..ops import Saved, State
from ..ops.options import SCALE, Gradients, GradientTypes, maker
from . import inversion as inverting
from . import second_order
from .inversion import Inversion
from .plan import Plan

# What backward works from. A frozen layer has running statistics and no parameter's gradient.
FROM_INPUT, FROM_OUTPUT, FROZEN = range(3)
# The positions of the saved tensors. The output and the residual may give way to a recipe.
VALUES_SLOT, OUTPUT_SLOT, RESIDUAL_SLOT = range(3)


class Record(NamedTuple):
    """What forward leaves for backward, besides the saved tensors."""

    plan: Plan
    state: State
    exchange: LayerExchange | None
    coefficients: Tensor
    works: int  # FROM_INPUT, FROM_OUTPUT or FROZEN.
    has_residual: bool = False
    handle: Tensor | None = None  # Where an input that was not kept stands in the graph.

    def saved(self, tensors: Sequence[Tensor]) -> Saved:
        """Saved-tensor hooks may give tensors back in another layout."""
        Inversion.backward_passes += 1
        values, output, residual, _ = tensors
        conform = self.plan.passes.conform
        return _make_saved(
            (
                conform(values),
                self.coefficients,
                None if output is None else conform(output),
                self.works == FROM_OUTPUT,
                None if residual is None else conform(residual),
            )
        )

    def gradient_types(self, needs_weight: bool, needs_bias: bool) -> GradientTypes:
        weight, bias, _, _, _ = self.state
        return (
            weight.dtype if needs_weight and weight is not None else None,
            bias.dtype if needs_bias and bias is not None else None,
        )

    def differentiable(self, saved: Saved, dy: Tensor, types: GradientTypes) -> second_order.Shard:
        if saved.from_output:
            saved = inverting.recover_input(saved, self.plan.options, self.handle)
        return second_order.Shard(saved, self.state, dy, types)


class Call(NamedTuple):
    """What forward takes besides the tensors with gradients. One tuple is quicker to pass.

    Attributes:
        inversion: Set, with its ``handle``, if the layer may keep its output in place of its input.
    """

    plan: Plan
    state: State
    exchange: LayerExchange | None
    inversion: Inversion | None = None
    handle: Tensor | None = None


_make_call, _make_saved, _make_record = maker(Call), maker(Saved), maker(Record)


class Normalization(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        call: Call,
    ) -> Any:
        plan, state, exchange, inversion, handle = call
        y, coefficients = plan.forward(x, state, exchange, inversion is not None, residual)
        needs_input, needs_weight, needs_bias, needs_residual, _ = needs = ctx.needs_input_grad
        adds, trains = residual is not None, needs_weight or needs_bias
        works = FROM_INPUT
        if plan.output_is_enough and not (plan.options.batch_statistics or trains):
            works = FROZEN
            if plan.options.activation != NONE and (needs_input or needs_residual):
                ctx.save_for_backward(None, _kept(y, plan), None, None)
        elif adds and plan.output_is_enough:
            ctx.save_for_backward(x, _kept(y, plan) if True in needs else y, None, weight)
        else:
            kept = (
                None if inversion is None else inversion.keep(y, coefficients, state, plan.options)
            )
            works = FROM_INPUT if kept is None else FROM_OUTPUT
            # The weight is there for autograd's check of versions.
            ctx.save_for_backward(x if kept is None else kept, None, residual, weight)
        ctx.record = _make_record((plan, state, exchange, coefficients, works, adds, handle))
        # Fusion sets these later: what makes the output again, and the output if the model has
        # written to it through `.data`.
        ctx.recipe = ctx.written_output = None
        ctx.set_materialize_grads(False)
        return y

    @staticmethod
    @never_compiled
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:
        record = ctx.record
        is_plain = record.works == FROZEN and record.plan.options.activation == NONE
        tensors: Any = _NOTHING if is_plain else ctx.saved_tensors
        if ctx.written_output is not None:  # torch's activation would work from that.
            tensors = tensors[VALUES_SLOT], ctx.written_output, None, None
        ctx.recipe = None  # It holds the input, and the graph outlives its backward.
        if dy is None:
            if record.exchange is None:
                return (None,) * 5
            dy = torch.zeros_like(tensors[VALUES_SLOT])  # The other ranks may have a gradient.
        dx, weight, bias, gated = _differentiate(record, ctx.needs_input_grad, tensors, dy)
        return dx, weight, bias, gated if record.has_residual else None, None


_NOTHING = (None,) * 4


def _kept(y: Tensor, plan: Plan) -> Tensor:
    """The model may overwrite an output that torch's own activation would not have saved."""
    if plan.activation_saves_output:
        return y
    if lazy_clone is None:
        warn_once('This torch has no copy-on-write tensors, so some outputs are copied.')
    # A copy on write would wait for the GPU, which a capture forbids.
    return y.clone() if lazy_clone is None or is_capturing(y) else lazy_clone(y)


def _differentiate(record: Record, needs: Sequence[bool], tensors: Any, dy: Tensor) -> Gradients:
    plan, _, exchange, coefficients, works, has_residual, _ = record
    passes, options = plan.passes, plan.options
    if works == FROZEN:
        output = None if tensors[OUTPUT_SLOT] is None else passes.conform(tensors[OUTPUT_SLOT])
        if not second_order.is_needed(dy):
            dy = passes.arrange(dy)
            return passes.frozen_gradients(options, coefficients, output, dy, has_residual)
        gate: Any = ACTIVATIONS[options.activation].gate_by_output
        gated = dy if output is None else gate(output.detach(), dy, options.activation_param)
        scale = coefficients[SCALE].view(-1, *[1] * (dy.dim() - 2))
        return gated * scale, None, None, gated if has_residual else None
    needs_input, needs_weight, needs_bias, _, _ = needs
    saved, types = record.saved(tensors), record.gradient_types(needs_weight, needs_bias)
    if second_order.is_needed(dy):
        shard = record.differentiable(saved, dy, types)
        return second_order.gradients([shard], options, exchange)[0]
    return plan.backward(saved, passes.arrange(dy), exchange, types, needs_input)


apply = direct_apply(Normalization)


def apply_plan(
    x: Tensor,
    plan: Plan,
    state: State,
    exchange: LayerExchange | None,
    inversion: Inversion | None,
    residual: Tensor | None = None,
) -> Tensor:
    """A residual, in the input's layout, is added before the activation."""
    if not torch.is_grad_enabled():
        return plan.forward(x, state, exchange, False, residual)[0]
    handle = None
    if inversion is not None:
        inversion, handle = inverting.offer(inversion, x, state, plan.options)
    call = _make_call((plan, state, exchange, inversion, handle))
    return apply(x, state.weight, state.bias, residual, call)
