"""PyTorch-Encoding's batch norms: over the replicas of ``nn.DataParallel``, and over ranks."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ..activations import activation_name
from ..core.custom_operators import entry_point
from ..core.inversion import Inversion
from ..core.replicas import normalize_replica
from ..exchange.groups import Group
from ..exchange.replicas import Replicated
from ..fusion.norm_fusion import Pattern
from ..log import warn_once
from ..ops import State
from .abn import InPlaceABN
from .base import ActivatedBatchNorm, process_group_property
from .batch_norm import NaiveSyncBatchNorm


class EncodingSyncBatchNorm(Replicated, ActivatedBatchNorm, nn.BatchNorm2d, _BatchNorm):
    """Batch norm with the statistics of all DataParallel replicas, and under DDP of all ranks.

    It takes input of 2 to 5 dimensions. The arguments not listed are torch's.

    Args:
        sync: Without it, each replica and rank uses its own statistics.
        activation: Runs in the same kernel: ``'relu'``, ``'leaky_relu'`` and so on.
        slope: The leaky slope. ELU's alpha is 1.
        inplace: With an activation, save the output for backward as :class:`InPlaceABN` does.
    """

    inplace = True
    process_group = process_group_property
    slope: Any = InPlaceABN.slope
    _inversion: Any = InPlaceABN._inversion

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
        self.process_group = None

    @property
    def inversion(self) -> Inversion | None:  # type: ignore[override]
        return self._inversion if self.inplace and self.has_activation else None

    @entry_point
    def forward(self, input: Tensor) -> Tensor:
        if self.replica_slot is None or not (self.sync and self.training):
            return super().forward(input)
        if self.fusion is not None:
            warn_once('encodingSyncBN runs unfused under DataParallel. Give it its own activation.')
        assert self.original is not None
        (real,) = self.original
        buffers = real.running_mean, real.running_var, real.num_batches_tracked
        state = State(self.weight, self.bias, *(buffers if self.replica_slot.number == 0 else ()))
        return normalize_replica(self.replica_slot, input, state, self)

    def forward_fused(self, input: Tensor, pattern: Pattern, residual: Tensor | None) -> Tensor:
        if self.replica_slot is None:
            return super().forward_fused(input, pattern, residual)
        return pattern.apply(self.forward(input), residual)

    def extra_repr(self) -> str:
        return f'{super().extra_repr()}, sync={self.sync}, inplace={self.inplace}'


class DistSyncBatchNorm(NaiveSyncBatchNorm, _BatchNorm):
    """:class:`NaiveSyncBatchNorm` with its arguments in PyTorch-Encoding's order."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        process_group: Group = None,
        **options: Any,
    ) -> None:
        super().__init__(num_features, eps, momentum, process_group=process_group, **options)
