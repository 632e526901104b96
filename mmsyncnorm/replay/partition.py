"""Finds the largest parts of a model that did the same in two steps."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from ..compat.graphs import nccl_waits_on_the_host
from ..compat.hooks import hooks_of
from ..compat.tensors import memory_of
from ..layers.base import ActivatedNorm
from .guard import Attributes, Contents
from .part import Effects, Part
from .ranks import Ranks
from .tracing import Trace, TracedCall

# With fewer kernels in its forward, copying a part's tensors costs more than a graph saves.
FEWEST_KERNELS = 6
# A head or a loss with a few large kernels keeps the GPU busy while the host launches them. In a
# graph it would only keep its large temporaries from eager code.
SMALL_SHARE_OF_KERNELS, LARGE_KERNEL_BYTES = 0.15, 4 * 2**20
_OF_EVERY_MODULE = set(vars(nn.Module()))  # torch reads these in ways that a trace cannot see.


def _name_of(path: str) -> str:
    return path or 'the model'


class Partitioner:
    """Traces steps, and then knows why each module cannot be replayed.

    Args:
        forward: The model's own.
    """

    def __init__(
        self, model: nn.Module, forward: Callable, device: torch.device, ranks: Ranks
    ) -> None:
        self.model, self.forward, self.device, self.ranks = model, forward, device, ranks
        self.modules = dict(model.named_modules())
        self.attributes = list(map(Attributes, self.modules.values()))
        self.holders: defaultdict[int, set[int]] = defaultdict(set)
        for each in self.attributes:
            for contents in each.contents.values():
                for tensor in contents.tensors:
                    self.holders[memory_of(tensor)].add(id(each.module))
        self.changed: dict[nn.Module, set[str]] = {}
        self.spied_on: set[tuple[nn.Module, str]] = set()
        self.traces: list[Trace] = []
        self.obstacles: dict[str, str] = {}

    def trace(self, args: tuple, kwargs: dict) -> Any:
        """The second step shows who uses the attributes that changed in the first.

        mmdet's anchor heads keep their last targets, which their forward does not look at.
        """
        changed = [(module, name) for module, names in self.changed.items() for name in names]
        self.spied_on = {
            (m, name)
            for m, name in changed
            if not hasattr(type(m), name) and name not in _OF_EVERY_MODULE
        }
        trace = Trace(self.model, self.device, self.holders, self.ranks.are_all)
        result = trace.run(self.forward, args, kwargs, self.spied_on)
        for each in self.attributes:
            self.changed.setdefault(each.module, set()).update(each.changed() | each.opaque())
        self.traces = [*self.traces[-1:], trace]
        return result

    def find_obstacles(self) -> None:
        """All ranks come here together, and leave with the same obstacles."""
        paths = {module: path for path, module in self.modules.items()}
        found = {path: self._obstacle_to(path, paths) for path in self.modules}
        self.obstacles = self.ranks.merged({path: why for path, why in found.items() if why})
        self.attributes.clear()  # They hold tensors of earlier steps.

    def _obstacle_to(self, path: str, paths: dict[nn.Module, str]) -> str | None:
        calls = [trace.calls.get(path, []) for trace in self.traces]
        if not all(calls):
            return 'it does not run in every step'
        for module in self.modules[path].modules():
            own_path = paths.get(module)
            if own_path is None:
                return 'its children change'
            for name in sorted(self.changed[module]):
                is_used = any((module, name) in call.attributes for call in calls[1])
                if is_used or (module, name) not in self.spied_on:
                    return f'the attribute {name} of {_name_of(own_path)} changes'
            if own_path != path and any(hooks_of(module)):
                return f'{own_path} has a hook'
        for call in (*calls[0], *calls[1]):
            if call.obstacle is not None:
                return call.obstacle
            if call.exchanges and nccl_waits_on_the_host():
                return 'it synchronises, and TORCH_NCCL_BLOCKING_WAIT makes the host wait for that'
        if self._has_few_large_kernels(calls[1]):
            return 'it has few kernels, and those are large'
        return None if self._does_the_same(path) else 'its operators or their scalars change'

    def _does_the_same(self, path: str) -> bool:
        """Whole numbers may be sizes, so they are compared only between inputs of one shape."""
        exact: dict[Any, Any] = {}
        loose: list[set] = []
        for trace in self.traces:
            loose.append(set())
            for call in trace.calls[path]:
                work = [each for each in trace.operators[call.first : call.end] if each[0]]
                if exact.setdefault(call.signature, (work, call.result)) != (work, call.result):
                    return False
                rest = [
                    (name, *(s for s in scalars if type(s) is not int)) for name, scalars in work
                ]
                loose[-1].add(tuple(rest))
        return loose[0] == loose[1]

    def _has_few_large_kernels(self, calls: list[TracedCall]) -> bool:
        count = sum(call.kernels for call in calls)
        are_large = sum(call.allocated for call in calls) > LARGE_KERNEL_BYTES * count
        return are_large and count < SMALL_SHARE_OF_KERNELS * self.traces[-1].calls[''][0].kernels

    def _outermost_calls(self) -> dict[str, list[TracedCall]]:
        """Those that are not inside a module that can be replayed. A norm alone would not fuse."""
        return {
            path: calls
            for path, calls in self.traces[-1].calls.items()
            if not isinstance(self.modules.get(path), ActivatedNorm)
            and any(all(caller in self.obstacles for caller in call.callers) for call in calls)
            and any(call.exchanges or call.kernels >= FEWEST_KERNELS for call in calls)
        }

    def parts(self, drop_saved: Callable) -> list[Part]:
        found = self._outermost_calls().items()
        return [
            self._part(path, calls, drop_saved)
            for path, calls in found
            if path not in self.obstacles
        ]

    def _part(self, path: str, calls: list[TracedCall], drop_saved: Callable) -> Part:
        module = self.modules[path]
        written = set().union(*(call.written for call in calls))
        others = Contents(
            vars(each) for each in module.modules() if not isinstance(each, _NormBase)
        )
        written_tensors = [tensor for tensor in others.tensors if memory_of(tensor) in written]
        unread = [{i for i, memory in enumerate(c.inputs) if memory not in c.read} for c in calls]
        effects = Effects(
            exchanges=any(call.exchanges for call in calls),
            draws=any(call.draws for call in calls),
            written_tensors=written_tensors,
            unread_attributes=self.changed,
            unread_inputs=set.intersection(*unread),
        )
        return Part(path, module, None if path else self.forward, self.device, effects, drop_saved)

    def report(self) -> str:
        paths = self._outermost_calls()
        replayed = [f'  replayed {_name_of(p)}' for p in paths if p not in self.obstacles]
        left = [f'  left {_name_of(p)}: {self.obstacles[p]}' for p in paths if p in self.obstacles]
        header = f'mmsyncnorm replays {len(replayed)} parts of the model as CUDA graphs:'
        return '\n'.join([header, *replayed, *left])
