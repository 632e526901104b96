"""What the batch, instance and group layers share."""

from collections.abc import Callable
from operator import attrgetter, itemgetter
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from .. import core
from ..activations import ACTIVATIONS, NONE, activation_name, number_of
from ..compat.compiler import is_compiling, is_dynamo_compiling
from ..core.checks import activation_param_of, check_channels, make_options
from ..core.inversion import Inversion
from ..core.plan import Description
from ..exchange.groups import Group
from ..exchange.ranks import SyncGroup
from ..fusion.norm_fusion import NormFusion, Pattern
from ..ops import State
from ..ops.options import maker
from ..ops.passes import CHANNELS_LAST
from . import folding, tracing

_parameters_of = itemgetter('weight', 'bias')
_buffers_of = itemgetter('running_mean', 'running_var', 'num_batches_tracked')
_make_state = maker(State)


class Layer(nn.Module):
    """The base of all our layers."""

    # Each brings a layer that an earlier release pickled up to date.
    migrations: ClassVar[list[Callable[[nn.Module], None]]] = []
    sync_group: SyncGroup | None = None

    def __setstate__(self, state: dict) -> None:
        super().__setstate__(state)
        for migrate in self.migrations:
            migrate(self)

    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError(
            f'torch.jit.script cannot compile {type(self).__name__}. Call '
            "mmsyncnorm.revert(model) first, which gives torch's own layers."
        )


def _get_group(layer: Layer) -> Group:
    return None if layer.sync_group is None else layer.sync_group.group


def _set_group(layer: Layer, group: Group) -> None:
    layer.sync_group = SyncGroup(group)


# A synchronised layer's `process_group`, which survives copying and pickling.
process_group_property: Any = property(_get_group, _set_group)


