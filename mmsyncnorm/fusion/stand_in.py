"""What a fused norm returns until the model applies the activation.

The norm happens when it is called: its state is read, its sums are exchanged and its buffers move.
Before a plain activation it runs whole, with that activation. Before an add only the map waits.
A stand-in has the output's shape and none of its memory. On any use that was not foreseen, it
becomes the tensor that it stands for, and the norm learns again.
"""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from ..compat import (
    is_in_a_custom_function,
    never_compiled,
    replace_saved,
    saved_tensors_hooks,
    subclasses_ignored,
    untracked_alias,
    version_of,
)
from ..core import function as core
from ..core import ordering, recompute
from ..core.plan import Plan
from ..exchange.ranks import LayerExchange
from ..ops import State
from .steps import ADD, Move, Pattern, is_harmless, next_move, tensors_in, work_out
from .usage import Usage
from .watching import (
    NormOutput,
    Watched,
    give_up_as_residual,
    mark,
    may_add,
    modes_are_as_at,
    release,
)


def _cannot_serve(what: str) -> RuntimeError:
    return RuntimeError(
        f'{what}, which was not so in the steps that fusion learnt from. Do the same from the '
        'first step on, or put a forward hook on that norm, which keeps it unfused.'
    )


class FusedCall:
    """One call of a fused norm. Its stand-ins hold it, and it holds them only weakly.

    Args:
        recomputes: Whether the output gets a recipe, and ``verifier`` is that recipe's.
    """

    steps: tuple = ()
    is_done = False  # Whether the activation has been applied.
    residual: Tensor | None = None
    source: recompute.Recipe | None = None  # Of the residual.

    def __init__(
        self,
        usage: Usage,
        plan: Plan,
        x: Tensor,
        has_gradients: bool,
        recomputes: bool,
        verifier: recompute.Verifier | None,
    ) -> None:
        assert usage.pattern is not None
        self.usage, self.plan, self.x, self.x_version = usage, plan, x, version_of(x)
        self.pattern: Pattern = usage.pattern
        self.had_gradients, self.recomputes, self.verifier = has_gradients, recomputes, verifier
        self.stand_ins: list[weakref.ref] = []

    def start(self, state: State, exchange: LayerExchange | None) -> Tensor:
        """Run the norm, and return the first stand-in."""
        plan, pattern, x = self.plan, self.pattern, self.x
        self.state, self.exchange = state, exchange
        if pattern.adds:
            sums = None if exchange is None else plan.exchange_moments(x.detach(), exchange)
            self.coefficients = plan.passes.find_coefficients(plan.options, x, sums, state)
            if exchange is not None:
                ordering.wait(self)
            return self._stand_in(plan.blank.data, None)
        plain = None if pattern.is_in_place else plan.blank.data
        self.coefficients: Any = None
        earlier = None if plain is None else (plain, None)
        self.y = self._run(plan.with_activation(pattern.activation), None, None, earlier)
        if plain is None:  # The output is its own stand-in, and gets its memory back later.
            plain, self.y = self.y, self.y.data
            plain.data = plan.blank
        return self._stand_in(plain, None)

    def _stand_in(self, tensor: Tensor, head: Tensor | None) -> Tensor:
        """A part of a formula keeps the activation's input, ``head``, alive."""
        self.stand_ins.append(weakref.ref(tensor))
        return mark(tensor, StandIn, (self, len(self.steps), head))

    def _living(self, place: int) -> Any:
        tensor = self.stand_ins[place]() if place < len(self.stand_ins) else None
        is_there = type(tensor) is StandIn and tensor._origin[:2] == (self, place)
        return tensor if is_there else None

    def _run(self, plan: Plan, residual: Any, into: Tensor | None, earlier: Any) -> Tensor:
        x, state = self.x, self.state
        if not (
            self.had_gradients and (x.requires_grad or _any_needs_gradient(*state[:2], residual))
        ):
            if self.coefficients is None:
                y, self.coefficients = plan.forward(x, state, self.exchange, False)
            else:
                y = plan.passes.repeat(plan.options, x, self.coefficients, residual)
            if into is not None:
                into.data, y = y, into
            return y
        call = plan, state, self.exchange, None, None, self.coefficients, into, earlier
        y = core.apply(x, state[0], state[1], residual, call)
        if earlier is not None:
            y = y[0]
        node = y.grad_fn
        self.coefficients = node.record.coefficients
        if self.recomputes and (residual is None or self.source is not None):
            recipe = recompute.attach(y, x, self.source, self.verifier)
            if residual is not None:
                slot = core.OUTPUT_SLOT if plan.output_is_enough else core.RESIDUAL_SLOT
                recipe = recipe if plan.output_is_enough else self.source
                if recipe is not None and recipe.depth:
                    replace_saved(node, slot, recipe.pack, recompute.Recipe.unpack)
        return y

    def advance(self, function: Callable, args: tuple, kwargs: dict) -> Tensor | None:
        """Return the operation's result, or None if it is not the one that was foreseen."""
        if self.is_done or not modes_are_as_at(self.had_gradients):
            return None
        move, pattern = next_move(self, function, args, kwargs), self.pattern
        if move is None or move.step != pattern.steps[len(self.steps)]:
            return None
        if move.completes is not None:
            return self._activate(move.overwritten) if move.completes == pattern else None
        if move.step == ADD and not self._take_residual(move):
            return None
        self.steps += (move.step,)
        head = None if move.step == ADD else self._living(pattern.adds)
        return self._stand_in(
            self.plan.blank.data if move.overwritten is None else move.overwritten, head
        )

    def _take_residual(self, move: Move) -> bool:
        other = move.other
        if type(other) is StandIn:
            other._origin[0].settle(other)
        if not may_add(self.plan, self.x, move):
            return False
        if type(other) is Watched:
            give_up_as_residual(other, move.overwritten is other)
        if self.recomputes:
            self.source = recompute.source_of(other)
        if move.overwritten is other:
            self.residual, other.data = untracked_alias(other), self.plan.blank
        else:
            self.residual = other
        self.residual_version = version_of(self.residual)
        return True

    def _checked_residual(self) -> Tensor | None:
        residual = self.residual
        if version_of(self.x) != self.x_version or (
            residual is not None and version_of(residual) != self.residual_version
        ):
            self.usage.learn_again()
            raise _cannot_serve("A fused norm's input or residual was overwritten too early")
        return residual

    def _activate(self, overwritten: Tensor | None) -> Tensor:
        pattern = self.pattern
        if not pattern.adds:
            self.is_done, y, self.y = True, self.y, None  # type: ignore[assignment]
            if overwritten is None:
                return y
            release(overwritten)
            overwritten.data = y
            return overwritten
        plan, residual = self.plan.with_activation(pattern.activation), self._checked_residual()
        assert residual is not None
        self.is_done = True
        release(overwritten)
        if self.had_gradients and self.source is None and not plan.output_is_enough:
            residual = residual.clone()  # Backward needs it, and the model may overwrite it.
        plain, total = self._living(0), self._living(1)
        earlier = None if plain is None and total is None else (plain, total)
        return self._run(plan, plan.passes.conform(residual), overwritten, earlier)

    def stop_waiting(self) -> None:
        if not self.is_done:
            self.settle(None)

    def settle(self, used: Tensor | None) -> None:
        """Turn the stand-ins into the tensors that they stand for."""
        self.usage.learn_again()
        tensors = [self._living(place) for place in range(len(self.stand_ins))]
        head, was_done = int(self.pattern.adds), self.is_done
        if not was_done or (used is not None and used._origin[1] <= head):  # type: ignore[attr-defined]
            self._checked_residual()
        elif tensors[head] is None:
            raise _cannot_serve('A part of an activation is used after its input was overwritten')
        has_history = used is None or (used._origin[1] <= head and (was_done or not head))  # type: ignore[attr-defined]
        for tensor in tensors:
            release(tensor)
        self.is_done = True
        with ExitStack() as modes:
            modes.enter_context(torch.inference_mode(False))
            modes.enter_context(torch.set_grad_enabled(self.had_gradients))
            if saved_tensors_hooks():  # A checkpoint's replay will not come this way.
                modes.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, _same))
            self._fill(tensors, was_done)
        for tensor in tensors[: head + 1] if was_done else ():
            if tensor is not None and tensor.requires_grad:
                tensor.__class__ = Bypassed
        if not has_history and is_in_a_custom_function() and used.requires_grad:  # type: ignore[union-attr]
            raise _cannot_serve("A custom autograd function was given a fused norm's output")

    def _fill(self, tensors: list[Any], was_done: bool) -> None:
        plan, adds = self.plan, self.pattern.adds
        if adds and not was_done:  # There is no node yet.
            self.source = None
            plain = self._run(plan, None, tensors[0], None)
            if len(tensors) > 1 and tensors[1] is not None:
                _become(tensors[1], plain + self.residual)
        else:
            for tensor, residual in zip(tensors[: 1 + adds], (None, self.residual)):
                if tensor is not None:
                    added = None if residual is None else plan.passes.conform(residual.detach())
                    x = self.x.detach()
                    tensor.data = plan.passes.repeat(plan.options, x, self.coefficients, added)
            node = None if was_done or not self.pattern.is_in_place else tensors[0].grad_fn
            if self.had_gradients and node is not None:
                node.record, node.recipes = node.record._replace(plan=plan), None
        for place in range(1 + adds, len(tensors)):
            if tensors[place] is not None and tensors[adds] is not None:
                _become(tensors[place], work_out(self.steps[adds:place], tensors[adds]))


