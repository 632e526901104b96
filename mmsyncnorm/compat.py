"""What differs between the supported versions of torch, and the private calls that we rely on."""

import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial, wraps
from types import FrameType
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

Function = TypeVar('Function', bound=Callable)

# Dynamo knows it by identity, so it must not be wrapped.
is_compiling: Callable[[], bool] = getattr(torch.compiler, 'is_compiling', None) or (
    torch._utils.is_compiling
)

# data_ptr() makes a copy-on-write tensor copy itself, even to be read.
read_address: Callable[[Tensor], int] = getattr(Tensor, 'const_data_ptr', Tensor.data_ptr)
# torch 2.3 has it too, but there a convolution copies such a tensor when it reads it.
lazy_clone: Callable[[Tensor], Tensor] | None = (
    torch._lazy_clone if torch.__version__ >= '2.4' else None
)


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


def stream_getter(device: torch.device) -> Callable[[], int]:
    """Return what gives the handle of the device's current stream, without building a Stream."""
    return partial(torch._C._cuda_getCurrentRawStream, device.index)


def ranks_by_group() -> dict[dist.ProcessGroup, dict[int, int]]:
    """Every process group that exists, with its members' global ranks as keys."""
    return dist.distributed_c10d._world.pg_group_ranks


def timeout_of(group: dist.ProcessGroup) -> timedelta:
    for device in group._device_types:
        backend = group._get_backend(device)
        backend = getattr(backend, 'wrapped_pg', backend)  # With TORCH_DISTRIBUTED_DEBUG=DETAIL.
        if (options := getattr(backend, 'options', None)) is not None:
            return options._timeout
    return dist.default_pg_timeout


def blocking_sum_options() -> dist.AllreduceOptions:
    """What ``dist.all_reduce`` gives the group by default. A newer NCCL then uses our stream."""
    options = dist.AllreduceOptions()
    if hasattr(options, 'asyncOp'):
        options.asyncOp = False
    return options


def goes_on_after_joining(module: nn.Module) -> bool:
    """Whether this is a DDP whose ``join()`` lets some ranks train when others have stopped."""
    config = vars(module).get('_join_config')
    return config is not None and config.enable and not config.throw_on_early_termination


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def running_modules() -> list[nn.Module]:
    """The modules that this thread is in, the outermost first."""
    call = nn.Module._call_impl.__code__
    return [f.f_locals['self'] for f in frames_from(sys._getframe()) if f.f_code is call][::-1]


def awaits_its_parameters(replica: nn.Module, original: nn.Module) -> bool:
    """``replicate`` makes all replicas of a module in a row, and only later fills them in."""
    has_own_children = replica._modules != original._modules
    return not has_own_children and not any(hasattr(replica, key) for key in original._parameters)


def reraise_from_other_replica() -> None:
    """Raise what another thread of this ``parallel_apply`` has raised, if any.

    It raises only the exception of the lowest replica, and has no hook that tells of the others.
    """
    for frame in frames_from(sys._getframe()):
        if frame.f_globals.get('__name__') == nn.parallel.parallel_apply.__module__:
            for result in list(frame.f_locals.get('results', {}).values()):
                if isinstance(result, torch._utils.ExceptionWrapper):
                    result.reraise()


def top_saved_tensors_hooks() -> tuple[Callable, Callable] | None:
    """Return the pack and unpack hooks in force. An older torch does not tell."""
    query = getattr(torch._C._autograd, '_top_saved_tensors_default_hooks', None)
    return None if query is None else query(False)


def constant_when_compiling(function: Function) -> Function:
    """What ``torch.compiler.assume_constant_result`` does, without importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    # Up to torch 2.5 the result is stored as a global of this name, in place of the function.
    function.__code__ = function.__code__.replace(co_name=f'result_of_{function.__name__}')
    return function


def never_compiled(function: Function) -> Function:
    """Keep the compiler out of a function and all that it calls, when Python runs it.

    A compiled training step would otherwise trace an eager backward, raw addresses and all.
    ``torch.compiler.disable`` costs up to 5 µs a call, and on torch 2.2 refuses ``jit.trace``.
    """
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, 'set_code_exec_strategy'):  # From torch 2.7.
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
        return function

    @wraps(function)
    def shielded(*args: Any, **kwargs: Any) -> Any:
        compiler = frames.set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            frames.set_eval_frame(compiler)

    frames.skip_code(shielded.__code__)  # type: ignore[attr-defined]
    vars(shielded)['_torchdynamo_disable'] = True
    return cast(Function, shielded)


def running_translator() -> Any:
    """Return what traces this thread's code, or None. It imports the compiler."""
    from torch._dynamo.symbolic_convert import tls

    return getattr(tls, 'current_tx', None)


@constant_when_compiling
def is_exporting() -> bool:
    """Runs outside the trace: inside it, torch 2.7 to 2.11 say yes to ``torch.compile`` too."""
    if getattr(running_translator(), 'export', False):  # torch 2.7 leaves out strict export.
        return True
    return hasattr(torch.compiler, 'is_exporting') and torch.compiler.is_exporting()


@constant_when_compiling
def is_under_torch_func() -> bool:
    """Runs outside the trace, since torch 2.4 cannot follow it."""
    return torch._C._are_functorch_transforms_active()


@constant_when_compiling
def multiplies_coarsely(device_type: str) -> bool:
    """Whether the user lets float32 matrix products round their inputs to TF32 or bfloat16."""
    if not hasattr(torch.backends.mkldnn, 'matmul'):  # Before torch 2.9.
        return torch.get_float32_matmul_precision() != 'highest' or (
            device_type == 'cuda' and torch.backends.cuda.matmul.allow_tf32
        )
    backend = torch.backends.cuda if device_type == 'cuda' else torch.backends.mkldnn
    return backend.matmul.fp32_precision not in ('none', 'ieee')


def has_plain_memory(gradient: Tensor) -> bool:
    """False for a batched gradient, and for autograd's zeros that take no memory."""
    return torch._C._has_storage(gradient) and not gradient._is_zerotensor()


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """``function.apply`` without its work for torch.func, which never gets this far."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]
