"""The one computation behind every batch and instance layer."""

import torch
from torch import Tensor

from ..compat import is_compiling, is_exporting, is_under_torch_func
from ..exchange.ranks import Peers, is_distributed
from ..log import warn_once
from ..ops import Options, State
from . import function, library, standard, steps
from .checks import check_input, check_state
from .inversion import Inversion


@library.entry_point
def normalize(
    x: Tensor,
    state: State,
    options: Options,
    peers: Peers | None = None,
    residual: Tensor | None = None,
    inversion: Inversion | None = None,
) -> Tensor:
    """Return ``act(xhat * weight + bias [+ residual])``, with statistics pooled over ``peers``."""
    if is_compiling():
        return _compile(x, state, options, peers, residual)
    if standard.is_needed(x):
        return _trace(x, state, options, peers, residual)
    x, passes = steps.prepare(x, options)
    if not passes.accepts(state, options):
        check_state(x, state, options)
    if residual is not None:
        residual = passes.conform(residual)
    link = None if peers is None else peers.link()
    options = steps.options_for(link, options)
    state = steps.once_per_step(state, options)
    if not torch.is_grad_enabled():
        return steps.forward(passes, options, x, state, link, residual)[0]
    job = function.make_job((passes, options, state, link, None, None))
    if inversion is not None and residual is None:
        job = job.with_inversion(inversion, x)
    return function.apply(x, state[0], state[1], residual, job)


def _compile(
    x: Tensor, state: State, options: Options, peers: Peers | None, residual: Tensor | None
) -> Tensor:
    check_input(x)
    check_state(x, state, options)
    wants_standard = is_exporting() or is_under_torch_func()
    if wants_standard and (peers is None or not is_distributed()):
        return standard.normalize(x, state, options, residual)
    return library.normalize(x, state, options, peers, residual)


def _trace(
    x: Tensor, state: State, options: Options, peers: Peers | None, residual: Tensor | None
) -> Tensor:
    check_input(x)
    if not torch.jit.is_tracing():  # There each comparison of sizes would warn.
        check_state(x, state, options)
    if x.is_meta or peers is None or peers.link() is None:
        if not x.is_meta:
            warn_once("torch.func, forward-mode autograd and tracers run torch's own norm kernels.")
        return standard.normalize(x, state, options, residual)
    if standard.is_transformed() or not library.IS_AVAILABLE:
        raise standard.across_ranks_error()
    return library.normalize(x, state, options, peers, residual)
