"""The forward and backward graphs of one call, and the node that stands for them in autograd.

Tensors are copied into the pool and out of it, so a replay overwrites nothing that anyone holds.
All that stays there between two graphs is what a forward saves for its backward.
"""

import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..compat.autograd import direct_apply
from ..compat.compiler import never_compiled
from ..compat.graphs import copies_of, copy_each, without_ownership
from ..compat.tensors import untracked_alias, version_of
from ..core import second_order
from ..log import warn_once
from .cuda import Pool
from .part import Part, Signature, Snapshot, gradients_of, preserving_state
from .pytree import unflatten
from .ranks import Ranks


def _places_of(tensors: Sequence[Tensor | None]) -> list[Any]:
    return [None if tensor is None else without_ownership(tensor) for tensor in tensors]


def _fill(places: Sequence[Tensor | None], tensors: Sequence[Any]) -> None:
    pairs = [(place, tensor) for place, tensor in zip(places, tensors) if place is not None]
    if pairs:
        copy_each(*zip(*pairs))


def _handle_of(y: Tensor) -> Tensor:
    """Return what stands at the same place in autograd's graph, and holds none of its memory."""
    handle = untracked_alias(y)
    handle.data = y.new_empty(()).expand_as(y)
    return handle


class CapturedStep:
    """One step's calls. Their graphs ran forward in this order, and backward in reverse.

    Attributes:
        waiting: By position, the nodes whose saved tensors are in the pool.
    """

    def __init__(self, pool: Pool, ranks: Ranks) -> None:
        self.pool, self.ranks = pool, ranks
        self.calls: list[GraphedCall] = []
        self.waiting: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def find(self, part: Part, signature: Signature, start: int) -> 'GraphedCall | None':
        for graphed in self.calls[start:]:
            if graphed.part is part and graphed.signature == signature:
                return graphed
        return None


