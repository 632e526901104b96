"""Where the threads of ``nn.DataParallel`` meet.

They meet in forward only: replicas may share an autograd thread, so a wait in backward deadlocks.
The last to arrive does the work of all, which puts the exchange into the autograd graph.
"""

import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..compat.autograd import is_in_backward
from ..compat.distributed import prepares_its_replicas
from ..compat.modules import awaits_its_parameters, reraise_from_other_replica
from ..log import warn_once
from .naming import running_layers
from .streams import on_default_stream
from .threads import POLL_SECONDS, Siblings

TIMEOUT_SECONDS = 600.0

# Takes the offers in the order of the replicas, and whether the buffers may move.
Combine = Callable[[list[Any], bool], Sequence[Any]]


def add_on_each_device(all_sums: Sequence[Tensor]) -> list[Tensor]:
    """Return the differentiable total, added in a fixed order, once on the device of each part."""
    total = sum((sums.to(all_sums[0].device) for sums in all_sums[1:]), all_sums[0])
    return [total.to(sums.device) for sums in all_sums]


class Round:
    """One call of a layer."""

    def __init__(self) -> None:
        self.offers: dict[int, Any] = {}  # Or the exception that a replica raised instead.
        self.threads: list[int] = []
        self.results: Future[dict[int, Any]] = Future()


class Rendezvous:
    """Args:
    size: How many replicas to expect.
    may_be_short: Whether a replica that never comes is a short last batch, and not a failure.
    """

    def __init__(self, size: int, may_be_short: bool) -> None:
        self.size, self.may_be_short = size, may_be_short
        self.order: Callable[[int], int] = lambda number: number
        self._round = Round()
        self._changed = threading.Condition()

    def meet(self, number: int, offer: Any, combine: Combine) -> Any:
        with self._changed:
            current = self._round
            current.offers[number] = offer
            current.threads.append(threading.get_ident())
            try:
                leads = self._wait(current, number)
            except BaseException as error:
                self._close(current)
                current.results.set_exception(error)
                raise
            if leads:
                self._close(current)
        if leads:
            try:
                current.results.set_result(self._combine(current.offers, combine))
            except BaseException as error:
                current.results.set_exception(error)
        return current.results.result().get(number)

    def _wait(self, current: Round, number: int) -> bool:
        """Return whether this thread is to do the work of all."""
        if len(current.offers) == self.size:
            return True
        siblings, deadline = None, time.monotonic() + TIMEOUT_SECONDS
        while not self._changed.wait_for(lambda: self._round is not current, POLL_SECONDS):
            if siblings is None:
                layer = self._layer_name()
                siblings = Siblings(f'replica {number} is at {layer}')
            if siblings.are_gone(may_remember=self.may_be_short):
                if self.may_be_short:
                    return True
                reraise_from_other_replica()  # Or DataParallel might show our error in its place.
                raise RuntimeError(
                    f'Only {len(current.offers)} of {self.size} replicas reached {layer}: '
                    f'{"; ".join(siblings.places)}. Unless a replica raised, it skipped a '
                    'synchronised layer or took them in another order. Run the same ones in the '
                    'same order on every replica, with an empty batch if it has no data.'
                )
            if time.monotonic() > deadline:
                raise RuntimeError(f'A replica did not reach {layer} in {TIMEOUT_SECONDS:.0f} s.')
        return False

    def _layer_name(self) -> str:
        for path, layer in running_layers():
            slot = getattr(layer, 'replica_slot', None)
            if slot is not None and slot.rendezvous is self:
                return repr(path) if path else type(layer).__name__
        return 'a synchronised layer'

    def _close(self, current: Round) -> None:
        self._round = Round()
        Siblings.stop_waiting(current.threads)
        self._changed.notify_all()

    def _combine(self, offers: dict[int, Any], combine: Combine) -> dict[int, Any]:
        errors = [offer for offer in offers.values() if isinstance(offer, Exception)]
        if errors and not self.may_be_short:
            raise errors[0]
        if len(offers) < self.size:
            warn_once(
                f'Only {len(offers)} of {self.size} workers reached a synchronised function; the '
                'others raised, skipped it or had no data. The statistics are of those that came.'
            )
        came = sorted((n for n in offers if not isinstance(offers[n], Exception)), key=self.order)
        return dict(zip(came, combine([offers[number] for number in came], not errors)))


class ReplicaSlot(NamedTuple):
    """One replica's place."""

    rendezvous: Rendezvous
    number: int

    def meet(self, prepare: Callable[[], Any], combine: Combine, x: Tensor) -> Any:
        """Offer what ``prepare`` returns, and return this replica's share of ``combine``."""
        if is_in_backward():
            raise RuntimeError(
                'Activation checkpointing repeats this layer in backward, where DataParallel '
                'replicas cannot meet. Switch it off here, or use DistributedDataParallel.'
            )
        try:
            offer = prepare()
        except Exception as error:
            with suppress(Exception):  # The others need not wait to learn that we are gone.
                self.rendezvous.meet(self.number, error, combine)
            raise
        with on_default_stream(x.device):
            return self.rendezvous.meet(self.number, offer, combine)


_newest = threading.local()  # A weak reference to the replica that this thread made last.


@prepares_its_replicas
class Replicated(nn.Module):
    """Gives a slot to each replica that DataParallel makes, with no wrapper or callback."""

    replica_slot: ReplicaSlot | None = None
    # On a replica: the real module, whose buffers are to move. A tuple, or it would be a child.
    original: tuple[Any] | None = None

    def prepare_replica(self, replica: 'Replicated') -> None:
        before = _newest.replica() if hasattr(_newest, 'replica') else None
        if (
            before is not None
            and before.original[0] is self
            and awaits_its_parameters(before, self)
        ):
            rendezvous = before.replica_slot.rendezvous
        else:
            rendezvous = Rendezvous(0, may_be_short=False)
        replica.replica_slot, replica.original = ReplicaSlot(rendezvous, rendezvous.size), (self,)
        rendezvous.size += 1
        _newest.replica = weakref.ref(replica)


_by_queue: weakref.WeakKeyDictionary[Any, Rendezvous] = weakref.WeakKeyDictionary()
_by_queue_lock = threading.Lock()


def slot_from_queues(extra: dict) -> ReplicaSlot | None:
    """PyTorch-Encoding's queues tell us who belongs together. A master with no worker gets None."""
    try:
        master_queue = extra['master_queue']
        own_queues = extra['worker_queues'] if extra['is_master'] else [extra['worker_queue']]
    except (KeyError, TypeError) as error:
        raise ValueError(
            'extra must hold is_master, master_queue, and either worker_queues (for the master) '
            f'or worker_queue. Got {extra!r}.'
        ) from error
    if not (own_queues or master_queue.maxsize):
        return None
    with _by_queue_lock:
        if master_queue not in _by_queue:
            _by_queue[master_queue] = Rendezvous(master_queue.maxsize + 1, may_be_short=True)
        rendezvous = _by_queue[master_queue]
    if not extra['is_master']:
        return ReplicaSlot(rendezvous, id(own_queues[0]))
    places = {id(queue): place for place, queue in enumerate(own_queues, 1)}
    rendezvous.order = lambda number: places.get(number, number)
    return ReplicaSlot(rendezvous, 0)
