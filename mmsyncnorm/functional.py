"""The functional forms, with the signatures of the packages that they replace."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from . import core
from .activations import activation_name
from .compat.compiler import is_compiling
from .compat.tensors import base_of
from .core.checks import check_input, check_positions, make_options
from .core.inversion import Inversion, Overwriting
from .core.plan import FixedNorm
from .core.replicas import normalize_replica
from .exchange import groups
from .exchange.ranks import SyncGroup, group_exchange, sync_group_of
from .exchange.replicas import slot_from_queues
from .layers.abn import one_parameter
from .ops import Options, State

__all__ = [
    'ACT_ELU',
    'ACT_LEAKY_RELU',
    'ACT_NONE',
    'ACT_RELU',
    'AllReduce',
    'InstanceNormNVFuserFunction',
    'inp_syncbatchnorm',
    'inplace_abn',
    'inplace_abn_sync',
    'instance_norm',
    'syncbatchnorm',
]

ACT_LEAKY_RELU, ACT_RELU, ACT_ELU, ACT_NONE = 'leaky_relu', 'relu', 'elu', 'none'

_inversions = WeakIdKeyDictionary()
_EVERY_RANK = SyncGroup()


class AllReduce(torch.autograd.Function):
    """``AllReduce.apply(tensor)`` is the differentiable sum over all ranks."""

    @classmethod
    def apply(cls, tensor: Tensor) -> Tensor:
        return super().apply(tensor)

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        connection = group_exchange(None)
        if connection is not None:
            dist.all_reduce(total, group=connection.group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return AllReduce.apply(gradient)


def _batch_options(
    training: bool, momentum: float, eps: float, activation: str, param: float | None
) -> Options:
    if momentum is None:
        raise ValueError('momentum=None needs a count of batches. Pass a number, or use the layer.')
    return make_options(activation, param, eps, momentum, training)


def _inversion_of(weight: Tensor | None) -> Inversion | None:
    """A function has no layer to remember the last step in, so the weight stands for one."""
    if is_compiling():
        return None
    if not isinstance(weight, Tensor):
        return Inversion()
    return _inversions.setdefault(weight, Inversion())


def inplace_abn(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    activation: str = ACT_LEAKY_RELU,
    slope: float | None = None,
    *,
    activation_param: float | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Batch norm and activation that save their output for backward. ``x`` is left as it is.

    ``slope``, or ``activation_param``, is the leaky slope (0.01) or ELU's alpha (1).

    Returns:
        The output, and the two buffers, which training updates in place.
    """
    state = State(weight, bias, running_mean, running_var)
    param = one_parameter(slope, activation_param)
    options = _batch_options(training, momentum, eps, activation, param)
    y = core.normalize(x, state, FixedNorm(options, None, _inversion_of(weight)))
    return y, running_mean, running_var


def inplace_abn_sync(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    activation: str = ACT_LEAKY_RELU,
    slope: float | None = None,
    equal_batches: bool | groups.Group = True,
    *,
    activation_param: float | None = None,
    group: groups.Group = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """:func:`inplace_abn` over the ranks of ``group``, by default all.

    The result is exact whatever ``equal_batches`` says. A group may stand in its place, which is
    where inplace_abn 1.x has it.
    """
    if equal_batches not in (True, False, None):
        if group is not None:
            raise TypeError('The process group is given twice. Pass it as group= alone.')
        group = equal_batches  # type: ignore[assignment]
    state = State(weight, bias, running_mean, running_var)
    param = one_parameter(slope, activation_param)
    options = _batch_options(training, momentum, eps, activation, param)
    if group is None and is_compiling():
        sync_group = _EVERY_RANK
    else:
        group = groups.checked(group)
        sync_group = sync_group_of(weight, groups.key_of(group))
    y = core.normalize(x, state, FixedNorm(options, sync_group, _inversion_of(weight)))
    return y, running_mean, running_var


def _encoding_options(
    training: bool, momentum: float, eps: float, activation: str, slope: float
) -> Options:
    """In PyTorch-Encoding the slope is leaky ReLU's alone."""
    param = None if activation_name(activation) == ACT_ELU else slope
    return _batch_options(training, momentum, eps, activation, param)


def _over_replicas(x: Tensor, state: State, norm: FixedNorm, extra: dict, sync: bool) -> Tensor:
    slot = slot_from_queues(extra) if sync and norm.settings.batch_statistics else None
    if slot is None:
        return core.normalize(x, state, norm)
    return normalize_replica(slot, x, state, norm)


def syncbatchnorm(
    x: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    extra: dict,
    sync: bool = True,
    training: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    activation: str = ACT_NONE,
    slope: float = 0.01,
) -> Tensor:
    """Batch norm over the threads that share ``extra['master_queue']``.

    The master's ``extra`` has ``is_master=True``, ``master_queue`` (whose ``maxsize`` is the number
    of workers) and ``worker_queues``. A worker's has ``is_master=False``, ``master_queue`` and its
    own ``worker_queue``.
    """
    options = _encoding_options(training, momentum, eps, activation, slope)
    state = State(gamma, beta, running_mean, running_var)
    return _over_replicas(x, state, FixedNorm(options), extra, sync)


def inp_syncbatchnorm(
    x: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    extra: dict,
    sync: bool = True,
    training: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    activation: str = ACT_NONE,
    slope: float = 0.01,
) -> Tensor:
    """:func:`syncbatchnorm` that overwrites ``x`` with its output, and returns ``x``."""
    check_input(x)
    base = base_of(x)
    if (torch.is_grad_enabled() and base.is_leaf and base.requires_grad) or 0 in x.stride():
        raise RuntimeError(
            'inp_syncbatchnorm cannot overwrite an expanded tensor, or a leaf that requires grad. '
            'Pass x.clone(), or use syncbatchnorm.'
        )
    options = _encoding_options(training, momentum, eps, activation, slope)
    state = State(gamma, beta, running_mean, running_var)
    inversion = Overwriting(_inversion_of(gamma) or Inversion())
    norm = FixedNorm(options, None, inversion)
    return inversion.overwrite(x, _over_replicas(x.clone(), state, norm, extra, sync))


def instance_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    use_input_stats: bool,
    momentum: float | None,
    eps: float,
) -> Tensor:
    """Instance norm of ``(N, C, ...)`` input. An absent tensor is None, 0-dimensional or empty."""
    given = [
        None if isinstance(tensor, Tensor) and tensor.shape in ((), (0,)) else tensor
        for tensor in (weight, bias, running_mean, running_var)
    ]
    own = bool(use_input_stats)
    options = make_options(ACT_NONE, None, eps, momentum or 0.0, own, per_sample=own)
    if own:
        check_input(input)
        check_positions(input)
    return core.normalize(input, State(*given), FixedNorm(options))


class InstanceNormNVFuserFunction:
    """apex's name: ``apply`` is :func:`instance_norm`."""

    apply = staticmethod(instance_norm)
