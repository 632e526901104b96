"""What differs between the supported versions of torch, and the private calls that we rely on."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

Function = TypeVar('Function', bound=Callable)

# Dynamo knows these two by identity, so they must not be wrapped.
is_compiling: Callable[[], bool] = getattr(torch.compiler, 'is_compiling', None) or (
    torch._utils.is_compiling
)
is_exporting: Callable[[], bool] = getattr(torch.compiler, 'is_exporting', lambda: False)

# data_ptr() makes a copy-on-write tensor copy itself, even to be read.
read_address: Callable[[Tensor], int] = getattr(Tensor, 'const_data_ptr', Tensor.data_ptr)
lazy_clone: Callable[[Tensor], Tensor] | None = getattr(torch, '_lazy_clone', None)


def _bump_each_version(tensors: list[Tensor]) -> None:
    for tensor in tensors:
        if not tensor.is_inference():
            torch.autograd.graph.increment_version(tensor)


bump_versions: Callable[[list[Tensor]], None] = (
    torch._C._increment_version if torch.__version__ >= '2.5' else _bump_each_version
)


def is_replaying() -> bool:
    """Whether this forward runs inside a backward, as activation checkpointing makes it do."""
    return torch._C._current_graph_task_id() != -1


def is_capturing(tensor: Tensor) -> bool:
    """Whether work on the tensor goes into a CUDA graph, where the host may read nothing."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def top_saved_tensors_hooks() -> tuple[Callable, Callable] | None:
    """Return the pack and unpack hooks in force. An older torch does not tell."""
    query = getattr(torch._C._autograd, '_top_saved_tensors_default_hooks', None)
    return None if query is None else query(False)


def constant_when_compiling(function: Function) -> Function:
    """What ``torch.compiler.assume_constant_result`` does, without importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """``function.apply`` without its work for torch.func, which never gets this far."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]
