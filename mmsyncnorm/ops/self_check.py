"""Holds one variant of a back end's kernels against the float64 reference, on the device itself."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..activations import ACTIVATIONS, LEAKY_RELU, NONE
from .nvrtc import INTERLEAVED, RAGGED, Variant
from .options import Options, Saved, State
from .passes import Passes
from .reference import ReferencePasses

Bind = Callable[[Tensor, bool], Passes]
TOLERANCES = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 6e-3}
_PARAM = 0.5


class _Case(NamedTuple):
    options: Options
    saves: str = 'input'  # Or 'output' or, after an add, 'both' or 'residual'.
    is_synchronised: bool = False  # Each pass is then a call of its own.

    @property
    def adds(self) -> bool:
        return self.saves in ('both', 'residual')


def shape_for(variant: Variant) -> tuple[int, int, int, int]:
    """Return a shape that selects the variant, and whose channels a GPU splits over blocks.

    Its first row of pixels selects the same variant, and one block takes a whole channel of that.
    """
    if variant.width == 1:
        return 3, 5, 61, 63
    if variant.layout == RAGGED or variant.width == 2:
        return 4, 6, 97, 98
    return 4, 16, 96, 104


def _cases(activation: int, channels: int, is_large: bool) -> Iterator[_Case]:
    """Size matters only to the sums, so the small tensor does for the other ways through a map."""
    batch = Options(activation, _PARAM, 1e-5, 0.1, True, False, False)
    after_add = 'both' if ACTIVATIONS[activation].output_is_enough(_PARAM) else 'residual'
    pooled_channels = next(size for size in (4, 3, channels) if channels % size == 0)
    yield _Case(batch)
    yield _Case(batch, after_add, is_synchronised=True)
    yield _Case(batch._replace(per_sample=True, pooled_channels=pooled_channels))
    if not is_large:
        yield _Case(batch._replace(per_sample=True), 'residual')
        yield _Case(batch._replace(batch_statistics=False), after_add)
        if activation in (NONE, LEAKY_RELU):
            yield _Case(batch, 'output')


def _new_state(options: Options, x: Tensor) -> State:
    dtype = torch.promote_types(x.dtype, torch.float32)
    ramp = torch.linspace(0.5, 3, x.size(1), dtype=torch.float32, device=x.device).to(dtype)
    state = State(ramp, ramp - 1, ramp / 2, ramp / 4 + 1)
    return state if options.pooled_channels == 1 else state.without_buffers()


def _results(bind: Bind, case: _Case, x: Tensor, dy: Tensor, residual: Tensor) -> list[Tensor]:
    options, added, from_output = (
        case.options,
        residual if case.adds else None,
        case.saves == 'output',
    )
    passes, state = bind(x, options.per_sample), _new_state(options, x)
    sums = passes.moments(options, x) if case.is_synchronised else None
    y, coefficients = passes.normalize(options, x, sums, state, from_output, added)
    alone = passes.find_coefficients(options, x, sums, state)  # As a compiled layer does.
    repeated = passes.repeat(options, x, alone, added)
    saved = {
        'input': Saved(x, coefficients),
        'output': Saved(y, coefficients, from_output=True),
        'both': Saved(x, coefficients, output=repeated),
        'residual': Saved(x, coefficients, residual=residual),
    }[case.saves]
    backward = Passes.gradients if case.is_synchronised else type(passes).gradients
    results = [y, repeated, state.running_mean, state.running_var]
    results += backward(passes, options, saved, dy, (torch.float32, torch.float32))
    if case.saves == 'both' and not options.batch_statistics:
        results += passes.frozen_gradients(options, coefficients, repeated, dy, True)
    return [tensor for tensor in results if tensor is not None]


def _is_near_a_kink(case: _Case, x: Tensor, residual: Tensor) -> Tensor:
    """There the derivative jumps, and rounding decides the side."""
    plain = case.options._replace(activation=NONE)
    z, _ = ReferencePasses(x, plain.per_sample).normalize(plain, x, None, _new_state(plain, x))
    z = z + residual if case.adds else z
    gate, one = ACTIVATIONS[case.options.activation].gate_by_input, torch.ones_like(z)
    return (gate(z + 1e-3, one, _PARAM) - gate(z - 1e-3, one, _PARAM)).abs() > 0.01


def _errors(bind: Bind, case: _Case, x: Tensor, dy: Tensor, residual: Tensor) -> Iterator[Tensor]:
    wide_x, wide_residual = x.double(), residual.double()
    dy = dy.clone().masked_fill_(_is_near_a_kink(case, wide_x, wide_residual), 0)
    truths = _results(ReferencePasses, case, wide_x, dy.double(), wide_residual)
    for ours, truth in zip(_results(bind, case, x, dy, residual), truths, strict=True):
        yield (ours.double() - truth).norm() / truth.double().norm()


@torch.no_grad()
def worst_error(bind: Bind, device: torch.device, variant: Variant) -> float:
    """Return the largest relative error of any result. It is NaN if any result is."""
    generator, shape = torch.Generator().manual_seed(0), shape_for(variant)
    values = torch.randn(3, *shape, generator=generator, dtype=torch.float32, device='cpu') + 1
    values[1] += values[0] / 2  # Or the weight's gradient would be little more than rounding.
    layout = torch.channels_last if variant.layout == INTERLEAVED else torch.contiguous_format
    errors: list[Tensor] = []
    for is_large in (False, True):
        tensors = [
            tensor.to(device, variant.torch_dtype, copy=True, memory_format=layout)
            for tensor in (values if is_large else values[:, :, :, :1])
        ]
        for case in _cases(variant.activation, shape[1], is_large):
            errors += _errors(bind, case, *tensors)
    return float(torch.stack(errors).max())
