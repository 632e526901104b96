"""The core in torch's own norm operators, for exporters and for whatever has no plain memory."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad

from ..ops.options import CUMULATIVE, Options, State
from ..ops.reference import activate

_C = torch._C


def is_transformed() -> bool:
    """Whether ``torch.func``, forward-mode autograd or ``jit.trace`` must see every operation."""
    return (
        _C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _C._get_tracing_state() is not None
    )


def is_needed(x: Tensor) -> bool:
    """Whether ``x`` is transformed, meta, fake, a wrapper or no tensor, or ``make_fx`` records."""
    if type(x) is not Tensor and (
        not isinstance(x, Tensor) or _C._dispatch_keys(x).has(_C.DispatchKey.Python)
    ):
        return True
    if x.is_meta or is_transformed():
        return True
    if not _C._len_torch_dispatch_stack():
        return False
    from torch.fx.experimental.proxy_tensor import get_innermost_proxy_mode

    return get_innermost_proxy_mode() is not None


def across_ranks_error() -> RuntimeError:
    return RuntimeError(
        'torch.func, forward-mode autograd and tracers cannot follow statistics across ranks. Put '
        'the layer in eval mode, or give it a process group of one rank.'
    )


def normalize(x: Tensor, state: State, options: Options, residual: Tensor | None) -> Tensor:
    weight, bias, running_mean, running_var, batches = state
    momentum = options.momentum
    if batches is not None:
        batches.add_(1)
    if momentum == CUMULATIVE:
        momentum = 0.0 if batches is None or x.is_meta else 1 / float(batches)
    if options.pooled_channels > 1:
        y = F.group_norm(x, x.size(1) // options.pooled_channels, weight, bias, options.eps)
    else:
        function = F.instance_norm if options.per_sample else F.batch_norm
        own = options.batch_statistics
        y = function(x, running_mean, running_var, weight, bias, own, momentum, options.eps)
    return activate(options, y if residual is None else y + residual)