class GraphedCall:
    """One call's two graphs, and the places in the pool that they read and write.

    Args:
        is_reached: For each input and then each parameter, whether autograd leads to it.
    """

    structure: Hashable
    backward: int | None = None  # The graph's number in the pool.
    has_grad_output: list[bool] | None = None

    def __init__(
        self, captured: CapturedStep, part: Part, signature: Signature, is_reached: list[bool]
    ) -> None:
        self.captured, self.position = captured, len(captured.calls)
        self.part, self.signature, self.is_reached = part, signature, is_reached
        # Other parts may be replayed on some ranks only.
        self.number_on_all_ranks = sum(each.part.effects.exchanges for each in captured.calls)
        count = len(signature.tensors)
        self.parameters = [p for p, wanted in zip(part.parameters, is_reached[count:]) if wanted]

    def capture_forward(self, samples: list[Tensor], held: int) -> None:
        """``held`` is the bytes that all calls of the step keep for their backward."""
        with self.captured.pool.capture(self.part.name) as self.forward:
            self.captured.pool.reserve(held)
            inputs = [torch.empty_like(x).requires_grad_(x.requires_grad) for x in samples]
            self.structure, outputs, leaves = self.part.run_detached(self.signature, inputs)
            self.handles = [_handle_of(y) if y.requires_grad else None for y in outputs]
        self.inputs, self.outputs = _places_of(inputs), _places_of(outputs)
        for place in self.part.effects.unread_inputs:  # A head takes all levels, and may use one.
            if place < len(inputs) and not self.is_reached[place]:
                self.inputs[place] = None
        self.is_constant = [not y.requires_grad for y in outputs]
        self.leaves = [t for t, wanted in zip(leaves, self.is_reached) if wanted]

    def capture_backward(self, samples: list[Tensor | None]) -> None:
        """Afterwards this call keeps none of the pool from the next capture."""
        handles, leaves = self.handles, self.leaves
        del self.handles, self.leaves
        if any(dy is not None for dy in samples):
            with self.captured.pool.capture(f'The backward of {self.part.name}') as self.backward:
                grad_outputs = [None if dy is None else torch.empty_like(dy) for dy in samples]
                gradients = gradients_of(handles, grad_outputs, leaves, False)  # type: ignore[arg-type]
            self.grad_outputs, self.gradients = _places_of(grad_outputs), _places_of(gradients)
            self.has_grad_output = [dy is not None for dy in grad_outputs]

    def replay_forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        _fill(self.inputs, inputs)
        self.captured.pool.graphs[self.forward].replay()
        return copies_of(self.outputs)

    def replay_backward(self, grad_outputs: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Return the gradients of the reached inputs and parameters."""
        assert self.backward is not None
        _fill(self.grad_outputs, grad_outputs)
        self.captured.pool.graphs[self.backward].replay()
        copies = iter(copies_of([each for each in self.gradients if each is not None]))
        return [None if each is None else next(copies) for each in self.gradients]

    def apply(self, inputs: list[Tensor]) -> Any:
        reached = [x for x, wanted in zip(inputs, self.is_reached) if wanted]
        return unflatten(self.structure, _apply(self, inputs, *reached, *self.parameters))


class Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graphed: GraphedCall, inputs: list[Tensor], *_: Tensor) -> Any:
        part = graphed.part
        ctx.graphed, ctx.versions = graphed, list(map(version_of, graphed.parameters))
        ctx.before = Snapshot(
            part.effects.written_tensors, part.device if part.effects.draws else None
        )
        outputs = graphed.replay_forward(inputs)
        ctx.save_for_backward(*inputs)  # In case the graph cannot serve the backward that comes.
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*[y for y, no in zip(outputs, graphed.is_constant) if no])
        if graphed.backward is not None:
            graphed.captured.waiting[graphed.position] = ctx
        return tuple(outputs)

    @staticmethod
    @never_compiled
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        graphed: GraphedCall = ctx.graphed
        captured, position, part = graphed.captured, graphed.position, graphed.part
        if list(map(version_of, graphed.parameters)) != ctx.versions:
            raise RuntimeError(
                f'A parameter of {part.name} has been modified by an inplace operation since its '
                "forward. Run backward before the optimiser's step."
            )
        is_intact = captured.waiting.get(position) is ctx
        if is_intact:
            del captured.waiting[position]
        given = [dy for dy in grad_outputs if dy is not None]
        if not given:
            return (None,) * len(ctx.needs_input_grad)
        is_as_captured = graphed.has_grad_output == [dy is not None for dy in grad_outputs]
        replays = is_intact and is_as_captured and not any(map(second_order.is_needed, given))
        if part.effects.exchanges:
            replays = captured.ranks.all(replays)
        if not replays:
            return None, None, *_run_again(ctx, grad_outputs)
        for later in [each for each in captured.waiting if each > position]:
            captured.waiting.pop(later, None)  # This graph may overwrite what they saved.
        return None, None, *graphed.replay_backward(grad_outputs)


_apply: Any = direct_apply(Replayed)


def _run_again(ctx: Any, grad_outputs: Sequence[Tensor | None]) -> list[Tensor | None]:
    """As a checkpoint does, repeat the forward eagerly and differentiate that."""
    graphed: GraphedCall = ctx.graphed
    part, create_graph = graphed.part, torch.is_grad_enabled()
    if not part.guard.holds():
        raise RuntimeError(
            f'{part.name} has changed between its forward and a backward that its graph cannot '
            'serve. Change it after that backward, or set graphs=False.'
        )
    warn_once(
        f'{part.name} runs its forward again without a graph, for a backward that is repeated, '
        'differentiated, or not that of the captured step.'
    )
    with preserving_state([part]), torch.enable_grad():
        ctx.before.restore()
        leaves = [t.view_as(t) for t in (*ctx.saved_tensors, *part.parameters)]
        count = len(graphed.inputs)
        _, outputs = part.run(graphed.signature, leaves[:count], leaves[count:])
        reached = [t for t, wanted in zip(leaves, graphed.is_reached) if wanted]
        return gradients_of(outputs, grad_outputs, reached, create_graph)
