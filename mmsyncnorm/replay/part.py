"""A module that may be replayed, one call of it, and how to run such a call again."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..compat.autograd import saved_tensors_hooks
from ..compat.graphs import Autocast, autocast_now
from ..compat.modules import parameters_of
from . import cuda
from .guard import Guard
from .pytree import flatten, unflatten


class Signature(NamedTuple):
    """All about a call but the values in its tensors."""

    structure: Hashable
    tensors: tuple
    has_gradients: bool
    is_under_hooks: bool
    autocast: Autocast


def describe_call(args: tuple, kwargs: dict) -> tuple[Signature, list[Tensor]]:
    inputs: list[Tensor] = []
    structure = flatten((args, kwargs), inputs)
    kinds = tuple([(x.shape, x.stride(), x.dtype, x.device, x.requires_grad) for x in inputs])
    modes = torch.is_grad_enabled(), bool(saved_tensors_hooks()), autocast_now(cuda.DEVICE_TYPE)
    return Signature(structure, kinds, *modes), inputs


class ForwardPatch:
    """Takes a module's ``forward`` for one step, since mmseg's heads call that and no hook."""

    own: Callable | None = None  # A forward that the user has put on the instance.

    def __init__(self, module: nn.Module, replacement: Callable) -> None:
        self.module, self.replacement = module, replacement

    def start(self) -> None:
        attributes = vars(self.module)
        self.own, attributes['forward'] = attributes.get('forward'), self.replacement

    def stop(self) -> None:
        if self.own is None:
            vars(self.module).pop('forward', None)
        else:
            vars(self.module)['forward'] = self.own


class Effects(NamedTuple):
    """What a module was seen to do, that a replay must allow for.

    Attributes:
        written_tensors: Those that it writes and may read again, unlike running statistics.
        unread_attributes: By module, those that change and that it does not look at.
        unread_inputs: The positions of those that it does not look at.
    """

    exchanges: bool
    draws: bool
    written_tensors: list[Tensor]
    unread_attributes: dict[nn.Module, set[str]]
    unread_inputs: set[int]


class Part:
    """A module that may be replayed.

    Args:
        forward: Given for the whole model, whose attribute of that name is ours.
        drop_saved: Drops what can be made again among the tensors saved before some outputs.
    """

    def __init__(
        self,
        path: str,
        module: nn.Module,
        forward: Callable | None,
        device: torch.device,
        effects: Effects,
        drop_saved: Callable[[list[Tensor]], None],
    ) -> None:
        self.path, self.module, self.device = path, module, device
        self.forward = forward or (lambda *args, **kwargs: module.forward(*args, **kwargs))
        self.effects, self.drop_saved = effects, drop_saved
        self.name = repr(path) if path else 'The model'

    @cached_property
    def guard(self) -> Guard:
        """Made at the part's first call, since its caller may set attributes before each."""
        return Guard(self.module.modules(), self.effects.unread_attributes)

    @cached_property
    def parameters(self) -> list[Tensor]:
        return [p for p in self.module.parameters() if p.requires_grad]

    @cached_property
    def buffers(self) -> list[Tensor]:
        """With any other tensor that a forward may write."""
        others = [t for t in self.guard.contents.tensors if not isinstance(t, nn.Parameter)]
        return [t for t in others if t.device == self.device and 0 not in t.stride()]

    def run(
        self, signature: Signature, inputs: Sequence[Tensor], aliases: Sequence[Tensor]
    ) -> tuple[Hashable, list[Tensor]]:
        """Run a call on aliases of the parameters, which DDP's hooks do not hang on."""
        alias_of = dict(zip(map(id, self.parameters), aliases))
        tables = map(parameters_of, self.module.modules())
        places = [(t, name, p) for t in tables for name, p in t.items() if id(p) in alias_of]
        args, kwargs = unflatten(signature.structure, inputs)
        outputs: list[Tensor] = []
        torch.clear_autocast_cache()  # A cast from before would not be part of a graph.
        try:
            for table, name, parameter in places:
                table[name] = alias_of[id(parameter)]
            with (
                torch.set_grad_enabled(signature.has_gradients),
                torch.autocast(*signature.autocast),
            ):
                return flatten(self.forward(*args, **kwargs), outputs), outputs
        finally:
            torch.clear_autocast_cache()
            for table, name, parameter in places:
                table[name] = parameter

    def run_detached(
        self, signature: Signature, inputs: Sequence[Tensor]
    ) -> tuple[Hashable, list[Tensor], list[Tensor]]:
        """Run a call outside the step's graph. Also return the leaves: inputs, then parameters."""
        aliases = [p.detach().requires_grad_() for p in self.parameters]
        structure, outputs = self.run(signature, inputs, aliases)
        self.drop_saved(outputs)
        return structure, outputs, [*inputs, *aliases]


def gradients_of(
    outputs: Sequence[Tensor],
    grad_outputs: Sequence[Any],
    leaves: Sequence[Tensor],
    create_graph: bool,
) -> list[Any]:
    """Return one gradient, or None, for each leaf. As in a user's backward, autocast is off."""
    used = [(y, dy) for y, dy in zip(outputs, grad_outputs) if dy is not None]
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    if not (used and wanted):
        return [None] * len(leaves)
    roots, seeds = zip(*used)
    # With several roots, the device's thread would start on one while this thread queues the rest.
    # Ranks would then go through the branches, and their exchanges, in different orders.
    one_thread = torch.autograd.set_multithreading_enabled(False)
    with one_thread, torch.autocast(cuda.DEVICE_TYPE, enabled=False):
        found = iter(
            torch.autograd.grad(roots, wanted, seeds, None, create_graph, allow_unused=True)
        )
    return [next(found) if leaf.requires_grad else None for leaf in leaves]


class Snapshot:
    """Some tensors' values, and perhaps the state of a GPU's random generator."""

    def __init__(self, tensors: Sequence[Tensor], device: torch.device | None) -> None:
        self.tensors, self.device = tensors, device
        self.values = [tensor.detach().clone() for tensor in tensors]
        self.random_state = None if device is None else cuda.random_state(device)

    def restore(self) -> None:
        for tensor, value in zip(self.tensors, self.values):
            tensor.data.copy_(value)  # Moves no version, since autograd may have saved it.
        if self.device is not None and self.random_state is not None:
            cuda.set_random_state(self.random_state, self.device)


@contextmanager
def preserving_state(parts: Sequence[Part]) -> Iterator[None]:
    before = Snapshot([t for part in parts for t in part.buffers], parts[0].device)
    try:
        yield
    finally:
        before.restore()
