"""The route for GPU ranks on one machine: a kernel adds the messages through the cards' memory.

The host never waits for it, and so learns of a failure at a later sum. Until then sums give NaN.
"""

import ctypes
import socket
from collections import Counter
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from ..compat import is_capturing
from ..log import warn_once
from ..ops.backends import open_gpu
from .all_reduce import ANNOUNCEMENTS, CAPACITY, Label, order_error
from .groups import gather

_MISMATCH = 1  # Of csrc/cuda/peers.h.


class PeerMemoryRoute:
    name = 'peer memory'

    def __init__(
        self, device: torch.device, group: dist.ProcessGroup, timeout: timedelta, check_order: bool
    ) -> None:
        from ..ops import _C

        self.index, self.check_order, self._sum = device.index, check_order, _C.peer_sum
        self.seconds = timeout.total_seconds()
        self.pinned = torch.zeros(3, dtype=torch.int64, device='cpu', pin_memory=True)
        address = self.pinned.data_ptr()
        self.report = (ctypes.c_int64 * 3).from_address(address)
        gpu = open_gpu(device)
        self.peers = _C.open_peers(gpu, group.rank(), group.size(), self.seconds, address)
        self.stream = torch.cuda.current_stream(device)
        self.labels: dict[int, Label] = {}
        self.announced: Counter[int] = Counter()

    def sum(self, group: dist.ProcessGroup, message: Tensor, label: Label) -> Tensor:
        if message.numel() <= CAPACITY:
            self._add(message, label)
            return message
        # An all-reduce of different sizes would hang, so the first ones wait for the verdict.
        self._add(message[:0], label)
        if self.announced[label.tag] < ANNOUNCEMENTS and not is_capturing(message):
            self.announced[label.tag] += 1
            self.stream.synchronize()
            self._raise_any_failure()
        dist.all_reduce(message, group=group)
        return message

    def _add(self, message: Tensor, label: Label) -> None:
        self._raise_any_failure()
        stream = torch._C._cuda_getCurrentRawStream(self.index)
        if stream != self.stream.cuda_stream and not is_capturing(message):
            earlier, self.stream = self.stream, torch.cuda.current_stream(self.index)
            self.stream.wait_stream(earlier)
        tag = label.tag if self.check_order else 0
        self.labels[tag] = label
        self._sum(self.peers, stream, tag, message.data_ptr(), message.numel())

    def _raise_any_failure(self) -> None:
        if not self.report[0]:
            return
        status, rank, tag = self.report
        place = self.labels[tag].description if self.check_order else 'a layer'
        if status == _MISMATCH:
            raise order_error(f'rank {rank} was elsewhere while this one was at {place}')
        raise RuntimeError(
            f'Cannot synchronise {place}: rank {rank} of the group did not come in '
            f'{self.seconds:.0f} s. Look in the log of each rank, and run every synchronised layer '
            'on every rank.'
        )


def agree_on_route(
    device: torch.device,
    group: dist.ProcessGroup,
    timeout: timedelta,
    is_wanted: bool,
    check_order: bool,
) -> tuple[PeerMemoryRoute | None, bool]:
    """Return the route if every rank wants it and can take it, and whether to check the order."""
    wishes, checks, hosts = zip(*gather(group, (is_wanted, check_order, socket.gethostname())))
    if not all(wishes):
        if is_wanted:
            warn_once('MMSYNCNORM_PEER_MEMORY is not set on every rank, so all use the all-reduce.')
        return None, all(checks)
    route, ticket = None, b''
    obstacle = 'They are on several machines.' if len(set(hosts)) > 1 else ''
    try:
        from ..ops import _C

        if not obstacle:
            route = PeerMemoryRoute(device, group, timeout, all(checks))
            ticket = _C.peer_ticket(route.peers)
    except (ImportError, OSError, RuntimeError) as error:
        obstacle = str(error)
    tickets = gather(group, ticket)
    try:
        if route is not None and all(tickets):
            _C.connect_peers(route.peers, b''.join(tickets))
    except RuntimeError as error:
        obstacle = str(error)
    obstacle = max(gather(group, obstacle))
    if obstacle:
        warn_once(f'These GPU ranks cannot share memory, so they use the all-reduce. {obstacle}')
    return None if obstacle else route, all(checks)
