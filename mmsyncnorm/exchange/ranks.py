"""Adds a layer's sums over the ranks of a process group."""

import itertools
import weakref
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .. import settings
from ..compat.compiler import never_compiled
from ..compat.distributed import goes_on_after_joining, small_nccl_options, timeout_of
from ..compat.modules import running_modules
from ..host_copy import host_reads_allowed, wait_for_gpu
from ..log import warn_once
from ..ops.options import Envelope
from . import groups, peer_memory, shared_memory
from .all_reduce import CheckedAllReduce, UncheckedAllReduce
from .deferred_check import DeferredAllReduce
from .naming import running_layers
from .transport import Label, Mismatch, Transport, missing_rank_error, order_error

is_distributed = dist.is_initialized


class SyncGroup:
    """The ranks that a layer shares its statistics with, and who the layer is among them."""

    _serials = itertools.count()

    def __init__(self, group: object = None) -> None:
        self.group = groups.checked(group)
        self.group_key = groups.key_of(self.group)
        self.serial = next(self._serials)
        self.path: str | None = None
        # The default group that an exchange was found under, and that exchange.
        self.last: tuple[weakref.ref, LayerExchange | None] | None = None

    def __deepcopy__(self, memo: dict) -> 'SyncGroup':
        return SyncGroup(self.group)

    def __reduce__(self) -> tuple:
        return SyncGroup, (groups.picklable(self.group),)

    def exchange(self) -> 'LayerExchange | None':
        """Return the way to the other ranks, or None if there are none."""
        world = dist.group.WORLD
        if world is None:
            return None
        if self.last is None or self.last[0]() is not world:
            self.last = weakref.ref(world), self._find_exchange()
        return self.last[1]

    def _find_exchange(self) -> 'LayerExchange | None':
        shared = group_exchange(self.group)
        if shared is None:
            return None
        if self not in shared.layers:
            shared.layers[self] = LayerExchange(shared, self._find_path(), self.serial)
            # NCCL's timeout ends the process, so there no error of ours can name the cure.
            if any(map(goes_on_after_joining, running_modules())):
                warn_once(
                    "Under DDP's join(), a rank that runs out of inputs leaves the others waiting "
                    'at their synchronised layers. Pass throw_on_early_termination=True.'
                )
        return shared.layers[self]

    def _find_path(self) -> str:
        if self.path is None:
            for path, layer in running_layers():
                sync_group = getattr(layer, 'sync_group', None)
                if isinstance(sync_group, SyncGroup) and sync_group.path is None:
                    sync_group.path = path
        return self.path or ''


_by_weight = WeakIdKeyDictionary()
_without_weight: dict[int, SyncGroup] = {}


def sync_group_of(weight: Tensor | None, group_key: int) -> SyncGroup:
    """For functions and compiled code, which see a layer's tensors and not the layer."""
    if not isinstance(weight, torch.nn.Parameter):
        if group_key not in _without_weight:
            _without_weight[group_key] = SyncGroup(groups.from_key(group_key))
        return _without_weight[group_key]
    if weight not in _by_weight:
        for _, layer in running_layers():
            sync_group = getattr(layer, 'sync_group', None)
            if isinstance(sync_group, SyncGroup):
                for own in layer.parameters(recurse=False):
                    _by_weight[own] = sync_group
    sync_group = _by_weight.get(weight)
    if sync_group is None or sync_group.group_key != group_key:
        sync_group = _by_weight[weight] = SyncGroup(groups.from_key(group_key))
    return sync_group


