"""A tensor's memory, version and class."""

from collections.abc import Callable, Iterator, Mapping
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from .private import private

# data_ptr() makes a copy-on-write tensor copy itself, even to be read.
read_address: Callable[[Tensor], int] = getattr(Tensor, 'const_data_ptr', Tensor.data_ptr)
# torch 2.3 has it too, but there a convolution copies such a tensor when it reads it.
lazy_clone: Callable[[Tensor], Tensor] | None = (
    getattr(torch, '_lazy_clone', None) if torch.__version__ >= '2.4' else None
)

_NO_MEMORY = torch.empty(0, device='cpu')


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (tuple, list, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def memory_of(tensor: Tensor) -> int:
    """Identifies a tensor's storage, for as long as that or a ``pin_identity`` of it lives."""
    return tensor.untyped_storage()._cdata


def pin_identity(tensor: Tensor) -> object:
    """Keeps ``memory_of`` from naming another storage later. It holds none of the memory."""
    return StorageWeakRef(tensor.untyped_storage())


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def is_wrapper(tensor: Tensor) -> bool:
    """Whether Python code stands behind the tensor's operators, as with a fake one."""
    return torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


def has_plain_memory(gradient: Tensor) -> bool:
    """False for a batched gradient, and for autograd's zeros that take no memory."""
    return torch._C._has_storage(gradient) and not gradient._is_zerotensor()


subclasses_ignored: Any = private('_C.DisableTorchFunctionSubclass')
dispatch_modes_ignored: Any = private('_C._DisableTorchDispatch')
version_of: Callable[[Tensor], int] = attrgetter('_version')


def version_counter_of(tensor: Tensor) -> Tensor:
    """Return an empty tensor whose version follows this one's."""
    counter = tensor.detach()
    counter.data = _NO_MEMORY
    return counter


def untracked_alias(tensor: Tensor) -> Tensor:
    """Return the same memory and history, in a tensor that is no view to autograd."""
    return torch.ops.aten._unsafe_view(tensor, tensor.shape)
