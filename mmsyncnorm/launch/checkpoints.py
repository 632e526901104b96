"""Checks and reads mmengine's checkpoints, with no more trust in a file than torch has."""

import io
import os
import zipfile
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.logging import HistoryBuffer
from mmengine.runner.checkpoint import CheckpointLoader, load_from_local

from . import UsageError

_TRUST = 'TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD'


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


def is_plain_file(checkpoint: str | Path) -> bool:
    """False for a URL, a scheme that has its own loader, and a folder, as DeepSpeed saves."""
    name = str(checkpoint)
    has_usual_loader = CheckpointLoader._get_checkpoint_loader(name) is load_from_local
    return has_usual_loader and '://' not in name and not Path(name).expanduser().is_dir()


def damage_of(path: Path) -> str | None:
    """Tell what is wrong with a file in torch's zip format. ``torch.load`` checks no CRC."""
    if not zipfile.is_zipfile(path):  # This looks at the file's end.
        with path.open('rb') as file:
            start = file.read(2)
        # A crash can leave a file empty or full of zeros. Other formats have no checksum.
        return 'truncated' if start in (b'PK', b'', b'\0\0') else None
    try:
        with zipfile.ZipFile(path) as archive:
            # After set_crc32_options(False), torch stores zeros.
            has_checksums = any(entry.CRC for entry in archive.infolist())
            wrong_entry = archive.testzip() if has_checksums else None
    except Exception as error:  # A damaged header can make zipfile raise anything.
        return f'damaged ({error})'
    return wrong_entry and f'damaged (its record {wrong_entry} fails the CRC)'


def check_file(checkpoint: str | Path) -> Path:
    path = Path(checkpoint).expanduser()
    if not path.is_file():
        raise UsageError(f'There is no checkpoint at {path}. Give the path of a .pth file.')
    if damage := damage_of(path):
        raise UsageError(f'{path} is {damage}. Copy it again, or use another checkpoint.')
    return path


def why_refused(error: Exception) -> str:
    """Give the cause and the cure of an error of ``torch.load``."""
    lines = [line.strip() for line in str(error).splitlines()] or [type(error).__name__]
    cause = next((line for line in lines if 'Unsupported' in line), lines[0]).split('. ')[0]
    return (
        f'it is not a torch checkpoint, or is unsafe to load ({cause}). '
        f'If you trust the file, set {_TRUST}=1.'
    )


def read_checkpoint(checkpoint: str | Path, *, for_runner: bool = False) -> Any:
    """Read a local file.

    Args:
        for_runner: The Runner is about to load it, so read it with mmengine's own loader.
    """
    path = check_file(checkpoint)
    is_trusted = os.environ.get(_TRUST, '').lower() in ('1', 'y', 'yes', 'true')  # As torch has it.
    try:
        with mmengine_objects_allowed():
            if for_runner:
                return load_from_local(str(path), map_location='cpu')
            return torch.load(path, map_location='cpu', weights_only=not is_trusted)
    except Exception as error:  # A foreign file can make the unpickler raise anything.
        raise UsageError(f'Cannot read {path}: {why_refused(error)}') from error
