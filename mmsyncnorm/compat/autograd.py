"""Autograd's modes and its graph, as fusion and recomputation need to see them."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .private import missing_for_fusion, private

_running_backward = private('_C._current_graph_task_id', lambda: -1)
_has_forward_mode = private('_C._is_fwd_grad_enabled')
# Recomputation hands saved tensors to hooks through these.
private('_C._functions.ConvolutionBackward0._raw_saved_input')
private('_C._FunctionBase._raw_saved_tensors')
private('_C._autograd.SavedTensor.register_hooks')


def is_in_backward() -> bool:
    """Whether this forward runs inside a backward, as activation checkpointing makes it do."""
    return _running_backward() != -1


def node_class(function: type[torch.autograd.Function]) -> Any:
    found = getattr(function, '_backward_cls', None)
    if found is None:
        missing_for_fusion.append('torch.autograd.Function._backward_cls')
    return found


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """``function.apply`` without its work for torch.func, which never gets this far.

    Its nodes then call ``backward`` without looking it up each time.
    """
    if node_class(function) is None:
        return function.apply
    node_class(function).apply = function.backward
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


_autograd = private('_C._autograd')
_SHOWS_HOOKS = hasattr(private('_C._autograd.SavedTensor'), 'unpack_hook')


def is_in_a_custom_function() -> bool:
    """Whether this is an ``autograd.Function``'s forward, which alone switches both modes off."""
    return not (torch.is_grad_enabled() or _has_forward_mode() or torch.is_inference_mode_enabled())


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


class Slot(NamedTuple):
    """A tensor that a node saves, and the node's two attributes for it."""

    name: str
    raw: str
    unpacked: str


def _saved_slots(kind: type) -> tuple[Slot, ...]:
    """Return the slots of a kind of node, the input's first."""
    if issubclass(kind, torch.autograd.function.BackwardCFunction):
        return ()
    names = [each.removeprefix('_raw_saved_') for each in dir(kind) if '_raw_saved_' in each]
    names.sort(key=lambda name: name not in ('input', 'self'))
    return tuple(Slot(name, f'_raw_saved_{name}', f'_saved_{name}') for name in names)


saved_slots: Callable[[type], tuple[Slot, ...]] = cache(_saved_slots)


@cache
def _argument_names(kind: Any) -> list[str]:
    saved = [name for name in dir(kind) if name.startswith('_saved_')]
    return [
        name for name in saved if not hasattr(kind, f'_raw{name}') and 'scalar_type' not in name
    ]


def saved_arguments(node: Any) -> dict[str, Any]:
    """Return, by keyword, the arguments of the node's operator that are no tensors."""
    names = _argument_names(node.__class__)
    return {name.removeprefix('_saved_'): getattr(node, name) for name in names} if names else {}


def peek(node: Any, slot: Slot) -> Any:
    """Return what a node saved, or None if it is overwritten, freed or in the care of hooks."""
    try:
        if _SHOWS_HOOKS:
            is_hooked = getattr(getattr(node, slot.raw), 'unpack_hook', True)
            return None if is_hooked else getattr(node, slot.unpacked)
        # Unpacking would make a checkpoint replay, which starts hooks.
        return None if slot in node.metadata else _refusing_new_hooks(getattr, node, slot.unpacked)
    except RuntimeError:
        return None


def replace_saved(node: Any, slot: Slot | int, pack: Callable, unpack: Callable) -> bool:
    """Hand one saved tensor to hooks, or return False. A number is a custom function's slot."""
    try:
        if isinstance(slot, int):
            node._raw_saved_tensors[slot].register_hooks(pack, unpack)
        else:
            getattr(node, slot.raw).register_hooks(pack, unpack)
            if not _SHOWS_HOOKS:
                node.metadata[slot] = True
    except RuntimeError:
        return False
    return True
