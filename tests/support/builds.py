"""Compiles the tests' own libraries, once for all processes and checkouts."""

import fcntl
import hashlib
import os
import subprocess
from pathlib import Path

CACHE = Path(os.environ.get('XDG_CACHE_HOME') or '~/.cache').expanduser() / 'mmsyncnorm-tests'


def folder_for(name, sources, settings):
    """Return a folder of its own for each content of ``sources`` and each value of ``settings``."""
    digest = hashlib.sha256(b''.join(map(Path.read_bytes, sources)) + repr(settings).encode())
    return CACHE / f'{name}-{digest.hexdigest()[:16]}'


def shared_library(path, *arguments):
    """Return ``path``, after compiling it unless it is there."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path.with_name(f'.{path.name}.lock'), 'w') as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            draft = path.with_name(f'.{path.name}.draft')
            subprocess.run(['g++', '-fPIC', '-shared', '-O1', *arguments, '-o', draft], check=True)
            draft.replace(path)
    return path
