"""A recipe stands for a tensor that autograd has saved, and makes it again in backward.

Autograd checks no versions of a tensor that it no longer holds, so the checks are ours.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..compat.autograd import is_in_backward, replace_saved
from ..compat.compiler import never_compiled
from ..compat.devices import is_capturing
from ..compat.tensors import dispatch_modes_ignored, version_counter_of, version_of
from ..core.inversion import Inversion
from ..host_copy import host_reads_allowed
from ..log import warn_once

STEPS_BETWEEN_COMPARISONS = 100
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


class OverwrittenError(RuntimeError):
    def __init__(self, tensor: Tensor, version: int) -> None:
        super().__init__(
            'One of the variables needed for gradient computation has been modified by an inplace '
            f'operation: a tensor of shape {tuple(tensor.shape)} is at version '
            f'{version_of(tensor)}, not {version}. Make that operation out of place.'
        )


class WriteCheck:
    """In some steps, a layer compares its remade tensors with the real ones.

    A write through ``.data`` or NumPy leaves no other trace. A step ends with a backward. A layer
    that ``drops`` nothing makes recipes only to compare.
    """

    alarms = 0  # Of all fused models. After one, each layer compares in that step and the next.
    steps, next_comparison, backward_passes = 0, 1, -1
    is_due, has_differed = True, False

    def __init__(self, drops: bool) -> None:
        self.drops, self.alarms_seen = drops, WriteCheck.alarms

    def count_call(self) -> bool:
        """Return whether this call needs recipes."""
        if self.backward_passes != Inversion.backward_passes:
            self.backward_passes, self.steps = Inversion.backward_passes, self.steps + 1
            self.is_due = self.steps >= self.next_comparison
            self.next_comparison += self.is_due * STEPS_BETWEEN_COMPARISONS
        if self.alarms_seen != WriteCheck.alarms:
            self.alarms_seen, self.is_due = WriteCheck.alarms, True
            self.next_comparison = self.steps + 1
        return self.drops or self.is_due

    def confirms(self, recipe: 'Recipe', tensor: Tensor) -> bool:
        if self.has_differed or not self.is_due or is_capturing(tensor):
            return not self.has_differed
        bits = _BITS.get(tensor.element_size(), torch.int64)  # So that NaN equals NaN.
        try:
            with torch.no_grad(), dispatch_modes_ignored(), host_reads_allowed(tensor.device):
                self.has_differed = not recipe.make().view(bits).equal(tensor.view(bits))
        except OverwrittenError:  # An error only if backward comes.
            return False
        WriteCheck.alarms += self.has_differed  # Another layer may take over the written tensor.
        if self.has_differed and self.steps > 1:
            warn_once(
                "A norm's output is now written where autograd does not see it, as through .data "
                f'or NumPy, so it is kept from now on. Up to {STEPS_BETWEEN_COMPARISONS} earlier '
                'steps had the gradients of the unwritten values.'
            )
        return not self.has_differed


class Recipe:
    """Makes a tensor from those of its sources, once, and holds it while other users are to come.

    Attributes:
        depth: How many norms and kept tensors it takes to make. A kept one itself has 0.
        counter: Shares the version counter of the norm's output that this starts from.
        version: Where that counter stands if each operation since then was in place.
        layout: The tensor's strides, type and device, where the function may give others.
    """

    depth: int
    sources: Sequence['Recipe'] = ()
    made: Tensor | None = None
    counter: Tensor | None = None
    layout: tuple | None = None
    users, version = 0, 1

    def __init__(self, function: Callable, *sources: 'Recipe', depth: int = 0) -> None:
        self.function, self.sources, self.depth = function, sources, depth or sources[0].depth
        self.check: WriteCheck = sources[0].check

    def writes(self) -> int:
        return 0 if self.counter is None else version_of(self.counter)

    def explains(self, version: int) -> bool:
        """Whether the recorded operations account for all writes, unlike one under ``no_grad``."""
        writes = self.writes()
        return writes == version == self.version or writes + version < self.version

    def compute(self, *operands: Tensor) -> Tensor:
        y, layout = self.function(*operands), self.layout
        if layout is None or layout == (y.stride(), y.dtype, y.device):
            return y
        return torch.empty_strided(y.shape, layout[0], dtype=layout[1], device=layout[2]).copy_(y)

    def make(self) -> Tensor:
        return self.compute(*map(Recipe.make, self.sources))

    @never_compiled
    def unpack(self) -> Tensor:
        made = self.made
        if made is None:
            if torch.is_grad_enabled():
                with torch.no_grad():
                    return self.unpack()
            made = self.compute(*map(Recipe.unpack, self.sources))
        self.users -= 1
        self.made = made if self.users > 0 and self.depth else None
        return made

    def add_user(self) -> None:
        self.users += 1
        for source in self.sources if self.users == 1 else ():
            source.add_user()

    def take_over(self, node: Any, slot: Any) -> bool:
        """Stand for the tensor that a node has saved, unless another does."""
        is_taken = self.check.drops and replace_saved(node, slot, lambda _: self, Recipe.unpack)
        if is_taken:
            self.add_user()
        return is_taken


class Kept(Recipe):
    """A tensor that autograd holds anyway."""

    depth = 0

    def __init__(self, tensor: Tensor, check: WriteCheck) -> None:
        self.counter, self.version, self.check = tensor, version_of(tensor), check

    def compute(self, *_: Tensor) -> Any:
        if self.writes() != self.version:
            raise OverwrittenError(self.counter, self.version)  # type: ignore[arg-type]
        Inversion.backward_passes += is_in_backward()  # A transformer may have no layer of ours.
        return self.counter


class FromNorm(Recipe):
    def __init__(self, y: Tensor, record: Any, x: Tensor, residual: Any, check: WriteCheck) -> None:
        self.record, self.x, self.x_version, self.check = record, x, version_of(x), check
        self.counter, self.version, self.depth = version_counter_of(y), version_of(y), 1
        if residual is not None:
            self.sources, self.depth = (residual,), 1 + residual.depth

    def compute(self, *residual: Tensor) -> Tensor:
        if version_of(self.x) != self.x_version:
            raise OverwrittenError(self.x, self.x_version)
        plan = self.record.plan
        x, added = plan.passes.conform(self.x), plan.passes.conform(*residual) if residual else None
        return plan.passes.repeat(plan.options, x, self.record.coefficients, added)
