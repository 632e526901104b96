"""The names that configs use, in mmengine's root registry, which every scope falls back to."""

from mmengine.registry import MODELS

from .layers.batch_norm import NaiveSyncBatchNorm1d, NaiveSyncBatchNorm2d, NaiveSyncBatchNorm3d

LAYERS: dict[str, type] = {
    'naiveSyncBN1d': NaiveSyncBatchNorm1d,
    'naiveSyncBN2d': NaiveSyncBatchNorm2d,
    'naiveSyncBN3d': NaiveSyncBatchNorm3d,
}


def register_layers() -> None:
    for name, layer in LAYERS.items():
        MODELS.register_module(name, force=True, module=layer)
