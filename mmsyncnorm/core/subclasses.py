"""Shows a layer to a tensor subclass as one operation, whose result it wraps as any other."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from ..compat.tensors import base_of, is_wrapper, subclasses_ignored


def have_plain_memory(*operands: Any) -> bool:
    return all(x is None or (isinstance(x, Tensor) and not is_wrapper(x)) for x in operands)


def norm_layer(x: Tensor, residual: Tensor | None, run: Callable) -> Tensor:
    """One function for all calls, since MONAI keeps every function that it has seen."""
    return run(x, residual)


def as_one_operation(x: Tensor, residual: Tensor | None, normalize: Callable) -> Tensor:
    """``normalize`` gets both as plain tensors, and the subclass gives its result the metadata."""
    own: Any = None

    def run(*operands: Any) -> Tensor:
        nonlocal own
        own = normalize(*[each if each is None else each.as_subclass(Tensor) for each in operands])
        return own

    if not has_torch_function((x, residual)):
        return run(x, residual)
    wrapped = handle_torch_function(norm_layer, (x, residual), x, residual, run)
    with subclasses_ignored():
        if not (isinstance(wrapped, Tensor) and base_of(wrapped) is own and wrapped.is_set_to(own)):
            return wrapped
    # The wrapper is a view, on which an operation in place would hide what it saves.
    own.__class__ = type(wrapped)
    vars(own).update(vars(wrapped))
    return own
