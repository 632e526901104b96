"""The command line and the config file."""

import argparse
from pathlib import Path
from typing import IO, Any
from unittest import mock

from mmengine.config import Config, DictAction

from . import UsageError


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument('config', help='the config file')
    parser.add_argument('--work-dir', help='where logs and checkpoints go')
    parser.add_argument(
        '--cfg-options',
        nargs='+',
        action=DictAction,
        metavar='KEY=VALUE',
        help='settings that override the config, such as train_cfg.max_iters=10',
    )
    parser.add_argument(
        '--launcher',
        choices=['none', 'pytorch', 'slurm', 'mpi'],
        help="defaults to 'pytorch' under torchrun, and otherwise to 'none'",
    )
    parser.add_argument('--fuse', action='store_true', help='convert and fuse the norm layers')
    parser.add_argument(
        '--sync', action='store_true', help='as --fuse, and synchronise every batch norm'
    )
    return parser


def _open_skipping_bom(file: str, mode: str = 'r', encoding: str | None = None) -> IO[Any]:
    return open(file, mode, encoding='utf-8-sig' if mode == 'r' else encoding)


def our_hook_among(hooks: list[dict]) -> dict | None:
    return next((hook for hook in hooks if 'FuseNormHook' in str(hook.get('type'))), None)


def _add_the_hook(config: Config, sync: bool) -> None:
    """A hook that the config has already keeps its settings."""
    hooks = list(config.get('custom_hooks') or ())
    ours = our_hook_among(hooks)
    if ours is None:
        ours = {'type': 'mmsyncnorm.FuseNormHook'}
        hooks.append(ours)
    if sync:
        ours['sync'] = True
    config.custom_hooks = hooks


def load_config(arguments: argparse.Namespace) -> Config:
    path = Path(arguments.config).expanduser()
    if not path.is_file():
        raise UsageError(f'There is no config at {path}. Give the path of a file, as in configs/.')
    try:
        # mmengine opens the file and its bases itself, and stumbles over a byte order mark.
        with mock.patch('mmengine.config.config.open', _open_skipping_bom, create=True):
            config = Config.fromfile(path)
    except (OSError, SyntaxError, UnicodeError, ImportError) as error:
        cause = f'{error.__cause__ or error}'
        raise UsageError(
            f'Cannot read the config {path}: {cause}. It and its _base_ files must exist and be '
            'valid UTF-8, and the packages that they name must be installed.'
        ) from error
    config.merge_from_dict(arguments.cfg_options or {})
    if 'model' not in config:
        raise UsageError(f'{path} defines no model. Give a full config, not one of its bases.')
    config.work_dir = arguments.work_dir or config.get('work_dir') or f'work_dirs/{path.stem}'
    if arguments.fuse or arguments.sync:
        _add_the_hook(config, arguments.sync)
    return config
