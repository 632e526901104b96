"""Finds what a layer is called in its model. A module does not know its parents; the stack does."""

import sys
from collections.abc import Iterator
from types import FrameType

from torch import nn

# Added by DistributedDataParallel and torch.compile, and not always on every rank.
WRAPPERS = ('module', '_orig_mod')


def running_layers() -> Iterator[tuple[str, nn.Module]]:
    """Yield each submodule, with its path, of the modules now running. The outermost come first."""
    running = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code is nn.Module._call_impl.__code__:
            running.append(frame.f_locals['self'])
        frame = frame.f_back
    for model in reversed(running):
        for path, layer in model.named_modules():
            yield '.'.join(part for part in path.split('.') if part not in WRAPPERS), layer
