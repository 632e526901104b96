"""What a config's ``inplaceABN`` and ``inplaceABNSync`` build."""

from functools import cached_property
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from ..fusion.norm_fusion import NormFusion
from .abn import InPlaceABN, InPlaceABNSync
from .base import ActivatedBatchNorm


class SelfFusing(ActivatedBatchNorm):
    """OpenMMLab's blocks bring their own activation, so there is none here unless one is named.

    The layer then drops its output and recomputes it, with no call of ``fuse``.
    """

    default_activation = 'none'

    @cached_property
    def fusion(self) -> NormFusion | None:  # type: ignore[override]
        return None if self.has_activation else NormFusion(recomputes=True)

    def _replicate_for_data_parallel(self) -> Any:
        vars(self).setdefault('fusion', self.fusion)  # So that replicas share their count of steps.
        return super()._replicate_for_data_parallel()


class SelfFusingABN(SelfFusing, InPlaceABN, nn.BatchNorm2d, _BatchNorm):
    """:class:`InPlaceABN` for a config."""


class SelfFusingABNSync(SelfFusing, InPlaceABNSync, nn.BatchNorm2d, _BatchNorm):
    """:class:`InPlaceABNSync` for a config."""
