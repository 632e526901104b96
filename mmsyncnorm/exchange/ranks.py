"""Sums a layer's messages over the ranks of a process group."""

import itertools
import weakref
import zlib
from collections import deque
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..compat import never_compiled
from ..host_copy import host_reads_allowed
from ..ops.options import Envelope
from ..settings import switch
from . import groups, peer_memory, shared_memory
from .all_reduce import AllReduceRoute, Label, Mismatch, order_error
from .naming import running_layers

is_distributed = dist.is_initialized
Route = AllReduceRoute | shared_memory.SharedMemoryRoute | peer_memory.PeerMemoryRoute


class SyncGroup:
    """The ranks that a layer shares its statistics with, and who the layer is among them."""

    _serials = itertools.count()

    def __init__(self, group: object = None) -> None:
        self.group = groups.checked(group)
        self.group_key = groups.key_of(self.group)
        self.serial = next(self._serials)
        self.path: str | None = None
        self.last: tuple[weakref.ref, LayerExchange | None] | None = (
            None  # Holds while that world lasts.
        )

    def __deepcopy__(self, memo: dict) -> 'SyncGroup':
        return SyncGroup(self.group)

    def __reduce__(self) -> tuple:
        return SyncGroup, (groups.picklable(self.group),)

    def exchange(self) -> 'LayerExchange | None':
        """Return the way to the other ranks, or None if there are none."""
        world = dist.distributed_c10d._world.default_pg
        if world is None:
            return None
        if self.last is None or self.last[0]() is not world:
            self.last = weakref.ref(world), self._find_link()
        return self.last[1]

    def _find_link(self) -> 'LayerExchange | None':
        connection = group_exchange(self.group)
        if connection is None:
            return None
        link = connection.links.get(self)
        if link is None:
            link = connection.links[self] = LayerExchange(
                connection, self._find_path(), self.serial
            )
        return link

    def _find_path(self) -> str:
        if self.path is None:
            for path, layer in running_layers():
                sync_group = getattr(layer, 'sync_group', None)
                if isinstance(sync_group, SyncGroup) and sync_group.path is None:
                    sync_group.path = path
        return self.path or ''


_peers_by_weight = WeakIdKeyDictionary()
_anonymous_peers: dict[int, SyncGroup] = {}


def sync_group_of(weight: Tensor | None, group_key: int) -> SyncGroup:
    """For functions and compiled code, which see a layer's tensors and not the layer."""
    if not isinstance(weight, torch.nn.Parameter):
        if group_key not in _anonymous_peers:
            _anonymous_peers[group_key] = SyncGroup(groups.from_key(group_key))
        return _anonymous_peers[group_key]
    if weight not in _peers_by_weight:
        for _, layer in running_layers():
            own, sync_group = layer._parameters.get('weight'), getattr(layer, 'sync_group', None)
            if own is not None and isinstance(sync_group, SyncGroup):
                _peers_by_weight[own] = sync_group
    sync_group = _peers_by_weight.get(weight)
    if sync_group is None or sync_group.group_key != group_key:
        sync_group = _peers_by_weight[weight] = SyncGroup(groups.from_key(group_key))
    return sync_group


