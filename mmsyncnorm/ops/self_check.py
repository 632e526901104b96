"""Holds a back end's kernels against the reference, on the device itself."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..activations import LEAKY_RELU, NONE, NUMBERS
from .options import Options, Saved, State
from .passes import Passes
from .reference import ReferencePasses

Bind = Callable[[Tensor, bool], Passes]
TOLERANCES = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 6e-3}
# Each needs other CUDA kernels, in either layout. A GPU splits their channels over several blocks.
SHAPES = [(4, 16, 96, 104), (4, 6, 97, 98), (3, 5, 61, 63)]
# Activation, per sample, backward from the output, residual.
_CASES = [
    (NUMBERS['elu'], False, False, False),
    (NONE, True, False, False),
    (LEAKY_RELU, False, True, False),
    (NUMBERS['relu'], False, False, True),
]


def _run(bind: Bind, x: Tensor, dy: Tensor, case: tuple) -> list[Tensor]:
    activation, per_sample, from_output, has_residual = case
    passes, options = (
        bind(x, per_sample),
        Options(activation, 0.5, 1e-5, 0.1, True, False, per_sample),
    )
    ramp = torch.linspace(0.5, 1.5, x.size(1), dtype=torch.float32, device=x.device)
    state = State(ramp, ramp - 0.9, torch.zeros_like(ramp), torch.ones_like(ramp))
    message = passes.moments(options, x) if has_residual else None  # As between ranks.
    y, table = passes.normalize(
        options, x, message, state, dy if has_residual else None, from_output
    )
    saved = Saved(y if from_output else x, table, y if has_residual else None, from_output)
    # The gradient vanishes at the kink, where rounding decides the side.
    gradients = passes.gradients(options, saved, dy * y.abs(), (torch.float32, torch.float32))
    return [tensor for tensor in (y, *gradients, *state[2:]) if tensor is not None]


@torch.no_grad()
def worst_error(
    bind: Bind,
    device: torch.device,
    dtype: torch.dtype,
    channels_last: bool,
    shape: tuple[int, ...],
) -> float:
    """Return the largest relative error of any result. It is NaN if any result is."""
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(2, *shape, generator=generator, device='cpu') + 1
    layout = torch.channels_last if channels_last else torch.contiguous_format
    x, dy = (tensor.to(device, dtype).contiguous(memory_format=layout) for tensor in values)
    errors = [
        (ours.double() - truth.double()).norm() / truth.double().norm()
        for case in _CASES
        for ours, truth in zip(_run(bind, x, dy, case), _run(ReferencePasses, x, dy, case))
    ]
    return float(torch.stack(errors).max())
