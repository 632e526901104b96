"""The names that configs use, in mmengine's root registry, which every scope falls back to."""

from mmengine.registry import MODELS

from .layers.abn import InPlaceABN, InPlaceABNSync
from .layers.batch_norm import NaiveSyncBatchNorm1d, NaiveSyncBatchNorm2d, NaiveSyncBatchNorm3d
from .layers.deconv import SyncND, SyncNDConv2d
from .layers.encoding import EncodingSyncBatchNorm
from .layers.instance_norm import FusedInstanceNorm1d, FusedInstanceNorm2d, FusedInstanceNorm3d

LAYERS: dict[str, type] = {
    'naiveSyncBN1d': NaiveSyncBatchNorm1d,
    'naiveSyncBN2d': NaiveSyncBatchNorm2d,
    'naiveSyncBN3d': NaiveSyncBatchNorm3d,
    'inplaceABN': InPlaceABN,
    'inplaceABNSync': InPlaceABNSync,
    'encodingSyncBN': EncodingSyncBatchNorm,
    'fusedIN1d': FusedInstanceNorm1d,
    'fusedIN2d': FusedInstanceNorm2d,
    'fusedIN3d': FusedInstanceNorm3d,
    'InstanceNorm3dNVFuser': FusedInstanceNorm3d,
    'SyncND': SyncND,
    'SyncNDConv2d': SyncNDConv2d,
}


def register_layers() -> None:
    for name, layer in LAYERS.items():
        MODELS.register_module(name, force=True, module=layer)
