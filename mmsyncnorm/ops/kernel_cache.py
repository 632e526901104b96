"""Keeps compiled CUDA kernels on disk, for the next run and for the other ranks."""

import hashlib
import uuid
from collections.abc import Callable
from contextlib import suppress

from ..log import warn_once
from ..settings import kernel_cache_folder
from . import nvrtc


def cached(key: bytes, build: Callable[[], bytes]) -> bytes:
    """Return the image stored under ``key``. One that is missing or damaged is built anew."""
    name = hashlib.sha256(key).hexdigest()
    path = kernel_cache_folder() / f'{name}.kernel'

    def checksum(image: bytes) -> bytes:
        return hashlib.sha256(name.encode() + image).digest()

    with suppress(OSError):
        content = path.read_bytes()
        if content[:32] == checksum(content[32:]):
            return content[32:]
    image = build()
    draft = path.with_suffix(f'.{uuid.uuid4().hex}')
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(checksum(image) + image)
        draft.replace(path)  # Atomic, so ranks may race.
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        warn_once(
            f'Cannot write to the kernel cache {path.parent} ({error.strerror}), so every run '
            'compiles again. Set MMSYNCNORM_CACHE_DIR to a writable folder.'
        )
    return image


def kernel_image(architecture: int, dtype: int, width: int, layout: int) -> bytes:
    compiler, variant = nvrtc.load(), nvrtc.Variant(dtype, width, layout)
    sources = b''.join(path.read_bytes() for path in nvrtc.source_files())
    key = f'{compiler.version} {architecture} {variant}'.encode() + sources
    return cached(key, lambda: compiler.compile(variant, architecture))