class GroupExchange:
    """Our state for one process group."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.ranks = group.size()
        backend: Any = group._get_backend(group._device_types[0])
        self.timeout: timedelta = backend.options._timeout
        if group is dist.group.WORLD:
            # On DDP's group, find_unused_parameters=True interleaves its collectives with ours.
            group = dist.new_group(timeout=self.timeout)
        self._group = weakref.ref(group)  # So that destroy_process_group() really ends it.
        self.links: weakref.WeakKeyDictionary[SyncGroup, LayerExchange] = (
            weakref.WeakKeyDictionary()
        )
        self.serials: deque[int] = deque(maxlen=1024)
        self.layers_seen = 0
        self.routes: dict[torch.device, Route] = {}

    @property
    def group(self) -> dist.ProcessGroup:
        group = self._group()
        if group is None:
            raise RuntimeError('The process group was destroyed. Run backward before that.')
        return group

    def open_route(self, device: torch.device) -> Route:
        check_order = switch('MMSYNCNORM_CHECK_ORDER', True)
        route: Route | None = None
        if device.type == 'cpu':
            terms = self.timeout, switch('MMSYNCNORM_SHARED_MEMORY', True), check_order
            route, check_order = shared_memory.agree_on_route(self.group, *terms)
        elif device.type == 'cuda':
            # Off until it has run between two cards.
            terms = self.timeout, switch('MMSYNCNORM_PEER_MEMORY', False), check_order
            with torch.cuda.device(device), host_reads_allowed(device):
                route, check_order = peer_memory.agree_on_route(device, self.group, *terms)
        return route or AllReduceRoute(self.ranks, check_order, deferred=device.type != 'cpu')

    def sum(self, message: Tensor, label: Label) -> Tensor:
        route = self.routes.get(message.device)
        if route is None:
            route = self.routes[message.device] = self.open_route(message.device)
        try:
            return route.sum(self.group, message, label)
        except Mismatch:
            raise self._explain(label) from None

    def _explain(self, label: Label) -> RuntimeError:
        # What the ranks remember of their first steps now differs, so they start afresh.
        for sync_group in self.links:
            sync_group.last = None
        self.links.clear()
        self.serials.clear()
        self.layers_seen = 0
        descriptions = groups.gather(self.group, label)
        first_at = {label: rank for rank, label in reversed(list(enumerate(descriptions)))}
        places = sorted((rank, label.description) for label, rank in first_at.items())
        return order_error('; '.join(f'rank {rank} is at {place}' for rank, place in places))


_connections: weakref.WeakKeyDictionary[dist.ProcessGroup, GroupExchange] = (
    weakref.WeakKeyDictionary()
)


def group_exchange(group: groups.Group) -> GroupExchange | None:
    if not is_distributed():
        return None
    live = groups.live(group)
    connection = _connections.get(live)
    if connection is None:
        if live.size() == 1:
            return None
        connection = _connections[live] = GroupExchange(live)
    return connection


class LayerExchange:
    """One layer's messages on one connection.

    Ranks tell layers apart by their path in the model, by the order of their first use, and by
    the order in which the layers used so far were built. Layers that a rank builds and never
    synchronises change none of these.
    """

    def __init__(self, connection: GroupExchange, path: str, serial: int) -> None:
        self.connection = connection
        older = sum(other < serial for other in connection.serials)
        connection.serials.append(serial)
        connection.layers_seen += 1
        self.identity = f'{path} {connection.layers_seen} {older}'
        self.name = repr(path) if path else f'sync layer {older + 1} in order of construction'
        self.labels: dict[tuple[int, str], Label] = {}

    def envelope(self, size: int, device: torch.device, phase: str) -> Envelope:
        """Return where a reduction is to write its ``size`` numbers, for ``send``."""
        return Envelope(torch.empty(size, dtype=torch.float64, device=device))

    def send(self, envelope: Envelope, size: int, phase: str) -> Tensor:
        """Return the sum over ranks of what was written, perhaps followed by padding."""
        return self.sum(envelope.buffer, phase)

    def sum(self, message: Tensor, phase: str) -> Tensor:
        """Return the sum of a float64 vector, perhaps followed by padding. May overwrite it."""
        key = message.numel(), phase
        label = self.labels.get(key)
        if label is None:
            tag = zlib.crc32(f'{self.identity} {key}'.encode()) % 2**20
            label = self.labels[key] = Label(tag, f'{self.name} ({phase}, {key[0]} numbers)')
        return self.connection.sum(message, label)


class DifferentiableSum(torch.autograd.Function):
    """``anchor`` is a parameter, which makes a rank join in backward whatever its data needs."""

    @staticmethod
    def forward(
        ctx: Any, message: Tensor, link: LayerExchange, phase: str, anchor: Tensor | None
    ) -> Tensor:
        ctx.arguments = link, f'backward of {phase}', anchor
        total = link.sum(message.clone(memory_format=torch.contiguous_format), phase)
        return total[: message.numel()].clone()

    @staticmethod
    @never_compiled
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return DifferentiableSum.apply(gradient, *ctx.arguments), None, None, None
