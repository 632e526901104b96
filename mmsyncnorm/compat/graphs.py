"""What replaying CUDA graphs needs of torch beyond its public calls."""

import os
from collections.abc import Callable, Sequence
from functools import cache
from operator import attrgetter
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..log import warn_once

_storage_at = getattr(torch._C, '_construct_storage_from_data_pointer', None)


def without_ownership(tensor: Tensor) -> Tensor:
    """Return the same memory, in a tensor that does not keep it from being allocated again."""
    if _storage_at is None:
        warn_once(
            "This torch cannot share the graphs' inputs and outputs, so they take more memory."
        )
        return tensor.detach()
    own = tensor.untyped_storage()
    storage = _storage_at(own.data_ptr(), tensor.device, own.nbytes())
    alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return alias.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    torch._foreach_copy_(targets, sources)  # type: ignore[arg-type]


def copies_of(tensors: list[Tensor]) -> list[Tensor]:
    """In a few kernels, however many there are."""
    if tensors and hasattr(torch, '_foreach_clone'):
        return list(torch._foreach_clone(tensors))
    # A product would turn booleans into integers.
    if len(tensors) < 2 or torch.bool in map(attrgetter('dtype'), tensors):
        return [tensor.clone() for tensor in tensors]
    return list(torch._foreach_mul(tensors, 1))


def is_compiled(module: nn.Module) -> bool:
    return '_orig_mod' in module._modules or bool(getattr(module, '_compiled_call_impl', None))


class Autocast(NamedTuple):
    device_type: str
    dtype: torch.dtype
    enabled: bool
    cache_enabled: bool


def autocast_now(device_type: str) -> Autocast:
    if hasattr(torch, 'get_autocast_dtype'):  # From torch 2.4.
        state = torch.get_autocast_dtype(device_type), torch.is_autocast_enabled(device_type)
    elif device_type == 'cpu':
        state = torch.get_autocast_cpu_dtype(), torch.is_autocast_cpu_enabled()
    else:
        state = torch.get_autocast_gpu_dtype(), torch.is_autocast_enabled()
    return Autocast(device_type, *state, torch.is_autocast_cache_enabled())


def nccl_waits_on_the_host() -> bool:
    """A capture forbids that. Before torch 2.2 the variable has the shorter name."""
    values = (os.environ.get(f'{prefix}NCCL_BLOCKING_WAIT', '') for prefix in ('TORCH_', ''))
    return any(value.lower() in ('1', 'y', 'yes', 't', 'true') for value in values)


@cache
def call_before_groups_end(callback: Callable[[], None]) -> None:
    """torch has no hook for it. ``shutdown`` came with torch 2.7, as did NCCL 2.26."""
    shutdown = getattr(dist.ProcessGroup, 'shutdown', None)

    def call_and_shut_down(group: dist.ProcessGroup) -> None:
        callback()
        shutdown(group)  # type: ignore[misc]

    if shutdown is not None:
        dist.ProcessGroup.shutdown = call_and_shut_down  # type: ignore[method-assign, assignment]
