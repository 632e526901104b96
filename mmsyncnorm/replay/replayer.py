"""Stands for a model's forward, and decides what each training step does.

The first step warms up. The next two are traced, the fourth gives sample inputs, and the fifth
begins with their capture. All ranks go through these states together.
"""

import atexit
import weakref
from collections.abc import Callable, Hashable
from enum import IntEnum, auto
from functools import partial
from typing import Any, NoReturn

import torch
from mmengine.logging import print_log
from torch import nn

from ..compat.autograd import is_in_backward
from ..compat.compiler import is_transformed, never_compiled
from ..compat.graphs import autocast_now, call_before_groups_end, is_compiled
from ..compat.hooks import GLOBAL_HOOKS
from ..compat.instance_forward import forwards_on
from ..compat.private import missing_for_fusion
from ..compat.tensors import tensors_in
from ..fusion.forwards import ModelForward
from ..log import warn_once
from . import cuda
from .capture import capture_and_check
from .graphed import CapturedStep
from .part import ForwardPatch, Part
from .partition import Partitioner
from .ranks import Ranks, synchronises_all_ranks
from .step import Step, report_eager

MOST_SHAPES = 16
# Graphs that are dropped sooner have not paid, so the wait before the next capture doubles.
STEPS_THAT_PAY, LONGEST_WAIT = 50, 1000
_MOST_KEYS = 1024
_with_graphs: 'weakref.WeakSet[GraphedForward]' = weakref.WeakSet()


class State(IntEnum):
    """If one rank is in one of the last two, all ranks start again at their next step."""

    WARMING_UP = auto()  # Steps run eagerly until the wait is over.
    TRACING = auto()
    GRAPHING = auto()  # The parts are known. Each input shape is sampled, captured and replayed.
    RELEASED = auto()  # The graphs are gone, and the parts still hold.
    STALE = auto()  # The model has changed, and must be traced again.


