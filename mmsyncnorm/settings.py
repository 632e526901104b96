"""Switches in the environment."""

import os
from pathlib import Path

_VALUES = {'1': True, 'true': True, 'on': True, '0': False, 'false': False, 'off': False}


def switch(name: str, default: bool) -> bool:
    text = os.environ.get(name, '').strip().lower()
    if text and text not in _VALUES:
        raise ValueError(f'{name} is {text!r}. Set it to 0 or 1.')
    return _VALUES.get(text, default)


def checks_order() -> bool:
    return switch('MMSYNCNORM_CHECK_ORDER', True)


def wants_shared_memory() -> bool:
    return switch('MMSYNCNORM_SHARED_MEMORY', True)


def wants_peer_memory() -> bool:
    return switch('MMSYNCNORM_PEER_MEMORY', False)  # Off until it has run between two cards.


def backend_choice() -> str:
    """``'auto'`` falls back to the reference where kernels cannot run, and ``'kernels'`` raises."""
    choice = os.environ.get('MMSYNCNORM_BACKEND', '').strip().lower() or 'auto'
    if choice not in ('auto', 'kernels', 'reference'):
        raise ValueError(
            f"MMSYNCNORM_BACKEND is {choice!r}. Set it to 'kernels' or 'reference', or unset it."
        )
    return choice


def kernel_cache_folder() -> Path:
    base = os.environ.get('XDG_CACHE_HOME') or '~/.cache'
    return Path(os.path.expanduser(os.environ.get('MMSYNCNORM_CACHE_DIR') or f'{base}/mmsyncnorm'))
