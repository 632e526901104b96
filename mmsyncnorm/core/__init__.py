"""The one computation behind every batch and instance layer."""

import torch
from torch import Tensor

from ..exchange.ranks import Peers
from ..ops import Options, State
from . import function, steps
from .checks import check_input, check_state
from .inversion import Inversion


def normalize(
    x: Tensor,
    state: State,
    options: Options,
    peers: Peers | None = None,
    residual: Tensor | None = None,
    inversion: Inversion | None = None,
) -> Tensor:
    """Return ``act(xhat * weight + bias [+ residual])``, with statistics pooled over ``peers``."""
    check_input(x)
    check_state(x, state, options)
    x, passes = steps.prepare(x, options)
    if residual is not None:
        residual = passes.conform(residual)
    link = None if peers is None else peers.link()
    if link is None:
        options = steps.alone(options)
    state = steps.once_per_step(state, options)
    if not torch.is_grad_enabled():
        return steps.forward(passes, options, x, state, link, residual)[0]
    job = function.Job(passes, options, state, link)
    if inversion is not None and residual is None:
        job = job.with_inversion(inversion, x)
    return function.apply(x, state.weight, state.bias, residual, job)