class GroupExchange:
    """What the layers of one process group share."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.ranks, self.timeout = group.size(), timeout_of(group)
        if group is dist.group.WORLD:
            # Ranks may send DDP's buckets at different places between our exchanges, so the two
            # cannot share a group. docs/distributed.md tells why they cannot block each other.
            options = small_nccl_options(self.timeout)
            # torch may split the new communicator off the default one, which must then be idle.
            wait_for_gpu(getattr(group, 'bound_device_id', None))
            try:
                group = dist.new_group(timeout=self.timeout, pg_options=options)  # type: ignore[assignment]
            except RuntimeError as error:
                raise missing_rank_error('the first layer', str(error)) from error
        self._group = weakref.ref(group)  # So that destroy_process_group() really ends it.
        self.layers: weakref.WeakKeyDictionary[SyncGroup, LayerExchange] = (
            weakref.WeakKeyDictionary()
        )
        self.serials: deque[int] = deque(maxlen=1024)
        self.layers_seen = self.exchanges = 0
        self.transports: dict[torch.device, Transport] = {}

    @property
    def group(self) -> dist.ProcessGroup:
        group = self._group()
        if group is None:
            raise RuntimeError('The process group was destroyed. Run backward before that.')
        return group

    def transport(self, device: torch.device, label: Label) -> Transport:
        if device not in self.transports:
            group = self.group
            try:
                self.transports[device] = self._agree_on_transport(group, device)
            except RuntimeError as error:
                raise missing_rank_error(label.description, str(error)) from error
        return self.transports[device]

    def _agree_on_transport(self, group: dist.ProcessGroup, device: torch.device) -> Transport:
        check_order = settings.checks_order()
        transport: Transport | None = None
        if device.type == 'cpu':
            terms = self.timeout, settings.wants_shared_memory(), check_order
            transport, check_order = shared_memory.agree_on_transport(group, *terms)
        elif device.type == 'cuda':
            wait_for_gpu(device)  # Without a bound device, the first collective does the split.
            terms = self.timeout, settings.wants_peer_memory(), check_order
            with torch.cuda.device(device), host_reads_allowed(device):
                transport, check_order = peer_memory.agree_on_transport(device, group, *terms)
        if transport is not None:
            return transport
        if not check_order:
            return UncheckedAllReduce(device)
        return (DeferredAllReduce if device.type == 'cuda' else CheckedAllReduce)(device)

    def explain_mismatch(self, label: Label) -> RuntimeError:
        # What the ranks remember of their first steps now differs, so they start afresh.
        for sync_group in self.layers:
            sync_group.last = None
        self.layers.clear()
        self.serials.clear()
        self.layers_seen = 0
        places = groups.gather(self.group, (label.tag, label.description))
        return order_error(
            '; '.join(f'rank {places.index(at)} is at {at[1]}' for at in dict.fromkeys(places))
        )


_by_group: weakref.WeakKeyDictionary[dist.ProcessGroup, GroupExchange] = weakref.WeakKeyDictionary()
_exchanges_alone = False


@contextmanager
def exchanging_alone() -> Iterator[None]:
    """Make a group of one rank do every exchange, so that one process can time them.

    It applies to the layers whose first training call is inside the block, and they keep it.
    """
    global _exchanges_alone
    before, _exchanges_alone = _exchanges_alone, True
    try:
        yield
    finally:
        _exchanges_alone = before


def makes_exchanges(group: groups.Group) -> bool:
    return is_distributed() and (groups.live(group).size() > 1 or _exchanges_alone)


def group_exchange(group: groups.Group) -> GroupExchange | None:
    if not makes_exchanges(group):
        return None
    live = groups.live(group)
    if live not in _by_group:
        _by_group[live] = GroupExchange(live)
    return _by_group[live]


def count_exchanges() -> tuple[int, int]:
    """Return how many there have been in the default group, and in all others."""
    counts = {True: 0, False: 0}
    for group, shared in _by_group.items():
        counts[group is dist.group.WORLD] += shared.exchanges
    return counts[True], counts[False]


def confirm_order() -> None:
    """Raise if ranks took their layers in different orders in any exchange so far.

    The GPUs' transports report that late, so call this before saving a model. It waits for the
    GPUs that have such a transport. It sends nothing, so one rank may call it alone.
    """
    for shared in list(_by_group.values()):
        for transport in shared.transports.values():
            transport.confirm_order()


class LayerExchange:
    """One layer's exchanges in one process group.

    Ranks tell layers apart by their path in the model, by the order of their first use, and by
    the order in which the layers used so far were built. Layers that a rank builds and never
    synchronises change none of these.
    """

    def __init__(self, shared: GroupExchange, path: str, serial: int) -> None:
        self.shared = shared
        older = sum(other < serial for other in shared.serials)
        shared.serials.append(serial)
        shared.layers_seen += 1
        self.identity = f'{path} {shared.layers_seen} {older}'
        self.name = repr(path) if path else f'sync layer {older + 1} in order of construction'
        self.known: dict[tuple[int, torch.device, str], tuple[Transport, Label]] = {}

    def envelope(self, size: int, device: torch.device, phase: str) -> Envelope:
        """Return where a reduction is to write its ``size`` numbers, for ``send``."""
        transport, label = self.known.get((size, device, phase)) or self._learn(size, device, phase)
        return transport.envelope(label)

    def send(self, envelope: Envelope, size: int, phase: str) -> Tensor:
        """Return the sum over ranks, perhaps followed by padding. Later exchanges overwrite it."""
        buffer = envelope[0]
        self.shared.exchanges += 1
        transport, label = self.known[size, buffer.device, phase]
        try:
            transport.send(self.shared.group, buffer, label)
        except Mismatch:
            raise self.shared.explain_mismatch(label) from None
        return buffer

    def sum(self, sums: Tensor, phase: str) -> Tensor:
        """Return the sum over ranks of a float64 vector, as a new tensor."""
        size = sums.numel()
        buffer, tag, tag_at = envelope = self.envelope(size, sums.device, phase)
        buffer[:size].copy_(sums.detach())
        if tag_at:  # An assignment would copy from the host, which no graph can capture.
            buffer[tag_at].fill_(tag)
            buffer[tag_at + 1].fill_(tag**2)
        return self.send(envelope, size, phase)[:size].clone()

    def _learn(self, size: int, device: torch.device, phase: str) -> tuple[Transport, Label]:
        tag, ranks = (
            zlib.crc32(f'{self.identity} {size} {phase}'.encode()) % 2**20,
            self.shared.ranks,
        )
        description = f'{self.name} ({phase}, {size} numbers)'
        label = Label(size, tag, [float(ranks * tag**n) for n in (1, 2)], description)
        self.known[size, device, phase] = self.shared.transport(device, label), label
        return self.known[size, device, phase]


class DifferentiableSum(torch.autograd.Function):
    """``anchor`` is a parameter, which makes a rank join in backward whatever its data needs."""

    @staticmethod
    def forward(
        ctx: Any, sums: Tensor, exchange: LayerExchange, phase: str, anchor: Tensor | None
    ) -> Tensor:
        ctx.arguments = exchange, f'backward of {phase}', anchor
        return exchange.sum(sums, phase)

    @staticmethod
    @never_compiled
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return DifferentiableSum.apply(gradient, *ctx.arguments), None, None, None
