"""The route through the process group's all-reduce, which checks that ranks sum the same layer."""

import time
from collections import Counter, deque
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..compat import is_capturing
from ..host_copy import HostCopy

# Collectives of different sizes abort or hang, so every message is padded to that of 2048
# channels. Two more numbers hold the tag and its square.
CAPACITY = 2 * 2048 + 2
# A larger message is announced by an empty one, this many times.
ANNOUNCEMENTS = 8


class Label(NamedTuple):
    """What a rank believes it is summing. Tags are below 2^20, so their squares add exactly."""

    tag: int
    description: str

    def matches(self, sums: list[float], ranks: int) -> bool:
        # Both hold only if every rank sent this tag, so all ranks reach the same verdict.
        return sums == [ranks * self.tag, ranks * self.tag**2]


class Mismatch(Exception):
    """Ranks sent different tags in the sum that just ended."""


def order_error(detail: str) -> RuntimeError:
    return RuntimeError(
        f'Ranks reached synchronised layers in a different order: {detail}. Every rank must run '
        'the same layers in the same order, forward and backward, with an empty batch if it has '
        'no data. MMSYNCNORM_CHECK_ORDER=0 switches this check off.'
    )


class DeferredCheck:
    """Reads a GPU's summed tags in batches, once they have arrived, so the stream never waits."""

    BATCH, SECONDS = 64, 0.05

    def __init__(self, ranks: int) -> None:
        self.ranks = ranks
        self.labels: list[Label] = []
        self.messages: list[Tensor] = []
        self.in_flight: deque[tuple[list[Label], HostCopy]] = deque()
        self.sent_at = time.monotonic()

    def add(self, label: Label, padded: Tensor) -> None:
        self.labels.append(label)
        self.messages.append(padded)
        if len(self.labels) < self.BATCH and time.monotonic() - self.sent_at < self.SECONDS:
            return
        self.in_flight.append((self.labels, HostCopy(torch.stack(self.messages)[:, -2:])))
        self.labels, self.messages, self.sent_at = [], [], time.monotonic()
        while self.in_flight and self.in_flight[0][1].has_arrived():
            labels, copy = self.in_flight.popleft()
            wrong = [
                label.description
                for label, sums in zip(labels, copy.value.tolist())
                if not label.matches(sums, self.ranks)
            ]
            if wrong:
                names = ', '.join(dict.fromkeys(wrong))
                raise order_error(f'other ranks were elsewhere while this one was at {names}')


class AllReduceRoute:
    name = 'all-reduce'

    def __init__(self, ranks: int, check_order: bool, deferred: bool) -> None:
        self.check_order, self.ranks = check_order, ranks
        self.deferred = DeferredCheck(ranks) if deferred else None
        self.trailers: dict[tuple[int, int], Tensor] = {}
        self.announced: Counter[int] = Counter()

    def sum(self, group: dist.ProcessGroup, message: Tensor, label: Label) -> Tensor:
        """Return the sum, perhaps followed by padding. The message may be overwritten."""
        # A captured graph has one order, which its warm-up steps have checked.
        if self.check_order and not is_capturing(message):
            if message.numel() <= CAPACITY:
                return self._checked_sum(group, message, label, self.deferred)
            if self.announced[label.tag] < ANNOUNCEMENTS:
                self._checked_sum(group, message[:0], label, None)
                self.announced[label.tag] += 1
        dist.all_reduce(message, group=group)
        return message

    def _checked_sum(
        self,
        group: dist.ProcessGroup,
        message: Tensor,
        label: Label,
        deferred: DeferredCheck | None,
    ) -> Tensor:
        padded = torch.cat([message, self._trailer(message, label.tag)])
        dist.all_reduce(padded, group=group)
        if deferred is not None:
            deferred.add(label, padded)
        elif not label.matches(padded[-2:].tolist(), self.ranks):
            self.announced.clear()
            raise Mismatch
        return padded

    def _trailer(self, message: Tensor, tag: int) -> Tensor:
        key = tag, message.numel()
        if key not in self.trailers:
            if len(self.trailers) >= 2048:  # Layers may come and go.
                self.trailers.clear()
            trailer = self.trailers[key] = message.new_zeros(CAPACITY + 2 - message.numel())
            trailer[-2].fill_(tag)
            trailer[-1].fill_(tag**2)
        return self.trailers[key]
