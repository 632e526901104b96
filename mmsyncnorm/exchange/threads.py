"""Tells whether another replica may still come. One that raised elsewhere sends no word."""

import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FrameType

# Time for DataParallel to start the other threads.
GRACE_SECONDS = 1.0
_THREAD_PLUMBING = ('threading', 'concurrent.futures.thread')


def _frames(frame: FrameType | None) -> list[FrameType]:
    """Return a thread's own frames, from the one that it was started for."""
    frames = []
    while frame is not None:
        if frame.f_globals.get('__name__') not in _THREAD_PLUMBING:
            frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


class Siblings:
    """The threads that run the same function as this one."""

    _waiting: set[int] = set()
    _left_alone = threading.local()

    def __init__(self) -> None:
        self.last_seen = time.monotonic()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self._waiting.add(threading.get_ident())
        try:
            yield
        finally:
            self.release([threading.get_ident()])

    @classmethod
    def release(cls, threads: Iterable[int]) -> None:
        cls._waiting.difference_update(threads)

    def are_gone(self) -> bool:
        """Whether each of them has ended, or is itself waiting for others."""
        own = _frames(sys._getframe())
        own_code = [frame.f_code for frame in own]
        for thread, top in sys._current_frames().items():
            code = [frame.f_code for frame in _frames(top)]
            if (
                thread not in self._waiting
                and code
                and (code[0] in own_code or own_code[0] in code)
            ):
                self.last_seen = time.monotonic()
                return False
        # Having waited in vain once in this task, do not wait again at every later layer.
        if time.monotonic() - self.last_seen > GRACE_SECONDS:
            self._left_alone.task = own[0]
        return getattr(self._left_alone, 'task', None) is own[0]
