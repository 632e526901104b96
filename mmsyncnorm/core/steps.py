"""Pass, exchange, pass: one direction of a layer, without autograd."""

from torch import Tensor

from ..compat import is_replaying
from ..exchange.ranks import LayerExchange
from ..log import warn_once
from ..ops import Options, Passes, Saved, State, known_passes, passes_for
from ..ops.options import Gradients, GradientTypes
from .checks import check_input, single_value_error


def prepare(x: Tensor, options: Options) -> tuple[Tensor, Passes]:
    """Return the input in a layout that the passes read, and the passes for it."""
    passes = known_passes(x, options.per_sample)
    if passes is None:  # Otherwise an input just like it has passed.
        check_input(x)
        passes = passes_for(x, options.per_sample)
    if passes.is_dense and not x.is_neg():
        return x, passes
    warn_once(
        'An input is neither contiguous nor channels-last (a crop or a permutation, say), so it '
        'is copied first.'
    )
    x = passes.arrange(x)
    return x, passes_for(x, options.per_sample)


def once_per_step(state: State, options: Options) -> State:
    """Leave out the buffers when checkpointing repeats a forward that already moved them."""
    return state.without_buffers() if options.batch_statistics and is_replaying() else state


def options_for(exchange: LayerExchange | None, options: Options) -> Options:
    """One rank has plain batch norm's statistics in either stats_mode."""
    if exchange is None and options.rank_weighted:
        return options._replace(rank_weighted=False)
    return options


def forward(
    passes: Passes,
    options: Options,
    x: Tensor,
    state: State,
    exchange: LayerExchange | None,
    residual: Tensor | None = None,
    invertible: bool = False,
) -> tuple[Tensor, Tensor]:
    message = None
    if exchange is not None:
        size = 2 * passes.stats + 2
        envelope = exchange.envelope(size, passes.device, 'forward')
        passes.moments(options, x, envelope)
        message = exchange.send(envelope, size, 'forward')
    elif passes.count == 1 and options.batch_statistics:
        raise single_value_error(x.shape, options.per_sample)
    return passes.normalize(options, x, message, state, residual, invertible)


def backward(
    passes: Passes,
    options: Options,
    saved: Saved,
    dy: Tensor,
    exchange: LayerExchange | None,
    types: GradientTypes,
    needs_input: bool,
) -> Gradients:
    if exchange is None and needs_input:
        if options.batch_statistics or types != (None, None) or saved.output is not None:
            return passes.gradients(options, saved, dy, types)
        return passes.grad_input(options, saved, dy, None), None, None, None  # A frozen layer.
    size = 2 * passes.stats + 2
    envelope = None if exchange is None else exchange.envelope(size, passes.device, 'backward')
    message, (dx, weight, bias, residual) = passes.grad_sums(options, saved, dy, types, envelope)
    if exchange is not None:  # Even if this rank's input needs no gradient: another's may.
        message = exchange.send(envelope, size, 'backward')
    if needs_input:
        dx = passes.grad_input(options, saved, dy if residual is None else residual, message)
    return dx, weight, bias, residual
