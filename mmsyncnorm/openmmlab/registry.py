"""The names that configs use, in mmengine's root registry, which every scope falls back to."""

from typing import Any

from mmengine.registry import MODELS

from ..layers.batch_norm import (
    FusedBatchNorm1d,
    FusedBatchNorm2d,
    FusedBatchNorm3d,
    NaiveSyncBatchNorm1d,
    NaiveSyncBatchNorm2d,
    NaiveSyncBatchNorm3d,
)
from ..layers.deconv import SyncND, SyncNDConv2d, SyncNDLinear
from ..layers.encoding import EncodingSyncBatchNorm
from ..layers.group_norm import FusedGroupNorm
from ..layers.instance_norm import FusedInstanceNorm1d, FusedInstanceNorm2d, FusedInstanceNorm3d
from ..layers.self_fusing import SelfFusingABN, SelfFusingABNSync

LAYERS: dict[str, type] = {
    'naiveSyncBN1d': NaiveSyncBatchNorm1d,
    'naiveSyncBN2d': NaiveSyncBatchNorm2d,
    'naiveSyncBN3d': NaiveSyncBatchNorm3d,
    'inplaceABN': SelfFusingABN,
    'inplaceABNSync': SelfFusingABNSync,
    'encodingSyncBN': EncodingSyncBatchNorm,
    'fusedBN1d': FusedBatchNorm1d,
    'fusedBN2d': FusedBatchNorm2d,
    'fusedBN3d': FusedBatchNorm3d,
    'fusedGN': FusedGroupNorm,
    'fusedIN1d': FusedInstanceNorm1d,
    'fusedIN2d': FusedInstanceNorm2d,
    'fusedIN3d': FusedInstanceNorm3d,
    'InstanceNorm3dNVFuser': FusedInstanceNorm3d,
    'SyncND': SyncND,
    'SyncNDConv2d': SyncNDConv2d,
    'SyncNDLinear': SyncNDLinear,
}


def register_layers() -> None:
    for name, layer in LAYERS.items():
        MODELS.register_module(name, force=True, module=layer)

    # mmdet3d registers two of these names when it is imported, and raises if they are taken.
    register = MODELS._register_module

    def register_unless_mmdet3d(module: Any, module_name: Any = None, force: bool = False) -> None:
        is_ours = isinstance(module_name, str) and module_name in LAYERS
        if not (is_ours and getattr(module, '__module__', '').startswith('mmdet3d.')):
            register(module, module_name, force)

    MODELS._register_module = register_unless_mmdet3d
