"""The usual training call in few Python steps, since with small batches the host sets the pace.

It only recognises what the general way has accepted before, and hands everything else to that.
"""

from typing import Any

import torch
from torch import Tensor

from ..compat import direct_apply, is_replaying, never_compiled
from ..exchange.ranks import Peers
from ..ops import Options, State, known_passes
from . import function, recompute, second_order, standard, steps
from .function import Job, make_job, make_saved


class PlainNormalization(torch.autograd.Function):
    """``Normalization`` with no residual, inversion or recomputation. It saves the same tensors."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, residual: None, job: Job
    ) -> Tensor:
        passes, options, state, link, _, _ = ctx.job = job
        y, table = steps.forward(passes, options, x, state, link)
        ctx.save_for_backward(x, table, None, weight)
        return y

    @staticmethod
    @never_compiled
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        passes, options, state, link, _, _ = ctx.job
        tensors = x, table, _, _ = ctx.saved_tensors
        if (
            ctx.needs_input_grad != _ALL_GRADIENTS
            or second_order.is_needed(dy)
            or not (passes.is_usual(x) and passes.is_usual(dy))
        ):
            return function.differentiate(ctx, tensors, dy)
        saved, types = make_saved((x, table, None, False)), (state[0].dtype, state[1].dtype)
        return *steps.backward(passes, options, saved, dy, link, types, True), None


_ALL_GRADIENTS = True, True, True, False, False
_apply = direct_apply(PlainNormalization)


def attempt(x: Tensor, state: State, options: Options, peers: Peers | None) -> Tensor | None:
    """Return what ``core.normalize`` would for a batch layer with batch statistics, or None."""
    if standard.is_needed(x) or is_replaying() or recompute.current() is not None:
        return None
    passes = known_passes(x, False)
    if passes is None or not passes.is_dense or x.is_neg():
        return None
    if not passes.accepts(state, options):
        return None
    link = None if peers is None else peers.link()
    return _apply(x, state[0], state[1], None, make_job((passes, options, state, link, None, None)))
