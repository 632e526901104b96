"""One call of a norm in a fused model, alone or with the add and the activation that follow it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import core
from ..activations import ACTIVATIONS
from ..compat.autograd import saved_tensors_hooks
from ..compat.compiler import is_transformed
from ..compat.private import missing_for_fusion
from ..core.function import apply_plan
from ..core.plan import begin
from ..core.subclasses import as_one_operation, have_plain_memory
from ..log import warn_once
from ..ops import State
from . import recompute
from .recipes import WriteCheck


class Pattern(NamedTuple):
    """What follows a norm. ``activation`` is as ``Plan.with_activation`` takes it."""

    activation: tuple[int, float, bool]
    add: Callable[[Tensor, Tensor], Tensor] | None = None
    residual_is_first: bool = False

    def __str__(self) -> str:
        return 'add + ' * bool(self.add) + ACTIVATIONS[self.activation[0]].name

    def fits(self, x: Tensor, residual: Tensor) -> bool:
        """Whether the sum is like the norm's output. A sum takes its first term's layout."""
        kinds = [(each.shape, each.dtype, each.device, each.layout) for each in (x, residual)]
        return kinds[0] == kinds[1] and (
            not self.residual_is_first or x.stride() == residual.stride()
        )

    def apply(self, y: Tensor, residual: Any) -> Tensor:
        """Do it with torch's operators, where the kernels cannot."""
        if self.add is not None:
            y = self.add(residual, y) if self.residual_is_first else self.add(y, residual)
        return ACTIVATIONS[self.activation[0]].function(y, self.activation[1])


def is_fused(module: nn.Module) -> bool:
    return isinstance(getattr(module, 'fusion', None), NormFusion)


class NormFusion:
    """One layer's part in fusion. A copy or a pickle starts afresh.

    Attributes:
        latest: What its last call fused, or why that could not. None if its block knows why.
    """

    latest: Pattern | str | None = 'it has not run'

    def __init__(self, recomputes: bool) -> None:
        self.recomputes, self.check = recomputes, WriteCheck(drops=recomputes)

    def __reduce__(self) -> tuple:
        return NormFusion, (self.recomputes,)

    def normalize(self, layer: Any, state: State, pattern: Any, x: Tensor, residual: Any) -> Tensor:
        is_plain = type(x) is Tensor and (residual is None or type(residual) is Tensor)
        if not is_plain and have_plain_memory(x, residual):
            return as_one_operation(x, residual, partial(self.normalize, layer, state, pattern))
        is_plain = is_plain and core.PLAIN_TYPES.issuperset(map(type, state))
        if not is_plain or x.is_meta or is_transformed() or missing_for_fusion:
            self.latest = 'torch must see its operators'
            for name in missing_for_fusion[:1]:
                warn_once(f'Norms run unfused, and save no memory, since this torch has no {name}.')
            y = core.normalize(x, state, layer)
            return y if pattern is None else pattern.apply(y, residual)

        x, plan, state, exchange = begin(x, state, layer)
        check, added, source = self.check, None, None
        latest = None if plan.options.activation or check.has_differed else pattern
        if latest and residual is not None:
            if plan.passes.matches(residual) or pattern.fits(x, residual):
                added = plan.passes.arrange(residual)
            else:
                latest = 'the add after it broadcasts, or changes the type or layout'
        self.latest, inversion = latest, None
        if type(latest) is Pattern:
            plan, pattern = plan.with_activation(pattern.activation), None
        elif not self.recomputes:
            inversion = layer.inversion

        has_gradients = torch.is_grad_enabled()
        # Saved-tensor hooks, as of a checkpoint, decide for themselves what is kept.
        has_recipes = has_gradients and check.count_call() and not saved_tensors_hooks()
        if has_recipes:
            recompute.drop_before(x, check)
            source = None if added is None else recompute.source_of(added, check)
        if added is not None and has_gradients and not plan.output_is_enough:
            # Backward needs the residual, and the model may overwrite it.
            added = added if source and self.recomputes else added.clone()
        y = apply_plan(x, plan, state, exchange, inversion, added)
        if has_recipes and (added is None or source):
            recompute.attach(y, x, source, check)
        return y if pattern is None else pattern.apply(y, residual)
