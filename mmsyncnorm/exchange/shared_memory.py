"""The transport for CPU ranks on one machine.

The memory is an anonymous file, which the other ranks open through ``/proc``. It has no name in
any file system, so nothing is left behind however the ranks end.
"""

import ctypes
import fcntl
import mmap
import os
import uuid
from contextlib import suppress
from datetime import timedelta
from typing import IO

import torch
import torch.distributed as dist
from torch import Tensor

from ..log import warn_once
from .groups import gather
from .transport import Label, Mismatch, Transport, missing_rank_error

_MISMATCH, _DIED = 1, 2  # Of csrc/shared_sum.h.


class SharedMemory(Transport):
    name = 'shared memory'

    def __init__(
        self, file: IO[bytes], group: dist.ProcessGroup, timeout: timedelta, check_order: bool
    ) -> None:
        from ..ops import _C

        super().__init__(torch.device('cpu'))
        self.file, self.check_order, self._sum = file, check_order, _C.shared_sum
        self.memory = mmap.mmap(file.fileno(), _C.shared_memory_size(group.size()))
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, group.rank())
        address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        self.seconds = timeout.total_seconds()
        self.group = address, group.rank(), group.size(), file.fileno(), self.seconds
        self.failure: str | None = None

    def send(self, group: dist.ProcessGroup, buffer: Tensor, label: Label) -> None:
        if self.failure is None:
            # Stands if the wait is interrupted, after which this rank is out of step for good.
            self.failure = 'an earlier exchange was interrupted'
            tag = label.tag if self.check_order else 0
            status, rank = self._sum(self.group, tag, buffer.data_ptr(), label.size)
            self.failure = None
            if status == _MISMATCH:
                raise Mismatch
            if not status:
                return
            what = 'has ended' if status == _DIED else f'did not come in {self.seconds:.0f} s'
            self.failure = f'rank {rank} of the group {what}'
        raise missing_rank_error(label.description, self.failure)


def _create(ranks: int) -> tuple[IO[bytes], str]:
    from ..ops import _C

    name = f'mmsyncnorm-{uuid.uuid4().hex}'
    # Some conda builds of Python lack os.memfd_create. The flag is MFD_CLOEXEC.
    descriptor = ctypes.CDLL(None).memfd_create(name.encode(), 1)
    if descriptor < 0:
        raise OSError('memfd_create failed')
    file = os.fdopen(descriptor, 'r+b')
    os.posix_fallocate(file.fileno(), 0, _C.shared_memory_size(ranks))
    return file, name


def _attach(path: str, name: str) -> IO[bytes]:
    # On another machine, or in another container, that path is some other process's file.
    if name not in os.readlink(path):
        raise FileNotFoundError(path)
    return open(path, 'r+b')


def agree_on_transport(
    group: dist.ProcessGroup, timeout: timedelta, is_wanted: bool, check_order: bool
) -> tuple[SharedMemory | None, bool]:
    """Return the transport if every rank can take it, and whether all want the order checked."""
    file, address, transport = None, None, None
    unavailable = OSError, ImportError, AttributeError  # memfd_create is Linux's.
    if is_wanted and group.rank() == 0:
        with suppress(*unavailable):
            file, name = _create(group.size())
            address = f'/proc/{os.getpid()}/fd/{file.fileno()}', name
    addresses, wishes, checks = zip(*gather(group, (address, is_wanted, check_order)))
    if not all(wishes):
        return None, all(checks)
    if addresses[0] is not None:
        with suppress(*unavailable):
            transport = SharedMemory(file or _attach(*addresses[0]), group, timeout, all(checks))
    if not all(gather(group, transport is not None)):
        warn_once('These CPU ranks cannot share memory, so they use the slower all-reduce.')
        transport = None
    return transport, all(checks)
