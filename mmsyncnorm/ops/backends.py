"""Chooses what runs the passes on each device."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..compat import stream_getter
from ..log import warn_once
from ..settings import backend_choice, switch
from . import kernel_cache, nvrtc
from .first_use_check import FirstUseCheck
from .passes import Passes
from .piecewise import bind_reference


class Backend(NamedTuple):
    name: str
    bind: Callable[[Tensor, bool], Passes]


REFERENCE = Backend('reference', bind_reference)
LEAST_FOR_VECTORS, LEAST_FOR_WIDEST = 2**12, 2**17  # Elements of a CPU tensor.


def cpu_backends() -> list[Backend]:
    """Return one back end for each instruction set of this processor, best first."""
    from .native import _C, NativePasses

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


def _architecture(index: int) -> int:
    major, minor = torch.cuda.get_device_capability(index)
    return 10 * major + minor


def _wants_single_kernel() -> bool:
    return switch('MMSYNCNORM_CUDA_SINGLE_KERNEL', False)


@cache
def open_gpu(index: int) -> object:
    from . import _C

    compile_variant = partial(kernel_cache.kernel_image, _architecture(index))
    allocate = partial(torch.empty, dtype=torch.float64, device=torch.device('cuda', index))
    return _C.open_gpu('libcuda.so.1', index, _wants_single_kernel(), compile_variant, allocate)


def cuda_backend(index: int) -> Backend:
    from .native import NativePasses

    stream = stream_getter(torch.device('cuda', index))
    return Backend(
        f'CUDA kernels (sm_{_architecture(index)}, NVRTC {nvrtc.load().version})',
        FirstUseCheck(partial(NativePasses, target=open_gpu(index), threads_or_stream=stream)),
    )


def _is_nvidia(device: torch.device) -> bool:
    return device.type == 'cuda' and torch.version.cuda is not None


def awaits_opt_in(device: torch.device) -> bool:
    """Kernels are a default only once the whole suite has passed on hardware of their kind."""
    return _is_nvidia(device) and backend_choice() == 'auto' and not _wants_single_kernel()


@cache
def backend_for(device: torch.device) -> Backend:
    if awaits_opt_in(device):
        warn_once(
            f'{device} runs the slow plain-torch reference. The CUDA kernels are opt-in, because '
            'the whole test suite has not yet passed on a GPU. Check them with '
            '`python -m mmsyncnorm`, then set MMSYNCNORM_BACKEND=kernels.'
        )
        return REFERENCE
    return REFERENCE if backend_choice() == 'reference' else kernels_for(device)


def kernels_for(device: torch.device) -> Backend:
    """Return the device's kernels or, with a warning that says why, the reference."""
    try:
        if device.type == 'cpu':
            return best_cpu_backend()
        if _is_nvidia(device):
            return cuda_backend(device.index)
        reason = 'There are no kernels for this kind of device.'
    except ImportError as error:
        reason = f'The compiled module is missing ({error}). Install the package with pip.'
    except OSError as error:
        reason = (
            f"NVRTC is missing ({error}). Install NVIDIA's nvrtc wheel for torch's CUDA version."
        )
    warn_once(f'{device} runs the slow plain-torch reference. {reason}')
    return REFERENCE


_MOST_PLANS = 4096  # Shapes may change at every step, and memory must not grow with them.
_plans: dict[tuple, Passes] = {}


def known_passes(x: Tensor, per_sample: bool) -> Passes | None:
    """Return the passes that an earlier tensor of this kind got. ``x`` may be any tensor."""
    try:
        return _plans.get((x.shape, x.stride(), x.dtype, x.device, x.layout, per_sample))
    except RuntimeError:  # It has no strides, or no one shape.
        return None


def passes_for(x: Tensor, per_sample: bool) -> Passes:
    passes = known_passes(x, per_sample)
    if passes is None:
        backend = backend_for(x.device)
        if x.dtype == torch.float64 and backend is not REFERENCE:
            warn_once('float64 input runs the slow plain-torch reference, not the kernels.')
            backend = REFERENCE
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        key = x.shape, x.stride(), x.dtype, x.device, x.layout, per_sample
        passes = _plans[key] = backend.bind(x, per_sample)
    return passes
