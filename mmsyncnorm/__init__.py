"""Exact, fast and memory-saving normalisation layers. Importing registers them with mmengine."""

from . import functional
from .layers.batch_norm import NaiveSyncBatchNorm1d, NaiveSyncBatchNorm2d, NaiveSyncBatchNorm3d
from .registry import register_layers as _register_layers
from .version import __version__

__all__ = [
    'NaiveSyncBatchNorm1d',
    'NaiveSyncBatchNorm2d',
    'NaiveSyncBatchNorm3d',
    '__version__',
    'functional',
]

_register_layers()
