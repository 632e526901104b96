"""Reads mmengine's checkpoints without letting a file run code."""

import io
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.logging import HistoryBuffer

from . import UsageError


def _history_statistic(owner: object, name: str) -> object:
    """Stands in for ``getattr``, which the checkpoints name and which is too broad to allow."""
    if owner is not HistoryBuffer or name not in ('min', 'max', 'mean', 'current'):
        raise ValueError(f'A checkpoint may not look up {name!r} of {owner!r}.')
    return getattr(HistoryBuffer, name)


def _allow_list() -> AbstractContextManager:
    builders = np.zeros(1).__reduce__()[0], np.float64(0).__reduce__()[0]
    allowed: list[Any] = [HistoryBuffer, np.ndarray, np.dtype]
    allowed += [type(np.dtype(code)) for code in ('f4', 'f8', 'i4', 'i8', 'u1', '?')]
    # NumPy 2 renamed the package, and a file may come from either version.
    allowed += [
        (builder, f'numpy.{package}.multiarray.{builder.__name__}')  # type: ignore[union-attr]
        for builder in builders
        for package in ('core', '_core')
    ]
    allowed += [(_history_statistic, f'{module}.getattr') for module in ('builtins', '__builtin__')]
    already = torch.serialization.get_safe_globals()  # Leaving the context would remove these.
    return torch.serialization.safe_globals([item for item in allowed if item not in already])


@cache
def _can_allow_logs() -> bool:
    """Tried out, since a build such as 2.6.0a0 may lie on either side of the change."""
    sample = io.BytesIO()
    torch.save(HistoryBuffer([0.5], [1]), sample)
    sample.seek(0)
    try:
        with _allow_list():
            torch.load(sample, weights_only=True)
    except Exception:  # Each older torch fails in its own way.
        return False
    return True


def mmengine_objects_allowed() -> AbstractContextManager:
    """Let ``weights_only``, torch's default since 2.6, accept mmengine's logs and no more."""
    return _allow_list() if _can_allow_logs() else nullcontext()


def read_checkpoint(path: str | Path, *, for_runner: bool = False) -> Any:
    """Read a local file.

    Args:
        for_runner: The Runner is about to load it. Where torch cannot read mmengine's logs
            safely, read it as the Runner will.
    """
    if not Path(path).expanduser().is_file():
        raise UsageError(f'There is no checkpoint at {path}. Give the path of a .pth file.')
    safety: dict[str, Any] = {} if for_runner and not _can_allow_logs() else {'weights_only': True}
    try:
        with mmengine_objects_allowed():
            return torch.load(Path(path).expanduser(), map_location='cpu', **safety)
    except Exception as error:  # A damaged file can make the unpickler raise anything.
        lines = [line.strip() for line in str(error).splitlines()] or [type(error).__name__]
        cause = next((line for line in lines if 'Unsupported' in line), lines[0]).split('. ')[0]
        raise UsageError(
            f'Cannot read {path}: it is truncated, is not a torch checkpoint, or holds objects '
            f'that are unsafe to load ({cause}). Copy it again, or save only its state dict.'
        ) from error
