"""The one computation behind every batch, instance and group layer."""

import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function

from ..compat.compiler import (
    is_compiling,
    is_dynamo_compiling,
    is_exporting,
    is_transformed,
    is_under_torch_func,
)
from ..compat.tensors import is_wrapper
from ..log import warn_once
from ..ops import State
from . import compiled, custom_operators, function, torch_operators
from .checks import check_input, check_state
from .plan import Norm, begin
from .subclasses import as_one_operation

PLAIN_TYPES = frozenset({Tensor, nn.Parameter, type(None)})


@custom_operators.entry_point
def normalize(x: Tensor, state: State, norm: Norm) -> Tensor:
    """Return ``activation(xhat * weight + bias)``."""
    if is_dynamo_compiling() or type(x) is not Tensor or x.is_meta or is_transformed():
        is_subclass = not is_compiling() and type(x) is not Tensor and isinstance(x, Tensor)
        if is_subclass and not is_wrapper(x):
            return as_one_operation(x, None, lambda x, _: normalize(x, state, norm))
        return normalize_in_operators(x, state, norm)
    if not PLAIN_TYPES.issuperset(map(type, state)) and _must_see_operators(state):
        return normalize_in_operators(x, state, norm)
    x, plan, state, exchange = begin(x, state, norm)
    return function.apply_plan(x, plan, state, exchange, norm.inversion)


def _must_see_operators(state: State) -> bool:
    """Whether a parameter's class acts on torch's functions, as for per-sample gradients."""
    tensors = [t for t in state if type(t) not in PLAIN_TYPES and isinstance(t, Tensor)]
    return has_torch_function(tensors) or any(map(is_wrapper, tensors))


def normalize_in_operators(x: Tensor, state: State, norm: Norm) -> Tensor:
    """For compilers, tracers and tensors with no plain memory."""
    check_input(x)
    description = norm.describe(x, state)
    options, state = description.options, description.select(state)
    sync_group = norm.sync_group if description.is_synchronised else None
    # In a trace each comparison of sizes would warn, and a subclass may refuse our questions.
    if not torch.jit.is_tracing() and (is_compiling() or not _must_see_operators(state)):
        check_state(x, state, options)
    if is_compiling():
        if sync_group is None or not compiled.has_other_ranks(sync_group):
            if is_exporting() or is_under_torch_func():
                return torch_operators.normalize(x, state, description)
            return compiled.normalize_alone(x, state, description)
        if not custom_operators.IS_AVAILABLE:
            return normalize(x, state, norm)  # The graph breaks here.
    elif x.is_meta:
        return torch_operators.normalize(x, state, description)
    elif sync_group is None or sync_group.exchange() is None:
        warn_once(
            'torch.func, forward-mode autograd, tracers and parameters of a tensor subclass run '
            "torch's own norm kernels."
        )
        return torch_operators.normalize(x, state, description)
    elif is_transformed() or not custom_operators.IS_AVAILABLE:
        raise torch_operators.across_ranks_error()
    return compiled.normalize_across_ranks(x, state, options, sync_group.group_key)
