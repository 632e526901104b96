"""Chooses the checkpoint to resume from, so that no later one is overwritten.

mmengine follows the absolute path in ``last_checkpoint``, which may be missing, be stale, or lead
into the folder that a work dir was copied from. Here the files in the work dir decide.
"""

import re
import zipfile
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from mmengine.config import Config
from mmengine.hooks import Hook

from ..log import logger
from . import UsageError
from .checkpoints import read_checkpoint

_CURE = 'Name the checkpoint after --resume, and give another --work-dir.'


class _Checkpoint(NamedTuple):
    iteration: int
    saved_at: str
    path: Path
    best: dict[str, Any]  # CheckpointHook's best scores, and the paths of their files.


def _read(path: Path) -> _Checkpoint:
    content = read_checkpoint(path, for_runner=True)
    try:
        meta, notes = content['meta'], content['message_hub']['runtime_info']
        best = {key: value for key, value in notes.items() if key.startswith('best_')}
        return _Checkpoint(meta['iter'], meta.get('time', ''), path, best)
    except (KeyError, TypeError, IndexError):
        raise UsageError(
            f'Cannot resume from {path}: it holds no training state. To start from its weights, '
            f'pass --cfg-options load_from={path} and no --resume.'
        ) from None


def _hook_settings(config: Config) -> dict[str, Any]:
    hooks = [(config.get('default_hooks') or {}).get('checkpoint')]
    hooks += [h for h in config.get('custom_hooks') or () if 'CheckpointHook' in str(h.get('type'))]
    return next(filter(None, reversed(hooks)), {})


def _is_truncated(path: Path) -> bool:
    """A run that was killed while it saved leaves a file with no end."""
    truncated = path.is_file() and not zipfile.is_zipfile(path)
    if truncated:
        logger.warning('%s is truncated, so it is passed over.', path)
    return truncated


def _newest_of_each_series(folder: Path, template: str | None) -> list[Path]:
    """A series is the files whose names differ only in the step, such as ``best_mIoU_iter_*``."""
    templates = {'iter_{}.pth', 'epoch_{}.pth', template or 'iter_{}.pth'}
    patterns = [r'(\d+)'.join(map(re.escape, re.split('{.*?}', text))) for text in templates]
    series: dict[tuple, list[tuple[int, Path]]] = {}
    for pattern in patterns:
        for path in folder.glob('*'):
            if match := re.fullmatch(f'(best_.+_)?{pattern}', path.name):
                series.setdefault((match[1], pattern), []).append((int(match.groups()[-1]), path))
    whole = (
        next((path for _, path in sorted(files, reverse=True) if not _is_truncated(path)), None)
        for files in series.values()
    )
    return [path for path in whole if path]


def _last_checkpoint(work_dir: Path) -> str:
    pointer = work_dir / 'last_checkpoint'
    return pointer.read_text('utf-8-sig', 'replace').strip() if pointer.is_file() else ''


def _choose(folder: Path, resumable: list[_Checkpoint], named: str) -> _Checkpoint | None:
    last = folder / PureWindowsPath(named).name  # It splits at both kinds of slash.
    newest = max(resumable, default=None)
    is_newest = newest is not None and last == newest.path
    if not is_newest and last in folder.glob('*') and zipfile.is_zipfile(last):
        pointed_at = _read(last)
        if newest is None or pointed_at.iteration >= newest.iteration:
            return pointed_at
        if pointed_at.saved_at > newest.saved_at:
            raise UsageError(
                f'{folder} mixes two runs: {last.name} was saved last, but {newest.path.name} is '
                f'further on and would be overwritten. {_CURE}'
            )
    return newest


class _OwnBestCheckpoints(Hook):
    """CheckpointHook deletes the former best file, by a path that may lead to another folder."""

    priority = 'VERY_HIGH'

    def __init__(self, folder: Path, later_best: dict[str, Any]) -> None:
        self.folder, self.later_best = folder, later_best

    def before_train(self, runner: Any) -> None:
        notes = runner.message_hub.runtime_info
        for key, value in {**notes, **self.later_best}.items():
            if key.startswith('best_ckpt') and value:
                own = self.folder / PureWindowsPath(value).name
                runner.message_hub.update_info(key, str(own) if own.is_file() else None)
            elif key.startswith('best_score'):
                runner.message_hub.update_info(key, value)


def plan_resume(config: Config, request: str | None) -> Hook | None:
    """Set ``resume`` and ``load_from``, and return a hook that the resumed Runner needs.

    Args:
        request: A checkpoint, ``'auto'`` for the newest, or None to follow the config.
    """
    configured = config.get('load_from') if config.get('resume') else None
    request = request or configured or ('auto' if config.get('resume') else None)
    config.resume = request is not None
    if request is None:
        return None
    settings, work_dir = _hook_settings(config), Path(config.work_dir).absolute()
    out_dir, named = str(settings.get('out_dir') or work_dir), _last_checkpoint(work_dir)
    if '://' in out_dir:
        if request == 'auto' and not named:
            raise UsageError(
                f'{work_dir} has no last_checkpoint to tell what {out_dir} holds. Name the '
                'checkpoint after --resume or, for a new run, leave --resume out.'
            )
        config.load_from = named if request == 'auto' else request
        return None

    folder = work_dir if out_dir == str(work_dir) else Path(out_dir, work_dir.name)
    present = [*map(_read, _newest_of_each_series(folder, settings.get('filename_tmpl')))]
    best = [found for found in present if found.path.name.startswith('best_')]  # No optimiser.
    resumable = [found for found in present if found not in best]
    if request == 'auto':
        start = _choose(folder, resumable, named)
        if start is None and (named or best):
            raise UsageError(
                f'{work_dir} belongs to an earlier run, but {folder} has no checkpoint with its '
                f'training state. {_CURE} To start afresh, leave --resume out.'
            )
        if start is None and not configured:
            logger.warning('%s holds no checkpoint yet, so training starts afresh.', folder)
            config.resume = False
            return None
        request = str(start.path if start else configured)
    else:
        start = None
    config.load_from = request
    if start is None and '://' not in request:
        start = _read(Path(request))
    iteration = start.iteration if start else -1
    if later := [found.path for found in resumable if found.iteration > iteration]:
        raise UsageError(
            f'Resuming from {request} would overwrite later checkpoints, up to {later[0]}. Give '
            'another --work-dir, or --resume alone to continue from the newest.'
        )
    # A best file that was saved after the start may give way only to a better one.
    latest_best = max(best, default=None)
    is_later = latest_best is not None and latest_best.iteration >= iteration
    return _OwnBestCheckpoints(folder, latest_best.best if latest_best and is_later else {})
