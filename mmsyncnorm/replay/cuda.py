"""Every CUDA call of a replay."""

import gc
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

DEVICE_TYPE = 'cuda'
_idle_streams: defaultdict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)


def obstacle_on(device: torch.device) -> str | None:
    if device.type != DEVICE_TYPE:
        return 'the model is not on a CUDA device'
    if torch.cuda.get_allocator_backend() != 'native':
        return "they need torch's own allocator, not cudaMallocAsync"
    return None


def free_cached_memory() -> None:
    """Also that of a pool whose graphs are gone."""
    torch.cuda.empty_cache()


def bytes_in_large_blocks(device: torch.device) -> int:
    """The allocator keeps tensors of up to 1 MiB in segments of their own."""
    return torch.cuda.memory_stats(device)['allocated_bytes.large_pool.current']


def random_state(device: torch.device) -> Tensor:
    return torch.cuda.get_rng_state(device)


def set_random_state(state: Tensor, device: torch.device) -> None:
    torch.cuda.set_rng_state(state, device)


@contextmanager
def counting_waits() -> Iterator[list[str]]:
    """Gives a list that, afterwards, holds torch's report of each wait for the GPU."""
    waits: list[str] = []
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter('always')
        torch.cuda.set_sync_debug_mode('warn')
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    waits += [str(w.message) for w in caught if 'called a synchronizing' in str(w.message)]


def _take_stream(device: torch.device) -> torch.cuda.Stream:
    """Return a stream that no living graph has used, on which cuBLAS has run in both directions.

    cuBLAS keeps a workspace for each stream and thread. Up to torch 2.11, one that it allocated in
    a capture keeps the pool from being freed (pytorch#99196). Later, the end of one graph frees
    the workspaces of all on its stream (pytorch#193402).
    """
    stream = _idle_streams[device].pop() if _idle_streams[device] else torch.cuda.Stream(device)
    with torch.cuda.stream(stream), torch.enable_grad():
        x = torch.ones(16, 16, device=device, requires_grad=True)
        torch.autograd.grad(torch.addmm(x[0], x @ x, x).sum(), x)
    return stream


class Pool:
    """Graphs that share their memory.

    A graph may overwrite whatever was not allocated when it was captured.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.size = device, 0
        self.handle, self.stream = torch.cuda.graph_pool_handle(), _take_stream(device)
        # Nothing else holds them. On torch 2.1, `reset` would free a graph a second time later.
        self.graphs: list[torch.cuda.CUDAGraph] = []

    @contextmanager
    def capture(self, name: str) -> Iterator[int]:
        """Gives the graph's number. No kernel runs."""
        graph, was_collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        torch.cuda.synchronize(self.device)
        torch.cuda.empty_cache()  # The pool cannot use what eager code has left in the cache.
        gc.disable()  # A collection might destroy another graph, which a capture forbids.
        try:
            with torch.cuda.device(self.device), torch.cuda.stream(self.stream):
                # In the default mode, the data loader's pinning thread would break the capture.
                graph.capture_begin(self.handle, capture_error_mode='thread_local')
                try:
                    yield len(self.graphs)
                except BaseException:
                    with suppress(RuntimeError):  # It would hide the first error.
                        graph.capture_end()
                    raise
                graph.capture_end()
        except RuntimeError as error:
            raise RuntimeError(
                f'{name} could not be captured as a CUDA graph, which can leave this process '
                f'unable to use the GPU. Start again with graphs=False. The cause: {error}'
            ) from error
        finally:
            if was_collecting:
                gc.enable()
        torch.cuda.synchronize(self.device)  # `capture_begin` has queued writes of its own.
        self.graphs.append(graph)
        segments = torch.cuda.memory_snapshot()
        self.size = sum(s['total_size'] for s in segments if s['segment_pool_id'] == self.handle)

    def reserve(self, size: int) -> None:
        """In a capture, start an empty pool as one segment, in which freed blocks can merge.

        Otherwise the large tensors at the end of backward fit none of the blocks freed before.
        """
        largest_to_split = torch.cuda.memory_stats(self.device)['max_split_size']
        if not self.graphs and not 0 < largest_to_split <= size:
            torch.empty(size, dtype=torch.uint8, device=self.device)

    def close(self) -> None:
        self.graphs.clear()
        _idle_streams[self.device].append(self.stream)

    def leaves_room_for_a_step(self) -> bool:
        """Eager code needs as much memory again, or more for a larger input."""
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + cached - self.size >= 1.5 * self.size
