"""Activated batch norm that saves its output for backward, in place of its input."""

from typing import Any

import torch

from ..core.inversion import Inversion
from ..exchange.groups import Group
from .base import ActivatedBatchNorm


class InvertingBatchNorm(ActivatedBatchNorm):
    inversion: Inversion

    @property
    def slope(self) -> float:
        return self.activation_param

    @slope.setter
    def slope(self, value: float) -> None:
        self.activation_param = value

    def _load_from_state_dict(self, state_dict: dict, prefix: str, *args: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args)
        self.inversion.reset()


class InPlaceABN(InvertingBatchNorm):
    """Batch norm and activation that keep only their output, which the next layer keeps anyway.

    The weight is used as it is, and the input is not overwritten. Where the output cannot be
    inverted exactly the layer keeps its input, and logs that once. It takes input of 2 to 5
    dimensions. The arguments not listed are torch's.

    Args:
        activation: ``'none'`` (or ``'identity'``), ``'relu'``, ``'leaky_relu'`` or ``'elu'``.
        activation_param: The leaky slope (0.01), or ELU's alpha (1).
        slope: Another name for ``activation_param``.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        activation: str = 'leaky_relu',
        activation_param: float | None = None,
        *,
        slope: float | None = None,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if slope is not None and activation_param not in (None, slope):
            raise ValueError(
                f'slope={slope} and activation_param={activation_param} name one thing. Pass one.'
            )
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        self._configure(activation, activation_param if slope is None else slope, bias)
        self.inversion = Inversion()


class InPlaceABNSync(InPlaceABN):
    """:class:`InPlaceABN` with the statistics of all ranks in ``group``, by default every rank."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        activation: str = 'leaky_relu',
        activation_param: float | None = None,
        group: Group = None,
        **options: Any,
    ) -> None:
        settings = num_features, eps, momentum, affine, track_running_stats
        super().__init__(*settings, activation, activation_param, **options)
        self.process_group = group

    group = InPlaceABN.process_group