class ActivatedNorm(Layer):
    """A torch norm layer with an activation in the same kernel.

    What it adds to torch's attributes has a default here, so it runs on those of torch's layer.
    """

    OWN_ATTRIBUTES = (
        *('activation', 'activation_param', 'stats_mode', 'sync', 'inplace'),
        *('sync_group', 'fusion', '_inversion', 'keep_layout', 'keep_dtype', 'stands_for_sync_bn'),
        'channels_last',
    )
    SETTINGS = (
        *('__class__', 'num_features', 'training', 'track_running_stats', 'eps', 'momentum'),
        *('activation', 'activation_param'),
    )
    settings = property(attrgetter(*SETTINGS))
    input_ranks: tuple[int, ...] = (2, 3, 4, 5)
    activation, activation_param = 'none', 0.01
    fusion: NormFusion | None = None  # Set by fuse().
    inversion: Inversion | None = None  # In-place layers have one.
    # Whether the output follows the input where torch's would not. convert() switches these off.
    keep_layout = keep_dtype = True
    channels_last = False  # Whether the output is channels-last whatever the input is.
    weight: Any
    bias: Any
    running_mean: Any
    running_var: Any
    num_batches_tracked: Any

    def _configure(self, activation: str, activation_param: float | None, bias: bool) -> None:
        self.activation = activation_name(activation)
        self.activation_param = activation_param_of(self.activation, activation_param)
        make_options(activation, activation_param, self.eps, getattr(self, 'momentum', 0), False)  # type: ignore[arg-type]
        if not bias:  # Older versions of torch have no such argument.
            self.register_parameter('bias', None)

    @property
    def has_activation(self) -> bool:
        return number_of(self.activation) != NONE

    def reset_parameters(self) -> None:
        if isinstance(self, _NormBase):
            self.reset_running_stats()
        for parameter, value in ((self.weight, 1), (self.bias, 0)):
            if parameter is not None:
                torch.nn.init.constant_(parameter, value)

    def _check_input_dim(self, input: Tensor) -> None:
        # Not `in`, which the compiler of torch 2.4 gets wrong with dynamic shapes.
        if not self.input_ranks[0] <= input.dim() <= self.input_ranks[-1]:
            ranks = ' or '.join(f'{rank}D' for rank in self.input_ranks)
            raise ValueError(
                f'{type(self).__name__} expected {ranks} input (got {input.dim()}D input of shape '
                f'{tuple(input.shape)}). Use the layer for that many dimensions, or reshape.'
            )

    def _state(self, is_compiled: bool = False) -> State:
        if not is_compiled:
            try:  # Ten times as fast as a module's attributes.
                return _make_state(_parameters_of(self._parameters) + _buffers_of(self._buffers))
            except KeyError:  # Replicas, pruning and parametrisations keep them elsewhere.
                pass
        running = self.running_mean, self.running_var
        return State(self.weight, self.bias, *running, self.num_batches_tracked)

    def _load_from_state_dict(self, state_dict: dict, prefix: str, *args: Any) -> None:
        # torch forgives a missing counter only in a state dict that is marked as old.
        counter = getattr(self, 'num_batches_tracked', None)
        if counter is not None:
            counter = torch.tensor(0) if counter.is_meta else counter
            state_dict.setdefault(f'{prefix}num_batches_tracked', counter)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def describe(self, x: Tensor, state: State) -> Description:
        raise NotImplementedError

    def _prepare_like_torch(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        """Give the input the layout and type of torch's output, since ours follows the input."""
        raise NotImplementedError

    def _operands(self, x: Tensor, is_compiled: bool) -> tuple[Tensor, State]:
        state = self._state(is_compiled)
        if not (self.keep_layout and self.keep_dtype) and isinstance(x, Tensor):
            x, state = self._prepare_like_torch(x, state)
        if self.channels_last and isinstance(x, Tensor) and x.dim() in CHANNELS_LAST:
            x = x.contiguous(memory_format=CHANNELS_LAST[x.dim()])
        return x, state

    def forward(self, input: Tensor) -> Tensor:
        is_compiled = is_dynamo_compiling()
        if not is_compiled and type(input) is not Tensor and isinstance(input, Proxy):
            return tracing.record_call(self, input)
        x, state = self._operands(input, is_compiled)
        if is_compiled:
            return core.normalize_in_operators(x, state, self)
        if self.fusion is None:
            return core.normalize(x, state, self)
        return self.fusion.normalize(self, state, None, x, None)

    def forward_fused(self, input: Tensor, pattern: Pattern, residual: Tensor | None) -> Tensor:
        """What a traced block calls in place of this layer, its add and its activation."""
        if is_dynamo_compiling() or self.fusion is None:
            return pattern.apply(ActivatedNorm.forward(self, input), residual)
        x, state = self._operands(input, False)
        return self.fusion.normalize(self, state, pattern, x, residual)

    def extra_repr(self) -> str:
        text = super().extra_repr()
        if self.has_activation:
            text += f', activation={self.activation}'
        if ACTIVATIONS[number_of(self.activation)].parameter:
            text += f', activation_param={self.activation_param}'
        return text


class BatchStatisticsNorm(ActivatedNorm, _NormBase):
    """Batch norm that torch's and OpenMMLab's tools do not take for their own."""

    _abbr_ = 'bn'  # What mmcv calls the layer, and so its keys.
    stats_mode, sync = 'N', True
    stands_for_sync_bn = False  # Then `revert_sync_batchnorm` makes it local, as it would torch's.
    settings = property(attrgetter(*ActivatedNorm.SETTINGS, 'stats_mode', 'sync'))

    def _save_to_state_dict(self, destination: Any, prefix: str, *args: Any) -> None:
        """Note in the metadata that it is not inplace_abn's state dict, whose keys are the same."""
        super()._save_to_state_dict(destination, prefix, *args)
        getattr(destination, '_metadata', {}).get(prefix[:-1], {})['signed_weight'] = True

    def describe(self, x: Tensor, state: State) -> Description:
        self._check_input_dim(x)
        if state.weight is None:  # Otherwise the core compares with the weight.
            check_channels(x, self.num_features)
        training = self.training
        options = make_options(
            self.activation,
            self.activation_param,
            self.eps,
            self.momentum,
            batch_statistics=training or state.running_mean is None,
            rank_weighted=self.stats_mode == 'rank',
        )
        uses_buffers = self.track_running_stats or not training
        return Description(options, uses_buffers, training, training and self.sync)

    def _prepare_like_torch(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        # One pixel or one channel fits both layouts. On a CPU torch then gives channels-first
        # strides, and an upsampling that follows goes by them.
        may_be_either = x.is_cpu and not self.keep_layout and x.stride()[1:2] == (1,)
        if may_be_either and x.is_contiguous() and not is_compiling():
            x = x.to(memory_format=torch.contiguous_format)
        return x, state


class ActivatedBatchNorm(BatchStatisticsNorm, _BatchNorm):
    """A ``_BatchNorm``, so that ``norm_eval``, ``norm_decay_mult`` and PreciseBN find it.

    Each layer names ``_BatchNorm`` among its bases again, since mmengine's initialisers look at
    direct bases only. One for any number of dimensions is a ``BatchNorm2d``, since other tools
    know only torch's four classes and DDP refuses a ``SyncBatchNorm`` on a CPU.
    """

    running_var: Any = property(folding.read_running_var)
    __bool__ = folding.allows_efficient_eval
