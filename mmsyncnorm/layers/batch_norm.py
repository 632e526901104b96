"""Batch norm over one rank's samples, or over those of every rank."""

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from ..core.custom_operators import entry_point
from ..exchange.groups import Group
from .base import ActivatedBatchNorm, process_group_property


class LocalBatchNorm(ActivatedBatchNorm):
    """Batch norm over this rank's samples. The arguments not listed are torch's.

    Args:
        activation: Runs in the same kernel: ``'relu'``, ``'silu'`` and so on.
        activation_param: The leaky slope (0.01), or ELU's alpha (1).
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        activation: str = 'none',
        activation_param: float | None = None,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        self._configure(activation, activation_param, bias)


class FusedBatchNorm(LocalBatchNorm, nn.BatchNorm2d, _BatchNorm):
    """:class:`LocalBatchNorm` for input of 2 to 5 dimensions."""


class FusedBatchNorm1d(LocalBatchNorm, nn.BatchNorm1d, _BatchNorm):
    """:class:`LocalBatchNorm` for ``(N, C)`` and ``(N, C, L)`` input."""

    input_ranks = (2, 3)


class FusedBatchNorm2d(LocalBatchNorm, nn.BatchNorm2d, _BatchNorm):
    """:class:`LocalBatchNorm` for ``(N, C, H, W)`` input."""

    input_ranks = (4,)


class FusedBatchNorm3d(LocalBatchNorm, nn.BatchNorm3d, _BatchNorm):
    """:class:`LocalBatchNorm` for ``(N, C, D, H, W)`` input."""

    input_ranks = (5,)


class SynchronisedBatchNorm(ActivatedBatchNorm):
    """Batch norm whose statistics are those of all ranks' inputs together.

    Without an initialised process group it is a local layer. The arguments not listed are those
    of :class:`LocalBatchNorm`.

    Args:
        process_group: The ranks that share statistics. Defaults to all.
        stats_mode: With ``'N'`` every element counts once. With ``'rank'`` every rank that has
            data counts once and the running variance is biased, as in mmdet3d. detectron2's name
            for that is ``''``.
    """

    process_group = process_group_property
    forward = entry_point(ActivatedBatchNorm.forward)

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Group = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        stats_mode: str = 'N',
        activation: str = 'none',
        activation_param: float | None = None,
    ) -> None:
        mode = {'n': 'N', 'rank': 'rank', '': 'rank'}.get(str(stats_mode).lower())
        if mode is None:
            raise ValueError(
                f"Unknown stats_mode {stats_mode!r}. Use 'N' to count every element once, or "
                "'rank' to count every rank once."
            )
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        self._configure(activation, activation_param, bias)
        self.stats_mode = mode
        self.process_group = process_group

    def extra_repr(self) -> str:
        return f'{super().extra_repr()}, stats_mode={self.stats_mode}'


class NaiveSyncBatchNorm(SynchronisedBatchNorm, nn.BatchNorm2d, _BatchNorm):
    """:class:`SynchronisedBatchNorm` for input of 2 to 5 dimensions, as ``SyncBatchNorm`` takes."""


class NaiveSyncBatchNorm1d(SynchronisedBatchNorm, nn.BatchNorm1d, _BatchNorm):
    """:class:`SynchronisedBatchNorm` for ``(N, C)`` and ``(N, C, L)`` input."""

    input_ranks = (2, 3)


class NaiveSyncBatchNorm2d(SynchronisedBatchNorm, nn.BatchNorm2d, _BatchNorm):
    """:class:`SynchronisedBatchNorm` for ``(N, C, H, W)`` input."""

    input_ranks = (4,)


class NaiveSyncBatchNorm3d(SynchronisedBatchNorm, nn.BatchNorm3d, _BatchNorm):
    """:class:`SynchronisedBatchNorm` for ``(N, C, D, H, W)`` input."""

    input_ranks = (5,)
