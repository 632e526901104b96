"""Instance norm with a fused activation, which reads channels-last input where it lies."""

import warnings

import torch
from torch import Tensor, nn
from torch.nn.modules.instancenorm import _InstanceNorm

from ..core.checks import check_positions, make_options
from ..core.plan import Description
from ..fusion.norm_fusion import Pattern
from ..ops import State
from .base import ActivatedNorm


class FusedInstanceNorm(ActivatedNorm, _InstanceNorm):
    """Instance norm and activation in one kernel. The arguments not listed are torch's.

    Args:
        activation: Runs in the same kernel: ``'relu'``, ``'leaky_relu'`` and so on.
        activation_param: The leaky slope (0.01), or ELU's alpha (1).
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        activation: str = 'none',
        activation_param: float | None = None,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        self._configure(activation, activation_param, bias)

    def describe(self, x: Tensor, state: State) -> Description:
        self._check_input_dim(x)
        if x.size(1) != self.num_features and state.weight is None and state.running_mean is None:
            warnings.warn(
                f'The input has {x.size(1)} channels, which does not match num_features '
                f'({self.num_features}). With no parameters and no buffers, that is unused.',
                stacklevel=2,
            )
        own = self.training or not self.track_running_stats
        if own:
            check_positions(x)
        # As in torch, the counter stays at zero and no momentum means that the buffers stay too.
        settings = self.activation, self.activation_param, self.eps, self.momentum or 0.0
        return Description(make_options(*settings, own, per_sample=own), counts_batches=False)

    def _prepare_like_torch(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        return x if self.keep_layout else x.to(memory_format=torch.contiguous_format), state

    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, Tensor) and input.dim() == self.input_ranks[0]:
            return super().forward(input.unsqueeze(0)).squeeze(0)
        return super().forward(input)

    def forward_fused(self, input: Tensor, pattern: Pattern, residual: Tensor | None) -> Tensor:
        if isinstance(input, Tensor) and input.dim() == self.input_ranks[0]:
            return pattern.apply(self.forward(input), residual)
        return super().forward_fused(input, pattern, residual)


class FusedInstanceNorm1d(FusedInstanceNorm, nn.InstanceNorm1d, _InstanceNorm):
    """:class:`FusedInstanceNorm` for ``(C, L)`` and ``(N, C, L)`` input."""

    input_ranks = (2, 3)


class FusedInstanceNorm2d(FusedInstanceNorm, nn.InstanceNorm2d, _InstanceNorm):
    """:class:`FusedInstanceNorm` for ``(C, H, W)`` and ``(N, C, H, W)`` input."""

    input_ranks = (3, 4)


class FusedInstanceNorm3d(FusedInstanceNorm, nn.InstanceNorm3d, _InstanceNorm):
    """:class:`FusedInstanceNorm` for ``(C, D, H, W)`` and ``(N, C, D, H, W)`` input."""

    input_ranks = (4, 5)


InstanceNorm3dNVFuser = FusedInstanceNorm3d
