"""Turns a model's torch layers into ours, and back.

A layer stays the same object and only its class changes, so it keeps all that it had.
"""

from .fusing import fuse
from .layout import to_channels_last
from .replacement import guard_replacements
from .to_ours import ConversionError, convert
from .to_torch import revert

__all__ = ['ConversionError', 'convert', 'fuse', 'revert', 'to_channels_last']

guard_replacements()