class GraphedForward(ModelForward):
    """The forward of a model with ``graphs=True``.

    Attributes:
        captured_steps: By key, which is the shapes of the model's inputs on all ranks. A shape's
            first step has the key None, which so serves inputs that never repeat.
        last_calls: By key, the calls of the last step.
        sampled: The latest step that gave sample inputs.
    """

    state = State.WARMING_UP
    partitioner: Partitioner | None = None
    parts: list[Part] | None = None
    pool: cuda.Pool | None = None
    step: Step | None = None
    sampled: Step | None = None
    is_running = False  # For a model that calls itself.
    steps_to_wait, last_wait, steps_since_restart, largest_size = 1, 0, STEPS_THAT_PAY, 0

    def __init__(self, recomputes: bool, report: Callable | None = None) -> None:
        super().__init__(recomputes, report)
        self.ranks = Ranks(False)
        self.captured_steps: dict[Hashable, CapturedStep] = {}
        self.last_calls: dict[Hashable, set[Hashable]] = {}
        self.patches: list[ForwardPatch] = []

    @property
    def device(self) -> torch.device:
        return next(self.module.parameters(), torch.empty(0)).device

    def for_replica(self, replica: nn.Module) -> NoReturn:
        raise RuntimeError('graphs=True cannot serve DataParallel. Use DDP, or graphs=False.')

    @never_compiled
    def run_uncompiled(self, args: tuple, kwargs: dict) -> Any:
        has_gradients = torch.is_grad_enabled()
        if not (has_gradients or self.module.training):
            self.release()
        if self.is_running or not has_gradients or is_in_backward() or is_transformed():
            return self.run_wrapped(args, kwargs)
        if self.parts is None and (obstacle := self._obstacle()):
            report_eager(obstacle)
            return self.run_wrapped(args, kwargs)
        self.is_running = True
        try:
            key = self._begin_step((args, kwargs))
            if self.state is State.TRACING:
                return self._trace(key, args, kwargs)
            if self.state is State.GRAPHING:
                return self._run_parts(key, args, kwargs)
            return self.run_wrapped(args, kwargs)
        finally:
            self.is_running = False

    def _obstacle(self) -> str | None:
        if missing_for_fusion:
            return f'this torch has no {missing_for_fusion[0]}'
        obstacle = cuda.obstacle_on(self.device)
        if obstacle is None and any(map(is_compiled, self.module.modules())):
            return 'a part of the model is compiled'
        return obstacle

    def _begin_step(self, arguments: Any) -> Hashable:
        """Bring all ranks to the same state, and return the step's key."""
        ranks = Ranks(synchronises_all_ranks(self.module.modules()))
        if ranks.are_all != self.ranks.are_all and self.partitioner is not None:
            self.state = State.STALE
        self.ranks, partitioner, sampled = ranks, self.partitioner, self.sampled
        shapes = [(x.shape, x.dtype) for x in tensors_in(arguments)]
        states, waits, traced, fingerprints, key = ranks.compare(
            self.state,
            self._next_wait(),
            partitioner is not None and len(partitioner.traces) == 2,
            0 if sampled is None or self._is_busy() else sampled.fingerprint(),
            hash((*shapes, autocast_now(cuda.DEVICE_TYPE))),
        )
        if max(states) >= State.RELEASED:
            self._restart(State(max(states)), max(waits))
        elif partitioner and self.state is State.TRACING and all(traced):
            partitioner.find_obstacles()
            self._choose_parts(partitioner)
        elif partitioner and sampled and all(fingerprints) and len(set(fingerprints)) == 1:
            self._capture(partitioner, sampled)
        if self.steps_to_wait:
            self.steps_to_wait -= 1
        else:
            self.state = State.TRACING if self.parts is None else State.GRAPHING
        self.steps_since_restart += 1
        if key in self.last_calls or key in self.captured_steps:
            return key
        if len(self.last_calls) >= _MOST_KEYS:
            self.last_calls.clear()
        self.last_calls[key] = set()
        return None

    def _next_wait(self) -> int:
        has_paid = self.steps_since_restart >= self.last_wait + STEPS_THAT_PAY
        return 0 if has_paid else min(2 * self.last_wait + 1, LONGEST_WAIT)

    def _restart(self, reason: State, wait: int) -> None:
        self.release()
        self.state, self.steps_since_restart = State.WARMING_UP, 0
        self.steps_to_wait = self.last_wait = wait
        if reason is State.STALE:
            self.partitioner = self.parts = None
            self.steps_to_wait = max(wait, 1)  # A changed model may fill a cache in its first step.
            self.last_calls.clear()

    def _trace(self, key: Hashable, args: tuple, kwargs: dict) -> Any:
        if self.partitioner is None:
            self.partitioner = Partitioner(self.module, self.__wrapped__, self.device, self.ranks)
        result = self.partitioner.trace(args, kwargs)
        calls = self.partitioner.traces[-1].calls
        self.last_calls[key] = {(path, call.signature) for path in calls for call in calls[path]}
        return result

    def _choose_parts(self, partitioner: Partitioner) -> None:
        self.parts = partitioner.parts(self.drop_before)
        inner = [part for part in self.parts if part.path]
        inside: list[list[ForwardPatch]] = [[] for _ in inner]
        self.patches = [
            ForwardPatch(part.module, partial(self._call_part, part, patches))
            for part, patches in zip(inner, inside)
        ]
        for part, patches in zip(inner, inside):
            modules = set(part.module.modules())
            patches += [each for each in self.patches if each.module in modules]
        print_log(partitioner.report(), 'current')

    def _is_busy(self) -> bool:
        """Whether the pool holds tensors for a backward that is still to come."""
        return any(captured.waiting for captured in self.captured_steps.values())

    def _capture(self, partitioner: Partitioner, sampled: Step) -> None:
        self.sampled, samples = None, sampled.samples
        # A pool that begins with the largest shape has room for the others in its blocks.
        size = sum(x.numel() for sample in samples for x in sample.inputs)
        if not self.ranks.all(size <= self.largest_size):
            self._drop_graphs()
        self.largest_size = max(size, self.largest_size)
        if self.pool is None:
            self.pool = cuda.Pool(self.device)
            _with_graphs.add(self)
            if self.ranks.are_all:
                call_before_groups_end(_end_all_graphs)
        captured = CapturedStep(self.pool, self.ranks)
        obstacles = capture_and_check(captured, samples)
        for sample in samples:
            sample.forget()
        if obstacles:
            self._drop_graphs()
            partitioner.obstacles |= obstacles
            self.last_calls.clear()  # They lack the parts that take over.
            self._choose_parts(partitioner)
        elif captured.calls:
            self.captured_steps[sampled.key] = captured
        cuda.free_cached_memory()

    def _plan_step(self, key: Hashable) -> Step:
        step, is_busy = Step(key, self.ranks), self._is_busy()
        step.was_captured = key in self.captured_steps
        if any(GLOBAL_HOOKS):
            report_eager('a hook is registered for all modules')
        elif step.was_captured:
            step.captured = None if is_busy else self.captured_steps[key]
        elif len(self.captured_steps) < MOST_SHAPES:
            step.earlier_calls = self.last_calls.get(key, set())
        else:
            report_eager(f'only {MOST_SHAPES} input shapes get graphs, and this is another')
        if self.pool and not (step.captured or is_busy or self.pool.leaves_room_for_a_step()):
            warn_once('The graphs are freed to make room for a step that runs without them.')
            self.release()
        return step

    def _run_parts(self, key: Hashable, args: tuple, kwargs: dict) -> Any:
        step = self.step = self._plan_step(key)
        try:
            for patch in self.patches:
                patch.start()
            if self.parts and not self.parts[0].path:
                return step.call(self.parts[0], args, kwargs)
            return self.run_wrapped(args, kwargs)
        finally:
            for patch in self.patches:
                patch.stop()
            self.step, self.last_calls[key] = None, step.calls
            self.sampled = step if step.samples else self.sampled
            if step.stale_part is not None:
                self.state = State.STALE
                print_log(f'{step.stale_part.name} has changed, so its graphs go.', 'current')

    def _call_part(
        self, part: Part, inside: list[ForwardPatch], /, *args: Any, **kwargs: Any
    ) -> Any:
        assert self.step is not None
        for patch in inside:  # The guard must see the part as the user made it.
            patch.stop()
        try:
            return self.step.call(part, args, kwargs)
        finally:
            for patch in inside:
                patch.start()

    def _drop_graphs(self) -> None:
        for captured in self.captured_steps.values():
            captured.waiting.clear()
        self.captured_steps.clear()
        if self.pool is not None:
            self.pool.close()
        self.pool = None

    def release(self, frees_memory: bool = True) -> None:
        self.sampled = None
        if self.pool is not None:
            self.state = max(self.state, State.RELEASED)
            self._drop_graphs()
            if frees_memory:
                cuda.free_cached_memory()


def release(model: nn.Module) -> None:
    """Free a model's CUDA graphs and their memory. If it trains on, they are captured again."""
    for module in model.modules():
        for forward in forwards_on(module):
            if isinstance(forward, GraphedForward):
                forward.release()


@atexit.register
def _end_all_graphs() -> None:
    """From NCCL 2.26, a communicator cannot end while a graph holds its collectives."""
    for forward in list(_with_graphs):
        forward.release(frees_memory=False)  # That would wait for a GPU which may be stuck.
