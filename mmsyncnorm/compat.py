"""What differs between the supported versions of torch, and the private calls that we rely on."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from datetime import timedelta
from functools import cache, partial, wraps
from operator import attrgetter
from types import FrameType
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd import forward_ad

Function = TypeVar('Function', bound=Callable)

TORCH_LIBRARY: str = torch._C.__file__

# Dynamo knows it by identity, so it must not be wrapped.
is_compiling: Callable[[], bool] = getattr(torch.compiler, 'is_compiling', None) or (
    torch._utils.is_compiling
)

# Quicker, and enough where the input is a plain tensor: other compilers pass fake ones.
is_dynamo_compiling: Callable[[], bool] = getattr(
    torch.compiler, 'is_dynamo_compiling', is_compiling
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


_is_under_functorch = torch._C._are_functorch_transforms_active
_is_tracing, _count_dispatch_modes = torch._C._is_tracing, torch._C._len_torch_dispatch_stack


def is_transformed() -> bool:
    """Whether ``torch.func``, forward-mode autograd or a tracer must see every operation."""
    if _is_under_functorch() or forward_ad._current_level >= 0 or _is_tracing():
        return True
    if not _count_dispatch_modes():
        return False
    from torch.fx.experimental.proxy_tensor import get_innermost_proxy_mode

    return get_innermost_proxy_mode() is not None


def is_wrapper(tensor: Tensor) -> bool:
    """Whether Python code stands behind the tensor's operators, as with a fake one."""
    return torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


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
    """``function.apply`` without its work for torch.func, which never gets this far.

    Its nodes then call ``backward`` without looking it up each time.
    """
    function._backward_cls.apply = function.backward  # type: ignore[attr-defined]
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


# Autograd's graph, as fusion and recomputation need to see it.

is_torch_function_enabled: Callable[[], bool] = torch._C._is_torch_function_enabled
subclasses_ignored: Any = torch._C.DisableTorchFunctionSubclass
version_of: Callable[[Tensor], int] = attrgetter('_version')
_autograd: Any = torch._C._autograd
_SHOWS_HOOKS = hasattr(_autograd.SavedTensor, 'unpack_hook')


def is_in_a_custom_function() -> bool:
    """Whether this is an ``autograd.Function``'s forward, which alone switches both modes off."""
    return not (
        torch.is_grad_enabled()
        or torch._C._is_fwd_grad_enabled()
        or torch.is_inference_mode_enabled()
    )


def untracked_alias(tensor: Tensor) -> Tensor:
    """Return the same memory and history, in a tensor that is no view to autograd."""
    return torch.ops.aten._unsafe_view(tensor, tensor.shape)


def _refusing_new_hooks(function: Callable, *arguments: Any) -> Any:
    """Raises RuntimeError if saved-tensor hooks are in force, or the function starts some."""
    if not _autograd._saved_tensors_hooks_is_enabled():
        return function(*arguments)
    try:
        _autograd._saved_tensors_hooks_disable('')
        return function(*arguments)
    finally:
        _autograd._saved_tensors_hooks_enable()


def _probe_for_hooks() -> bool:
    try:
        return _refusing_new_hooks(bool)
    except RuntimeError:
        return True


# Gives a true value under saved-tensor hooks, such as those of a non-reentrant checkpoint.
saved_tensors_hooks: Callable[[], object] = (
    partial(_autograd._top_saved_tensors_default_hooks, False)
    if hasattr(_autograd, '_top_saved_tensors_default_hooks')
    else _probe_for_hooks
)


def _saved_slots(kind: type) -> tuple[tuple[str, str], ...]:
    """Return the attributes of a kind of node for each tensor that it saves, the input's first."""
    if issubclass(kind, torch.autograd.function.BackwardCFunction):
        return ()
    raw = [name for name in dir(kind) if name.startswith('_raw_saved_')]
    raw.sort(key=lambda name: name not in ('_raw_saved_input', '_raw_saved_self'))
    return tuple((name, name.removeprefix('_raw')) for name in raw)


saved_slots: Callable[[type], tuple[tuple[str, str], ...]] = cache(_saved_slots)


def peek(node: Any, slot: tuple[str, str]) -> Any:
    """Return what a node saved, or None if it is overwritten, freed or in the care of hooks."""
    try:
        if _SHOWS_HOOKS:
            is_hooked = getattr(getattr(node, slot[0]), 'unpack_hook', True)
            return None if is_hooked else getattr(node, slot[1])
        # Unpacking would make a checkpoint replay, which starts hooks.
        return None if slot in node.metadata else _refusing_new_hooks(getattr, node, slot[1])
    except RuntimeError:
        return None


def replace_saved(node: Any, slot: tuple[str, str] | int, pack: Callable, unpack: Callable) -> None:
    """Hand one saved tensor to hooks, unless others have it. A number is a custom function's."""
    try:
        if isinstance(slot, int):
            node._raw_saved_tensors[slot].register_hooks(pack, unpack)
        else:
            getattr(node, slot[0]).register_hooks(pack, unpack)
            if not _SHOWS_HOOKS:
                node.metadata[slot] = True
    except RuntimeError:
        pass


def has_output_hooks(module: torch.nn.Module) -> bool:
    everywhere = torch.nn.modules.module
    return bool(
        module._forward_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or everywhere._global_forward_hooks
        or everywhere._global_backward_hooks
        or everywhere._global_backward_pre_hooks
    )


def callers() -> tuple[str, str]:
    """Return the names of the function that called this one's caller, and of its own caller."""
    frame = sys._getframe(1).f_back
    outer = frame and frame.f_back
    return frame.f_code.co_name if frame else '', outer.f_code.co_name if outer else ''


def without_ddp_sync_check() -> AbstractContextManager:
    """While it lasts, DDP accepts a model on a CPU that holds a ``SyncBatchNorm``."""
    from unittest import mock

    ddp = torch.nn.parallel.DistributedDataParallel
    return mock.patch.object(ddp, '_passing_sync_batchnorm_handle', create=True)
