"""Holds a back end's kernels against the reference, on the device itself."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..activations import LEAKY_RELU, NONE, NUMBERS
from .nvrtc import INTERLEAVED, RAGGED, Variant
from .options import Options, Saved, State
from .passes import Passes
from .reference import ReferencePasses

Bind = Callable[[Tensor, bool], Passes]
TOLERANCES = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 6e-3}
# Activation, per sample, backward from the output, residual.
_CASES = [
    (NUMBERS['elu'], False, False, False),
    (NONE, True, False, False),
    (LEAKY_RELU, False, True, False),
    (NUMBERS['relu'], False, False, True),
]


def shape_for(variant: Variant) -> tuple[int, int, int, int]:
    """Return a shape that selects the variant, and whose channels a GPU splits over blocks."""
    if variant.width == 1:
        return 3, 5, 61, 63
    if variant.layout == RAGGED or variant.width == 2:
        return 4, 6, 97, 98
    return 4, 16, 96, 104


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
def worst_error(bind: Bind, device: torch.device, variant: Variant) -> float:
    """Return the largest relative error of any result. It is NaN if any result is."""
    generator, dtype = torch.Generator().manual_seed(0), variant.torch_dtype
    values = torch.randn(2, *shape_for(variant), generator=generator, device='cpu') + 1
    layout = torch.channels_last if variant.layout == INTERLEAVED else torch.contiguous_format
    x, dy = (t.to(device, dtype, copy=True, memory_format=layout) for t in values)
    errors = [
        (ours.double() - truth.double()).norm() / truth.double().norm()
        for case in _CASES
        for ours, truth in zip(_run(bind, x, dy, case), _run(ReferencePasses, x, dy, case))
    ]
    return float(torch.stack(errors).max())
