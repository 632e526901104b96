"""Exact, fast and memory-saving normalisation layers. Importing registers them with mmengine."""

from typing import TYPE_CHECKING, Any

from . import dependencies as dependencies
from . import formats as formats
from . import functional, replay
from .conversion import convert, fuse, revert, to_channels_last
from .layers.abn import ABN, InPlaceABN, InPlaceABNSync, active_group, set_active_group
from .layers.batch_norm import (
    FusedBatchNorm1d,
    FusedBatchNorm2d,
    FusedBatchNorm3d,
    NaiveSyncBatchNorm,
    NaiveSyncBatchNorm1d,
    NaiveSyncBatchNorm2d,
    NaiveSyncBatchNorm3d,
)
from .layers.deconv import SyncND, SyncNDConv2d, SyncNDLinear
from .layers.encoding import DistSyncBatchNorm, EncodingSyncBatchNorm
from .layers.group_norm import FusedGroupNorm
from .layers.instance_norm import (
    FusedInstanceNorm1d,
    FusedInstanceNorm2d,
    FusedInstanceNorm3d,
    InstanceNorm3dNVFuser,
)
from .layers.recalibration import recalibrate
from .openmmlab.hook import FuseNormHook
from .openmmlab.registry import register_layers as _register_layers
from .version import __version__

if TYPE_CHECKING:
    from .preview.any_model import preview_model

__all__ = [
    'ABN',
    'DistSyncBatchNorm',
    'EncodingSyncBatchNorm',
    'FuseNormHook',
    'FusedBatchNorm1d',
    'FusedBatchNorm2d',
    'FusedBatchNorm3d',
    'FusedGroupNorm',
    'FusedInstanceNorm1d',
    'FusedInstanceNorm2d',
    'FusedInstanceNorm3d',
    'InPlaceABN',
    'InPlaceABNSync',
    'InstanceNorm3dNVFuser',
    'NaiveSyncBatchNorm',
    'NaiveSyncBatchNorm1d',
    'NaiveSyncBatchNorm2d',
    'NaiveSyncBatchNorm3d',
    'SyncND',
    'SyncNDConv2d',
    'SyncNDLinear',
    '__version__',
    'active_group',
    'convert',
    'functional',
    'fuse',
    'preview_model',
    'recalibrate',
    'replay',
    'revert',
    'set_active_group',
    'to_channels_last',
]

_register_layers()


def __getattr__(name: str) -> Any:
    if name == 'preview_model':  # Training needs none of the preview's modules.
        from .preview.any_model import preview_model

        return preview_model
    raise AttributeError(f'module {__name__!r} has no attribute {name!r}')
