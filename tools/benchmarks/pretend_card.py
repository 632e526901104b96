"""Lets ``graphs=True`` run on a CPU, with another class in place of torch's CUDA graph."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch

from mmsyncnorm.replay import card


@contextmanager
def pretend_card(graph: type, pool: Callable, reserved: Callable[[], int]) -> Iterator[None]:
    cuda: dict[str, Any] = {
        'CUDAGraph': graph,
        'graph_pool_handle': pool,
        'get_allocator_backend': lambda: 'native',
        'get_rng_state': lambda device: torch.get_rng_state(),
        'set_rng_state': lambda state, device: torch.set_rng_state(state),
        'memory_reserved': lambda device: reserved(),
        'mem_get_info': lambda device: (2**40, 2**40),
        **dict.fromkeys(('device', 'stream'), nullcontext),
        **dict.fromkeys(('Stream', 'synchronize', 'empty_cache', 'memory_allocated'), lambda *_: 0),
        **dict.fromkeys(('get_sync_debug_mode', 'set_sync_debug_mode'), lambda *_: 0),
    }
    with mock.patch.multiple(torch.cuda, **cuda), mock.patch.object(card, 'DEVICE_TYPE', 'cpu'):
        yield
