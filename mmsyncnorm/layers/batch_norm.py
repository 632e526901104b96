"""Batch norm over the samples of every rank."""

import torch
from torch import nn

from ..exchange.groups import Group
from .base import ActivatedBatchNorm


class NaiveSyncBatchNorm(ActivatedBatchNorm):
    """Batch norm whose statistics are those of all ranks' inputs together.

    Without an initialised process group it is a local layer. This base class takes input of 2 to
    5 dimensions, as ``torch.nn.SyncBatchNorm`` does. The arguments not listed are torch's.

    Args:
        process_group: The ranks that share statistics. Defaults to all.
        stats_mode: With ``'N'`` every element counts once. With ``'rank'`` every rank that has
            data counts once and the running variance is biased, as in mmdet3d.
        activation: ``'none'`` (or ``'identity'``), ``'relu'``, ``'leaky_relu'`` or ``'elu'``.
        activation_param: The leaky slope (0.01), or ELU's alpha (1).
    """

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
        mode = {'n': 'N', 'rank': 'rank'}.get(str(stats_mode).lower())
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


class NaiveSyncBatchNorm1d(NaiveSyncBatchNorm, nn.BatchNorm1d):
    """:class:`NaiveSyncBatchNorm` for ``(N, C)`` and ``(N, C, L)`` input."""

    input_ranks = (2, 3)


class NaiveSyncBatchNorm2d(NaiveSyncBatchNorm, nn.BatchNorm2d):
    """:class:`NaiveSyncBatchNorm` for ``(N, C, H, W)`` input."""

    input_ranks = (4,)


class NaiveSyncBatchNorm3d(NaiveSyncBatchNorm, nn.BatchNorm3d):
    """:class:`NaiveSyncBatchNorm` for ``(N, C, D, H, W)`` input."""

    input_ranks = (5,)
