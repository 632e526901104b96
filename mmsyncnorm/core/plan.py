"""What a call needs besides its tensors, worked out once for each kind of input and of layer."""

from collections.abc import Hashable
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..activations import ACTIVATIONS
from ..compat.autograd import is_in_backward
from ..exchange.ranks import LayerExchange, SyncGroup
from ..log import warn_once
from ..ops import Options, Passes, Saved, State, passes_for
from ..ops.options import Gradients, GradientTypes
from ..ops.passes import BackwardPart, two_pass_gradients
from .checks import check_input, check_state, single_value_error
from .inversion import Inversion


class Description(NamedTuple):
    options: Options
    uses_buffers: bool = True
    counts_batches: bool = True
    is_synchronised: bool = False
    is_group_norm: bool = False

    def select(self, state: State) -> State:
        if not self.uses_buffers:
            return state.without_buffers()
        return state if self.counts_batches else state.without_counter()


class Norm(Protocol):
    """A layer, or the arguments of a function."""

    @property
    def settings(self) -> Hashable:
        """All that ``describe`` depends on, besides the input's kind and which tensors exist."""

    @property
    def sync_group(self) -> SyncGroup | None: ...
    @property
    def inversion(self) -> Inversion | None: ...

    def describe(self, x: Tensor, state: State) -> Description:
        """Also refuses settings and shapes that do not fit."""


class FixedNorm:
    def __init__(
        self,
        options: Options,
        sync_group: SyncGroup | None = None,
        inversion: Inversion | None = None,
    ) -> None:
        self.settings, self.sync_group, self.inversion = options, sync_group, inversion

    def describe(self, x: Tensor, state: State) -> Description:
        return Description(self.settings, is_synchronised=self.settings.batch_statistics)


class Plan:
    """Immutable, and shared by all layers and inputs of one kind.

    Args:
        saves_output: For an activation taken over from the model, whether torch's would have saved
            its output. If not, the model may overwrite that.
    """

    def __init__(
        self, passes: Passes, description: Description, saves_output: bool | None = None
    ) -> None:
        self.passes, self.description = passes, description
        self.options = options = description.options
        self.uses_all_state = description.uses_buffers and description.counts_batches
        is_enough = ACTIVATIONS[options.activation].output_is_enough(options.activation_param)
        self.output_is_enough = is_enough and saves_output is not False
        self.activation_saves_output = is_enough and saves_output is True
        self.needs_other_ranks = (
            passes.count == 1 and options.batch_statistics and not options.per_sample
        )
        self.sums_size = 2 * passes.stats + 2
        self._variants: dict[tuple, Plan] = {}

    def _changed(self, saves_output: bool | None, **changes: Any) -> 'Plan':
        description = self.description._replace(options=self.options._replace(**changes))
        return Plan(self.passes, description, saves_output)

    def with_activation(self, activation: tuple[int, float, bool]) -> 'Plan':
        """Takes its number, its parameter and ``saves_output``."""
        plan = self._variants.get(activation)
        if plan is None:
            number, param, saves_output = activation
            plan = self._changed(saves_output, activation=number, activation_param=param)
            self._variants[activation] = plan
        return plan

    @cached_property
    def on_one_rank(self) -> 'Plan':
        """One rank has plain batch norm's statistics in either stats_mode."""
        return self._changed(None, rank_weighted=False)

    def exchange_moments(self, x: Tensor, exchange: LayerExchange) -> Tensor:
        envelope = exchange.envelope(self.sums_size, self.passes.device, 'forward')
        self.passes.moments(self.options, x, envelope)
        return exchange.send(envelope, self.sums_size, 'forward')

    def forward(
        self,
        x: Tensor,
        state: State,
        exchange: LayerExchange | None,
        invertible: bool,
        residual: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the output and the coefficients, and move the buffers."""
        sums = None if exchange is None else self.exchange_moments(x, exchange)
        return self.passes.normalize(self.options, x, sums, state, invertible, residual)

    def backward(
        self,
        saved: Saved,
        dy: Tensor,
        exchange: LayerExchange | None,
        types: GradientTypes,
        needs_input: bool,
    ) -> Gradients:
        passes, options, size = self.passes, self.options, self.sums_size
        if exchange is None and needs_input:
            return passes.gradients(options, saved, dy, types)
        envelope = None if exchange is None else exchange.envelope(size, passes.device, 'backward')

        def add_up(all_sums: list[Tensor]) -> list[Tensor]:
            if exchange is None or envelope is None:
                return all_sums
            return [exchange.send(envelope, size, 'backward')]

        part = BackwardPart(passes, saved, dy, types, needs_input, envelope)
        return two_pass_gradients(options, [part], add_up)[0]


_MOST_PLANS = 4096  # Shapes may change at every step, and memory must not grow with them.
_plans: dict[tuple, Any] = {}


def plan_for(x: Tensor, state: State, norm: Norm) -> Plan:
    """Check a new kind of call, and plan it."""
    check_input(x)
    description = norm.describe(x, state)
    kind = x.shape, x.stride(), x.dtype, x.device, description.options.per_sample
    if len(_plans) >= _MOST_PLANS:
        _plans.clear()
    # Layers with other settings share the passes, which take longer to make than the rest.
    passes = _plans[kind] = _plans.get(kind) or passes_for(x, kind[-1])
    return Plan(passes, description)


def begin(
    x: Tensor, state: State, norm: Norm, is_a_replica: bool = False
) -> tuple[Tensor, Plan, State, LayerExchange | None]:
    """Check a call, before any buffer moves or any rank is kept waiting.

    Returns:
        The input in a layout that the passes read, the plan, the tensors that this call uses, and
        the way to the other ranks if there are any. Replicas find that way together.
    """
    try:
        key = (
            x.shape, x.stride(), x.dtype, x.device, x.layout,
            norm.settings, state.weight is None, state.running_mean is None,
        )  # fmt: skip
        plan = _plans.get(key)
    except (RuntimeError, TypeError):
        plan_for(x, state, norm)  # Names the cause.
        raise
    if plan is None:
        plan = _plans[key] = plan_for(x, state, norm)
    passes, options = plan.passes, plan.options
    if not passes.is_dense or x.is_neg():
        warn_once(
            'An input is neither contiguous nor channels-last (a crop or a permutation, say), so '
            'it is copied first.'
        )
        return begin(passes.arrange(x), state, norm, is_a_replica)
    if not plan.uses_all_state:
        state = plan.description.select(state)
    if not passes.accepts(state, options.batch_statistics):
        check_state(x, state, options)
        if state.batches is not None and state.batches.dtype != torch.int64:
            state.batches.data = state.batches.long()  # model.type() converts integers too.
    if is_a_replica:
        return x, plan, state, None
    if options.batch_statistics and is_in_backward():
        state = state.without_buffers()  # Checkpointing repeats a forward that has moved them.
    sync_group = norm.sync_group if plan.description.is_synchronised else None
    exchange = None if sync_group is None else sync_group.exchange()
    if exchange is None and plan.needs_other_ranks:
        raise single_value_error(x.shape)
    if exchange is None and options.rank_weighted:
        plan = plan.on_one_rank
    return x, plan, state, exchange
