"""inplace_abn's layers and groups. The in-place ones save their output in place of their input."""

from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ..core.custom_operators import entry_point
from ..core.inversion import Inversion
from ..exchange.groups import Group, gather
from ..log import warn_once
from .base import BatchStatisticsNorm, process_group_property

# For each default group, the groups that `active_group` has made, by their ranks.
_active_groups: WeakKeyDictionary[Any, dict[tuple[int, ...], Any]] = WeakKeyDictionary()


def one_parameter(slope: float | None, activation_param: float | None) -> float | None:
    if slope is not None and activation_param not in (None, slope):
        raise ValueError(
            f'slope={slope} and activation_param={activation_param} name one thing. Pass one.'
        )
    return activation_param if slope is None else slope


class ABN(BatchStatisticsNorm):
    """Batch norm and activation over this rank's samples, for input of 2 to 5 dimensions.

    It is no ``_BatchNorm``, since tools that replace those would drop its activation. The
    arguments not listed are torch's.

    Args:
        activation: ``'leaky_relu'`` unless another is named, or ``'none'`` (``'identity'``).
        activation_param: The leaky slope (0.01), or ELU's alpha (1).
        slope: Another name for ``activation_param``.
    """

    default_activation = 'leaky_relu'

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        activation: str | None = None,
        activation_param: float | None = None,
        *,
        slope: float | None = None,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if isinstance(track_running_stats, str):
            raise TypeError(
                f'The fifth argument is track_running_stats, as in inplace_abn 1.1, and got '
                f'{track_running_stats!r}. Pass activation, activation_param and group by name.'
            )
        param = one_parameter(slope, activation_param)
        if activation is None:
            activation = self.default_activation
            if activation == 'none' and param is not None:
                raise ValueError(
                    f'A slope of {param} is given, and from a config this layer has no activation '
                    "unless one is named. Add activation='leaky_relu'."
                )
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        self._configure(activation, param, bias)

    @property
    def slope(self) -> float:
        return self.activation_param

    @slope.setter
    def slope(self, value: float) -> None:
        self.activation_param = value


class InPlaceABN(ABN):
    """:class:`ABN` that keeps only its output, which the next layer keeps anyway.

    The weight is used as it is, and the input is not overwritten. Where the output cannot be
    inverted exactly the layer keeps its input, and logs that once.
    """

    @cached_property
    def _inversion(self) -> Inversion:
        return Inversion()

    @property
    def inversion(self) -> Inversion | None:  # type: ignore[override]
        return self._inversion

    def _load_from_state_dict(self, state_dict: dict, prefix: str, *args: Any) -> None:
        weight, metadata = state_dict.get(f'{prefix}weight'), args[0]
        stands_for_torchs = isinstance(self, _BatchNorm) and not self.has_activation
        is_ambiguous = not (stands_for_torchs or metadata.get('signed_weight'))
        if is_ambiguous and isinstance(weight, Tensor) and not weight.is_meta and weight.min() < 0:
            warn_once(
                "This checkpoint gives an InPlaceABN negative weights. inplace_abn's in-place "
                'layers use |weight| + eps and ours keep the sign, so if it trained the checkpoint '
                'the outputs are now wrong: run `python tools/convert_checkpoint.py OLD NEW` and '
                "load NEW. A checkpoint of torch's layers, or of ours, is right as it is."
            )
        super()._load_from_state_dict(state_dict, prefix, *args)


class InPlaceABNSync(InPlaceABN):
    """:class:`InPlaceABN` with the statistics of all ranks in ``group``, by default every rank."""

    process_group = group = process_group_property
    forward = entry_point(InPlaceABN.forward)

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        activation: str | None = None,
        activation_param: float | None = None,
        group: Group = None,
        *,
        slope: float | None = None,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        settings = num_features, eps, momentum, affine, track_running_stats, activation
        super().__init__(
            *settings, activation_param, slope=slope, bias=bias, device=device, dtype=dtype
        )
        self.process_group = group

    def set_group(self, group: Group) -> None:
        self.process_group = group


def active_group(active: bool) -> Group:
    """Return the group of the ranks that pass True, or None if none does. Every rank must call."""
    world: Any = dist.group.WORLD
    if world is None:
        return None
    ranks = tuple(rank for rank, is_active in enumerate(gather(world, bool(active))) if is_active)
    if len(ranks) in (0, world.size()):
        return world if ranks else None
    made = _active_groups.setdefault(world, {})
    if ranks not in made:
        made[ranks] = dist.new_group(list(ranks))
    return made[ranks]


def set_active_group(module: nn.Module, group: Group) -> None:
    """Give the group to each layer that has ``set_group``, as :class:`InPlaceABNSync` does."""
    layer: Any
    for layer in module.modules():
        if hasattr(layer, 'set_group'):
            layer.set_group(group)
