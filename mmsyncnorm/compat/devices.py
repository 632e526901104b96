"""Streams, captures, autocast and the precision of a device's products."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..log import warn_once
from .compiler import constant_when_compiling
from .private import private

TORCH_LIBRARY: str = torch._C.__file__
autocast_off = private('_C._DisableAutocast')
_AUTOCAST_TAKES_A_DEVICE = torch.__version__ >= '2.4'


def is_capturing(tensor: Tensor) -> bool:
    """Whether work on the tensor goes into a CUDA graph, where the host may read nothing."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def stream_getter(device: torch.device) -> Callable[[], int]:
    """Return what gives the handle of the device's current stream, without building a Stream."""
    if hasattr(torch._C, '_cuda_getCurrentRawStream'):
        return partial(torch._C._cuda_getCurrentRawStream, device.index)
    warn_once('This torch has no quick way to its current stream, so each launch takes longer.')
    return lambda: torch.cuda.current_stream(device).cuda_stream


def autocast_widens_group_norm(x: Tensor) -> bool:
    """Group norm is on autocast's float32 list for each accelerator, and not for a CPU."""
    if x.is_cpu or x.is_meta or not x.is_floating_point() or x.dtype == torch.float64:
        return False
    if x.is_cuda:
        return torch.is_autocast_enabled()
    return _AUTOCAST_TAKES_A_DEVICE and torch.is_autocast_enabled(x.device.type)


@constant_when_compiling
def multiplies_coarsely(device_type: str) -> bool:
    """Whether the user lets float32 matrix products round their inputs to TF32 or bfloat16."""
    if not hasattr(torch.backends.mkldnn, 'matmul'):  # Before torch 2.9.
        return torch.get_float32_matmul_precision() != 'highest' or (
            device_type == 'cuda' and torch.backends.cuda.matmul.allow_tf32
        )
    backend = torch.backends.cuda if device_type == 'cuda' else torch.backends.mkldnn
    return backend.matmul.fp32_precision not in ('none', 'ieee')
