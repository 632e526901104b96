"""Where the threads of ``nn.DataParallel`` meet.

They meet in forward only: replicas may share an autograd thread, so a wait in backward deadlocks.
The last to arrive does the work of all, which puts the exchange into the autograd graph.
"""

import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..compat import is_replaying
from ..log import warn_once
from .threads import Siblings

TIMEOUT_SECONDS = 600.0
_POLL_SECONDS = 0.05

# Takes the offers in the order of the seats, and whether the buffers may move.
Combine = Callable[[list[Any], bool], Sequence[Any]]


def add_on_each_device(messages: Sequence[Tensor]) -> list[Tensor]:
    """Return the differentiable sum, in a fixed order, once on the device of each message."""
    total = sum((message.to(messages[0].device) for message in messages[1:]), messages[0])
    return [total.to(message.device) for message in messages]


class Round:
    def __init__(self) -> None:
        self.offers: dict[int, Any] = {}
        self.threads: list[int] = []
        self.results: Future[dict[int, Any]] = Future()


class Rendezvous:
    """Args:
    size: How many replicas to expect.
    may_be_short: Whether a replica that never comes is a short last batch, and not a failure.
    """

    def __init__(self, size: int, may_be_short: bool) -> None:
        self.size, self.may_be_short = size, may_be_short
        self.has_started = False
        self.order: Callable[[int], int] = lambda seat: seat
        self._round = Round()
        self._changed = threading.Condition()

    def meet(self, seat: int, offer: Any, combine: Combine) -> Any:
        with self._changed:
            self.has_started = True
            current = self._round
            current.offers[seat] = offer
            current.threads.append(threading.get_ident())
            leads = self._wait(current)
        if leads:
            try:
                current.results.set_result(self._combine(current.offers, combine))
            except BaseException as error:
                current.results.set_exception(error)
        return current.results.result().get(seat)

    def _wait(self, current: Round) -> bool:
        """Return whether this thread closed the round."""
        siblings, deadline = Siblings(), time.monotonic() + TIMEOUT_SECONDS
        with siblings.waiting():
            while self._round is current and len(current.offers) < self.size:
                if self._changed.wait(_POLL_SECONDS) or self._round is not current:
                    continue
                if siblings.are_gone():
                    break
                if time.monotonic() > deadline:
                    self._close(current)
                    message = f'A replica did not reach this layer in {TIMEOUT_SECONDS:.0f} s.'
                    current.results.set_exception(RuntimeError(message))
        if self._round is not current:
            return False
        self._close(current)
        return True

    def _close(self, current: Round) -> None:
        self._round = Round()
        Siblings.release(current.threads)
        self._changed.notify_all()

    def _combine(self, offers: dict[int, Any], combine: Combine) -> dict[int, Any]:
        seats = sorted((seat for seat in offers if offers[seat] is not None), key=self.order)
        if len(offers) < self.size:
            warn_once(
                f'Only {len(offers)} of {self.size} replicas reached a synchronised layer; the '
                'others raised, skipped it or had no data. The statistics are of those that came.'
            )
        is_whole = len(seats) == (len(offers) if self.may_be_short else self.size)
        return dict(zip(seats, combine([offers[seat] for seat in seats], is_whole)))


class ReplicaSlot(NamedTuple):
    """One replica's place."""

    meeting: Rendezvous
    number: int

    def meet(self, prepare: Callable[[], Any], combine: Combine, x: Tensor) -> Any:
        """Offer what ``prepare`` returns, and return this replica's share of ``combine``."""
        if is_replaying():
            raise RuntimeError(
                'Activation checkpointing repeats this layer in backward, where DataParallel '
                'replicas cannot meet. Switch it off here, or use DistributedDataParallel.'
            )
        try:
            offer = prepare()
        except Exception:
            with suppress(Exception):  # The others need not wait to learn that we are gone.
                self.meeting.meet(self.number, None, combine)
            raise
        with _on_default_stream(x.device):
            return self.meeting.meet(self.number, offer, combine)


@contextmanager
def _on_default_stream(device: torch.device) -> Iterator[None]:
    """Whichever thread does the work sees the default stream of the other devices."""
    if device.type != 'cuda':
        yield
        return
    own, default = torch.cuda.current_stream(device), torch.cuda.default_stream(device)
    if own != default:
        default.wait_stream(own)
    with torch.cuda.stream(default):
        yield
    if own != default:
        own.wait_stream(default)


_forming: weakref.WeakKeyDictionary[nn.Module, weakref.ref[Rendezvous]] = (
    weakref.WeakKeyDictionary()
)


class Replicated(nn.Module):
    """Seats the replicas that DataParallel makes of a module, with no wrapper or callback."""

    replica_slot: ReplicaSlot | None = None
    # On a replica: the real module, whose buffers are to move. A tuple, or it would be a child.
    original: tuple[Any] | None = None

    def _replicate_for_data_parallel(self) -> nn.Module:
        replica = super()._replicate_for_data_parallel()
        reference = _forming.get(self)
        meeting = reference and reference()
        # torch's replicate() counts in `j`. It tells a new set from one that never ran the layer.
        if not meeting or meeting.has_started or sys._getframe(1).f_locals.get('j') == 0:
            meeting = Rendezvous(0, may_be_short=False)
            _forming[self] = weakref.ref(meeting)
        replica.replica_slot, replica.original = ReplicaSlot(meeting, meeting.size), (self,)
        meeting.size += 1
        return replica


_by_queue: weakref.WeakKeyDictionary[Any, Rendezvous] = weakref.WeakKeyDictionary()
_by_queue_lock = threading.Lock()


def slot_from_queues(extra: dict) -> ReplicaSlot:
    """PyTorch-Encoding's queues tell us who belongs together. Nothing is put in them."""
    try:
        master_queue = extra['master_queue']
        own_queues = extra['worker_queues'] if extra['is_master'] else [extra['worker_queue']]
    except (KeyError, TypeError) as error:
        raise ValueError(
            'extra must hold is_master, master_queue, and either worker_queues (for the master) '
            f'or worker_queue. Got {extra!r}.'
        ) from error
    with _by_queue_lock:
        if master_queue not in _by_queue:
            _by_queue[master_queue] = Rendezvous(master_queue.maxsize + 1, may_be_short=True)
        meeting = _by_queue[master_queue]
    if not extra['is_master']:
        return ReplicaSlot(meeting, id(own_queues[0]))
    places = {id(queue): place for place, queue in enumerate(own_queues, 1)}
    meeting.order = lambda seat: places.get(seat, seat)
    return ReplicaSlot(meeting, 0)
