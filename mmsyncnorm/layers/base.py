"""What the batch and instance layers share."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from .. import core
from ..compat import is_compiling
from ..core.checks import (
    activation_name,
    activation_param_of,
    check_channels,
    check_input,
    make_options,
)
from ..core.custom_operators import entry_point
from ..core.inversion import Inversion
from ..exchange.groups import Group
from ..exchange.ranks import SyncGroup
from ..ops import Options, State
from ..ops.options import StateFields, maker

_parameters_of = itemgetter('weight', 'bias')
_buffers_of = itemgetter('running_mean', 'running_var', 'num_batches_tracked')
_settings_of = itemgetter(
    'training', 'track_running_stats', 'eps', 'momentum', 'stats_mode', 'sync_group'
)
_make_state = maker(State)


def _stored_state(attributes: dict[str, Any]) -> StateFields:
    """Ten times as fast as a module's attributes. A KeyError for replicas and parametrisations."""
    return _parameters_of(attributes['_parameters']) + _buffers_of(attributes['_buffers'])


class Synchronised:
    """Gives a module a process group that survives copying and pickling."""

    sync_group: SyncGroup | None = None

    @property
    def process_group(self) -> Group:
        return None if self.sync_group is None else self.sync_group.group

    @process_group.setter
    def process_group(self, group: Group) -> None:
        self.sync_group = SyncGroup(group)


class ActivatedNorm(_NormBase):
    """A torch norm layer with a fused activation."""

    input_ranks: tuple[int, ...] = (2, 3, 4, 5)
    defer: Callable[['ActivatedNorm', Tensor], Any] | None = None  # Set by fuse().

    def _configure(self, activation: str, activation_param: float | None, bias: bool) -> None:
        self.activation = activation_name(activation)
        self.activation_param = activation_param_of(self.activation, activation_param)
        make_options(activation, activation_param, self.eps, self.momentum, False)
        if not bias:  # Older versions of torch have no such argument.
            self.register_parameter('bias', None)

    @property
    def has_activation(self) -> bool:
        return activation_name(self.activation) not in ('none', 'identity')

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        for parameter, value in ((self.weight, 1), (self.bias, 0)):
            if parameter is not None:
                torch.nn.init.constant_(parameter, value)

    def _check_input_dim(self, input: Tensor) -> None:
        if not isinstance(input, Tensor):
            check_input(input)
        # Not `in`, which the compiler of torch 2.4 gets wrong with dynamic shapes.
        if not self.input_ranks[0] <= input.dim() <= self.input_ranks[-1]:
            ranks = ' or '.join(f'{rank}D' for rank in self.input_ranks)
            raise ValueError(
                f'{type(self).__name__} expected {ranks} input (got {input.dim()}D input of shape '
                f'{tuple(input.shape)}). Use the layer for that many dimensions, or reshape.'
            )

    def _state(self) -> State:
        if not is_compiling():
            try:
                return _make_state(_stored_state(vars(self)))
            except KeyError:
                pass
        running = self.running_mean, self.running_var
        return State(self.weight, self.bias, *running, self.num_batches_tracked)

    @entry_point
    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, Proxy):  # One opaque step, which no fx pass can fold as a plain norm.
            return input.tracer.create_proxy('call_method', 'forward', (self, input), {})
        if self.defer is not None:
            return self.defer(self, input)
        return self.normalize(input, self.activation, self.activation_param)

    def normalize(
        self, x: Tensor, activation: str, activation_param: float, residual: Tensor | None = None
    ) -> Tensor:
        """Return ``activation(norm(x) + residual)``."""
        raise NotImplementedError

    def extra_repr(self) -> str:
        text = super().extra_repr()
        if self.has_activation:
            text += f', activation={self.activation}'
        if self.activation in ('leaky_relu', 'elu'):
            text += f', activation_param={self.activation_param}'
        return text

    def _load_from_state_dict(self, state_dict: dict, prefix: str, *args: Any) -> None:
        # torch forgives a missing counter only in a state dict that is marked as old.
        if self.num_batches_tracked is not None:
            counter = self.num_batches_tracked
            counter = torch.tensor(0) if counter.is_meta else counter
            state_dict.setdefault(f'{prefix}num_batches_tracked', counter)
        super()._load_from_state_dict(state_dict, prefix, *args)


class ActivatedBatchNorm(Synchronised, ActivatedNorm, _BatchNorm):
    """A ``_BatchNorm``, so that ``norm_eval``, ``norm_decay_mult`` and PreciseBN find it."""

    stats_mode = 'N'
    inversion: Inversion | None = None

    def _arguments(self, x: Tensor, activation: str, param: float) -> tuple[State, Options]:
        self._check_input_dim(x)
        training = self.training
        state = self._state()
        if not training:
            state = state.without_counter()
        elif not self.track_running_stats:
            state = state.without_buffers()
        if state.weight is None:  # Otherwise the core compares with the weight.
            check_channels(x, self.num_features)
        batch_statistics = training or state.running_mean is None
        return state, make_options(
            activation, param, self.eps, self.momentum, batch_statistics, self.stats_mode == 'rank'
        )

    def normalize(
        self, x: Tensor, activation: str, activation_param: float, residual: Tensor | None = None
    ) -> Tensor:
        state, options = self._arguments(x, activation, activation_param)
        sync_group = self.sync_group if self.training else None
        return core.normalize(x, state, options, sync_group, residual, self.inversion)
