"""Reads mmengine's checkpoints without letting a file run code."""

from contextlib import AbstractContextManager, nullcontext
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


def mmengine_objects_allowed() -> AbstractContextManager:
    """Let ``weights_only``, torch's default since 2.6, accept mmengine's logs and no more."""
    if torch.__version__ < '2.6':
        return nullcontext()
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


def require_file(path: str | Path) -> None:
    if not Path(path).is_file():
        raise UsageError(f'There is no checkpoint at {path}. Give the path of a .pth file.')


def read_checkpoint(path: str | Path) -> Any:
    require_file(path)
    try:
        with mmengine_objects_allowed():
            return torch.load(path, map_location='cpu', weights_only=True)
    except Exception as error:  # A damaged file can make the unpickler raise anything.
        lines = [line.strip() for line in str(error).splitlines()] or [type(error).__name__]
        cause = next((line for line in lines if 'Unsupported' in line), lines[0]).split('. ')[0]
        raise UsageError(
            f'Cannot read {path}: it is truncated, is not a torch checkpoint, or holds objects '
            f'that are unsafe to load ({cause}). Copy it again, or save only its state dict.'
        ) from error
