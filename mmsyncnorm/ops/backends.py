"""Chooses what runs the passes on each device."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..compat.devices import stream_getter
from ..log import warn_once
from ..settings import backend_choice
from . import kernel_cache, nvrtc
from .fallback import report_fallback
from .openmp import openmp_addresses
from .passes import Passes
from .piecewise import bind_reference


class Backend(NamedTuple):
    name: str
    bind: Callable[[Tensor, bool], Passes]
    bind_unchecked: Callable[[Tensor, bool], Passes] | None = None  # With no first-use check.


REFERENCE = Backend('reference', bind_reference)
CUDA_DRIVER = 'libcuda.so.1'
LEAST_FOR_VECTORS, LEAST_FOR_WIDEST = 2**12, 2**15  # Elements of a CPU tensor.


def cpu_backends() -> list[Backend]:
    """Return one back end for each instruction set of this processor, best first."""
    from .native import _C, NativePasses

    _C.use_openmp(*openmp_addresses())
    return [
        Backend(
            f'CPU kernels ({name})',
            partial(NativePasses, target=index, threads_or_stream=torch.get_num_threads),
        )
        for index, name in enumerate(_C.instruction_sets())
    ]


def best_cpu_backend() -> Backend:
    """Wide vector units take microseconds to wake, and the widest slow the clock for all code."""
    backends = cpu_backends()
    widest, narrowest = backends[0], backends[-1]
    middle = backends[-2:][0]  # AVX2, if there is any.

    def bind(x: Tensor, per_sample: bool) -> Passes:
        size = x.numel()
        if size < LEAST_FOR_VECTORS and x.dtype != torch.float16:  # The baseline converts slowly.
            return narrowest.bind(x, per_sample)
        return (middle if size < LEAST_FOR_WIDEST else widest).bind(x, per_sample)

    return Backend(widest.name, bind)


def _architecture(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def _images(device: torch.device) -> Callable[..., bytes]:
    return partial(kernel_cache.kernel_image, _architecture(device))


def _open(device: torch.device, images: Callable[..., bytes]) -> object:
    from . import _C

    allocate = partial(torch.empty, dtype=torch.float64, device=device)
    return _C.open_gpu(CUDA_DRIVER, device.index or 0, images, allocate)


@cache
def open_gpu(device: torch.device) -> object:
    """Return the compiled module's handle of a card, which runs any variant, checked or not."""
    return _open(device, _images(device))


def cuda_backend(device: torch.device) -> Backend:
    from .first_use_check import CheckedPasses, FirstUseCheck
    from .native import NativePasses

    compiler, stream = nvrtc.load(), stream_getter(device)
    target = compiler.target_for(_architecture(device))
    unchecked = partial(NativePasses, target=open_gpu(device), threads_or_stream=stream)
    gpu = _open(device, FirstUseCheck(device, _images(device), unchecked))
    return Backend(
        f'CUDA kernels ({target}, NVRTC {compiler.version})',
        partial(CheckedPasses, gpu=gpu, stream=stream),
        unchecked,
    )


@cache
def backend_for(device: torch.device) -> Backend:
    """Return the device's kernels or, after saying why, the reference."""
    if backend_choice() == 'reference':
        return REFERENCE
    try:
        if device.type == 'cuda' and torch.version.cuda:  # torch calls AMD's cards cuda too.
            return cuda_backend(device)
        if device.type == 'cpu':
            return best_cpu_backend()
        reason = 'There are no kernels for this kind of device.'
    except ImportError as error:
        reason = f'The compiled module is missing ({error}). Install the package with pip.'
    except OSError as error:
        reason = (
            f"NVRTC is missing ({error}). Install NVIDIA's nvrtc wheel for torch's CUDA version."
        )
    except RuntimeError as error:  # The driver does not open, or NVRTC no longer knows the card.
        reason = str(error)
    report_fallback(device, reason)
    return REFERENCE


def passes_for(x: Tensor, per_sample: bool) -> Passes:
    backend = backend_for(x.device)
    if x.dtype == torch.float64 and backend is not REFERENCE:
        warn_once('float64 input runs the slow plain-torch reference, not the kernels.')
        backend = REFERENCE
    return backend.bind(x, per_sample)
