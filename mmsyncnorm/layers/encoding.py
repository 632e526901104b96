"""Batch norm over the replicas of ``nn.DataParallel``."""

import torch
from torch import Tensor

from .. import core
from ..core.checks import activation_name
from ..core.inversion import Inversion
from ..core.replicas import normalize_replica
from ..exchange.ranks import SyncGroup
from ..exchange.replicas import Replicated
from ..ops import Options, State
from .abn import InvertingBatchNorm


class EncodingSyncBatchNorm(Replicated, InvertingBatchNorm):
    """Batch norm with the statistics of all DataParallel replicas, and under DDP of all ranks.

    It takes input of 2 to 5 dimensions. The arguments not listed are torch's.

    Args:
        sync: Without it, each replica and rank uses its own statistics.
        activation: ``'none'`` (or ``'identity'``), ``'relu'``, ``'leaky_relu'`` or ``'elu'``.
        slope: The leaky slope. ELU's alpha is 1.
        inplace: With an activation, save the output for backward as :class:`InPlaceABN` does.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        sync: bool = True,
        activation: str = 'none',
        slope: float = 0.01,
        inplace: bool = True,
        *,
        affine: bool = True,
        track_running_stats: bool = True,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        self._configure(activation, None if activation_name(activation) == 'elu' else slope, bias)
        self.sync, self.inplace = sync, inplace
        self.sync_group, self.inversion = SyncGroup(), Inversion()

    def normalize(
        self, x: Tensor, activation: str, activation_param: float, residual: Tensor | None = None
    ) -> Tensor:
        inversion = self.inversion if self.inplace and self.has_activation else None
        sync_group = self.sync_group if self.sync and self.training else None
        if self.replica_slot is None or sync_group is None:
            state, options = self._arguments(x, activation, activation_param)
            return core.normalize(x, state, options, sync_group, residual, inversion)

        def arguments() -> tuple[State, Options]:
            assert self.replica_slot is not None and self.original is not None and residual is None
            state, options = self._arguments(x, activation, activation_param)
            if self.replica_slot.number > 0 or not self.track_running_stats:
                return state.without_buffers(), options
            (real,) = self.original
            buffers = real.running_mean, real.running_var, real.num_batches_tracked
            return State(*state[:2], *buffers), options

        return normalize_replica(self.replica_slot, x, arguments, sync_group, inversion)

    def extra_repr(self) -> str:
        return f'{super().extra_repr()}, sync={self.sync}, inplace={self.inplace}'