def _any_needs_gradient(*tensors: Tensor | None) -> bool:
    return any(tensor is not None and tensor.requires_grad for tensor in tensors)


def _same(tensor: Tensor) -> Tensor:
    return tensor


def _become(tensor: Tensor, value: Tensor) -> None:
    """Give a tensor another's values and place in the graph."""
    tensor.data = torch.empty_like(value) if value.requires_grad else value
    if value.requires_grad:
        tensor.copy_(value)


class StandIn(NormOutput):
    @classmethod
    @never_compiled
    def __torch_function__(
        cls, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        for operand in args[:2]:
            if type(operand) is cls:
                result = operand._origin[0].advance(function, args, kwargs)
                if result is not None:
                    return result
        if is_harmless(function, kwargs) and not is_in_a_custom_function():
            with subclasses_ignored():
                return function(*args, **kwargs)
        for tensor in tensors_in((args, kwargs)):
            if type(tensor) is cls:
                tensor._origin[0].settle(tensor)
        return function(*args, **kwargs)


_ASKS_FOR_ITS_GRADIENT = {torch.autograd.grad, Tensor.register_hook, Tensor.retain_grad}


class Bypassed(Tensor):
    """A stand-in that was used after its activation, whose gradient does not pass through it."""

    @classmethod
    @never_compiled
    def __torch_function__(
        cls, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _ASKS_FOR_ITS_GRADIENT or kwargs.get('inputs') is not None:
            raise _cannot_serve("The gradient of a fused norm's output is asked for")
        bypassed: list[Any] = [t for t in tensors_in((args, kwargs)) if type(t) is cls]
        for tensor in bypassed:
            tensor.__class__ = Tensor
        try:
            return function(*args, **kwargs)
        finally:
            for tensor in bypassed:
                tensor.__class__ = cls
