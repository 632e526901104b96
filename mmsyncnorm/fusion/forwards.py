"""What ``fuse`` puts in place of the forwards of blocks, of layer norms and of the model.

They are no hooks, since a hook takes ``nn.TransformerEncoderLayer`` off its fast path.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..compat.autograd import is_in_backward, saved_tensors_hooks
from ..compat.compiler import constant_when_compiling, is_compiling, is_transformed, never_compiled
from ..compat.hooks import GLOBAL_HOOKS, count_hooks_made, kinds_of_hooks
from ..compat.instance_forward import InstanceForward
from ..compat.private import missing_for_fusion
from ..compat.tensors import subclasses_ignored, tensors_in
from ..log import warn_once
from . import patterns, recompute
from .guard import Guard, Holds
from .recipes import WriteCheck
from .tracing import trace
from .values import Untraceable

MOST_TRACES = 16
_NOT_ONLY_TENSORS = -1


class Trace(NamedTuple):
    """A block's forward, for one state of the block and one number of arguments.

    Attributes:
        forward: None if nothing was fused.
        obstacle: Why the forward was not traced.
        left: By their paths in the block, why norms were not fused.
    """

    inputs: int
    holds: Holds
    forward: Callable | None = None
    code: str = ''
    obstacle: str | None = None
    left: dict[str, str] = {}


def _make_trace(block: nn.Module, count: int) -> Trace:
    guard = Guard()
    try:
        if count == _NOT_ONLY_TENSORS:
            raise Untraceable('it is given keywords, or more than tensors')
        if any(GLOBAL_HOOKS):
            raise Untraceable('a hook is registered for all modules')
        graph = trace(block, count, guard)
    except Untraceable as error:
        return Trace(count, guard.compile(), obstacle=str(error))
    norms = [node for node in graph.nodes if 'is_bypassable' in node.meta]
    outcomes = [(node.target, patterns.fuse_after(node, block)) for node in norms]
    left = {path: why for path, why in outcomes if why}
    if all(why for _, why in outcomes):
        return Trace(count, guard.compile(), left=left)
    code = graph.python_code('self')
    exec(compile(code.src, f'<fused {type(block).__name__}.forward>', 'exec'), code.globals)
    return Trace(count, guard.compile(), code.globals['forward'], code.src.strip(), None, left)


class BlockForward(InstanceForward):
    """Runs the trace that holds for the block as it is now, or else the block's own forward."""

    def __init__(self) -> None:
        super().__init__()
        self.traces: list[Trace] = []  # The one that was used last comes first.

    def __str__(self) -> str:
        """The source of the latest fused forward, or why there is none."""
        return ''.join(trace.code or trace.obstacle or '' for trace in self.traces[:1])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        block = self.module
        if not (is_compiling() or is_transformed() or missing_for_fusion):
            are_tensors = not kwargs and all(map(Tensor.__instancecheck__, args))
            forward = self._find(block, len(args) if are_tensors else _NOT_ONLY_TENSORS)
            if forward is not None:
                return forward(block, *args)
        return type(block).forward(block, *args, **kwargs)

    @never_compiled
    def _find(self, block: nn.Module, count: int) -> Callable | None:
        traces = self.traces
        # A checkpoint's replay must save what its forward saved, even if a hook has come or gone.
        if traces and traces[0].inputs == count and traces[0].holds(block, is_in_backward()):
            return traces[0].forward
        found = next((t for t in traces if t.inputs == count and t.holds(block, False)), None)
        if found is None and len(traces) >= MOST_TRACES:
            warn_once(f'A {type(block).__name__} runs unfused, since its attributes keep changing.')
            return None
        found = found or _make_trace(block, count)
        traces[:] = found, *(each for each in traces if each is not found)
        return found.forward


def _builds_a_plain_graph() -> bool:
    is_plain = not (is_compiling() or missing_for_fusion or is_transformed())
    return is_plain and torch.is_grad_enabled() and not saved_tensors_hooks()


class LayerNormForward(InstanceForward):
    """Lets the output of a layer norm or an RMS norm be made again."""

    def __init__(self) -> None:
        super().__init__()
        self.check = WriteCheck(drops=True)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        y = self.run_wrapped(args, kwargs)
        if _builds_a_plain_graph() and isinstance(y, Tensor):
            recompute.note_layer_norm(y, self.module.eps, self.check)
        return y


@constant_when_compiling
def _report_compilation() -> bool:
    warn_once('A compiled model ignores fuse(): its activations and adds are left to the compiler.')
    return True


class ModelForward(InstanceForward):
    """Does for the last layers what no later norm will, and calls ``report`` after one forward."""

    hooks_made, hooks = -1, ()

    def __init__(self, recomputes: bool, report: Callable | None = None) -> None:
        super().__init__(recomputes)
        self.check, self.reports = WriteCheck(drops=recomputes), iter([report])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() and _report_compilation():
            return self.run_wrapped(args, kwargs)
        self._begin()
        output = self.run_uncompiled(args, kwargs)
        self._end(output)
        return output

    def run_uncompiled(self, args: tuple, kwargs: dict) -> Any:
        return self.run_wrapped(args, kwargs)

    @never_compiled
    def _begin(self) -> None:
        """A new kind of hook may write where autograd does not see it, so layers check again."""
        if self.hooks_made != count_hooks_made():
            hooks = kinds_of_hooks(self.module.modules())
            WriteCheck.alarms += hooks != self.hooks
            self.hooks_made, self.hooks = count_hooks_made(), hooks

    @never_compiled
    def _end(self, output: Any) -> None:
        self.drop_before(output)
        if not is_transformed() and (report := next(self.reports, None)):  # In one replica only.
            report(self.module)

    def drop_before(self, output: Any) -> None:
        if _builds_a_plain_graph() and self.check.count_call():
            with subclasses_ignored():
                recompute.drop_upstream([y.grad_fn for y in tensors_in(output)], self.check)
