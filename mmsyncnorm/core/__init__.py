"""The one computation behind every batch and instance layer."""

import torch
from torch import Tensor

from ..compat import is_compiling, is_exporting, is_under_torch_func
from ..exchange.ranks import SyncGroup, is_distributed
from ..log import warn_once
from ..ops import Options, State
from . import custom_operators, function, steps, torch_operators
from .checks import check_input, check_state
from .inversion import Inversion


@custom_operators.entry_point
def normalize(
    x: Tensor,
    state: State,
    options: Options,
    sync_group: SyncGroup | None = None,
    residual: Tensor | None = None,
    inversion: Inversion | None = None,
) -> Tensor:
    """Return ``act(xhat * weight + bias [+ residual])``, pooled over ``sync_group``."""
    if is_compiling():
        return _compile(x, state, options, sync_group, residual)
    if torch_operators.is_needed(x):
        return _trace(x, state, options, sync_group, residual)
    x, passes = steps.prepare(x, options)
    if not passes.accepts(state, options):
        check_state(x, state, options)
    if residual is not None:
        residual = passes.conform(residual)
    exchange = None if sync_group is None else sync_group.exchange()
    options = steps.options_for(exchange, options)
    state = steps.once_per_step(state, options)
    if not torch.is_grad_enabled():
        return steps.forward(passes, options, x, state, exchange, residual)[0]
    job = function.make_job((passes, options, state, exchange, None, None))
    if inversion is not None and residual is None:
        job = job.with_inversion(inversion, x)
    return function.apply(x, state[0], state[1], residual, job)


def _compile(
    x: Tensor, state: State, options: Options, sync_group: SyncGroup | None, residual: Tensor | None
) -> Tensor:
    check_input(x)
    check_state(x, state, options)
    wants_standard = is_exporting() or is_under_torch_func()
    if wants_standard and (sync_group is None or not is_distributed()):
        return torch_operators.normalize(x, state, options, residual)
    return custom_operators.normalize(x, state, options, sync_group, residual)


def _trace(
    x: Tensor, state: State, options: Options, sync_group: SyncGroup | None, residual: Tensor | None
) -> Tensor:
    check_input(x)
    if not torch.jit.is_tracing():  # There each comparison of sizes would warn.
        check_state(x, state, options)
    if x.is_meta or sync_group is None or sync_group.exchange() is None:
        if not x.is_meta:
            warn_once("torch.func, forward-mode autograd and tracers run torch's own norm kernels.")
        return torch_operators.normalize(x, state, options, residual)
    if torch_operators.is_transformed() or not custom_operators.IS_AVAILABLE:
        raise torch_operators.across_ranks_error()
    return custom_operators.normalize(x, state, options, sync_group, residual)
