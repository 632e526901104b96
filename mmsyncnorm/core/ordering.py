"""Keeps backward's exchanges in the order of an unfused model, which another rank may be running.

Autograd runs nodes in the reverse order of their making. A norm that waits for an add makes its
node late, so it stops waiting before the next layer exchanges anything.
"""

import threading
import weakref
from typing import Protocol


class Waiter(Protocol):
    def stop_waiting(self) -> None: ...


class _Thread(threading.local):
    waiter: 'weakref.ref[Waiter] | None' = None


_thread = _Thread()


def wait(waiter: Waiter) -> None:
    _thread.waiter = weakref.ref(waiter)


def before_exchange() -> None:
    reference = _thread.waiter
    if reference is not None:
        _thread.waiter, waiter = None, reference()
        if waiter is not None:
            waiter.stop_waiting()
