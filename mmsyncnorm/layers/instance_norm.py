"""Instance norm with a fused activation, which reads channels-last input where it lies."""

import warnings

import torch
from torch import Tensor, nn
from torch.nn.modules.instancenorm import _InstanceNorm

from .. import core
from ..core.checks import make_options
from .base import ActivatedNorm


class FusedInstanceNorm(ActivatedNorm, _InstanceNorm):
    """Instance norm and activation in one kernel. The arguments not listed are torch's.

    Args:
        activation: ``'none'`` (or ``'identity'``), ``'relu'``, ``'leaky_relu'`` or ``'elu'``.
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

    def normalize(
        self, x: Tensor, activation: str, activation_param: float, residual: Tensor | None = None
    ) -> Tensor:
        self._check_input_dim(x)
        if x.dim() == self.input_ranks[0]:
            residual = None if residual is None else residual.unsqueeze(0)
            return self.normalize(x.unsqueeze(0), activation, activation_param, residual).squeeze(0)
        # As in torch, the counter stays at zero and no momentum means that the buffers stay too.
        state = self._state().without_counter()
        if x.size(1) != self.num_features and state.weight is None and state.running_mean is None:
            warnings.warn(
                f'The input has {x.size(1)} channels, which does not match num_features '
                f'({self.num_features}). With no parameters and no buffers, that is unused.',
                stacklevel=2,
            )
        own = self.training or not self.track_running_stats
        momentum = self.momentum or 0.0
        options = make_options(activation, activation_param, self.eps, momentum, own, False, own)
        return core.normalize(x, state, options, None, residual)


class FusedInstanceNorm1d(FusedInstanceNorm, nn.InstanceNorm1d):
    """:class:`FusedInstanceNorm` for ``(C, L)`` and ``(N, C, L)`` input."""

    input_ranks = (2, 3)


class FusedInstanceNorm2d(FusedInstanceNorm, nn.InstanceNorm2d):
    """:class:`FusedInstanceNorm` for ``(C, H, W)`` and ``(N, C, H, W)`` input."""

    input_ranks = (3, 4)


class FusedInstanceNorm3d(FusedInstanceNorm, nn.InstanceNorm3d):
    """:class:`FusedInstanceNorm` for ``(C, D, H, W)`` and ``(N, C, D, H, W)`` input."""

    input_ranks = (4, 5)


InstanceNorm3dNVFuser = FusedInstanceNorm3d
