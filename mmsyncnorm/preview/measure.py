"""Measures the time and the memory of a step, on a CPU or a GPU."""

import os
import statistics
import time
from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple
from unittest import mock

import torch

from ..compat.compiler import never_compiled

_BACKWARD_STARTS = 'mmsyncnorm: backward starts'


class Growth(NamedTuple):
    """Of the allocator, in bytes."""

    at_backward: int  # What forward has kept for it.
    at_end: int  # While the step's result lives.
    peak: int


def seconds_per_call(step: Callable[[], Any], device: torch.device, calls: int = 1) -> float:
    wait = torch.cuda.synchronize if device.type == 'cuda' else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    wait()
    return (time.perf_counter() - start) / calls


def median_and_spread(times: list[float]) -> tuple[float, float | None]:
    """The spread is the distance from the 10th to the 90th percentile, over the median."""
    if len(times) == 1:
        return times[0], None
    deciles = statistics.quantiles(times, n=10, method='inclusive')
    return deciles[4], (deciles[-1] - deciles[0]) / deciles[4]


def _noting_backward(step: Callable[[], Any], note: Callable[[], None]) -> Any:
    backward = torch.autograd.backward

    @never_compiled
    def noted(*args: Any, **kwargs: Any) -> None:
        note()
        backward(*args, **kwargs)

    with mock.patch.object(torch.autograd, 'backward', noted):
        return step()


def _growth_on_gpu(step: Callable[[], Any]) -> Growth:
    torch.cuda.reset_peak_memory_stats()
    start, at_backward = torch.cuda.memory_allocated(), []
    result = _noting_backward(step, lambda: at_backward.append(torch.cuda.memory_allocated()))
    at_end, peak = torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()
    del result
    return Growth([*at_backward, at_end][0] - start, at_end - start, peak - start)


def _growth_on_cpu(step: Callable[[], Any]) -> Growth:
    def note() -> None:
        with torch.autograd.profiler.record_function(_BACKWARD_STARTS):
            pass

    os.environ.setdefault('KINETO_LOG_LEVEL', '6')  # The profiler would log each start and stop.
    with torch.autograd.profiler.profile(profile_memory=True) as profiler:
        result = _noting_backward(step, note)
    del result
    assert profiler is not None and profiler.kineto_results is not None
    events: list[Any] = profiler.kineto_results.events()  # In the order of their start.
    names = [event.name() for event in events]
    changes = (event.nbytes() if name == '[memory]' else 0 for event, name in zip(events, names))
    levels = list(accumulate(changes, initial=0))
    at_backward = names.index(_BACKWARD_STARTS) if _BACKWARD_STARTS in names else -1
    return Growth(levels[at_backward], levels[-1], max(levels))


def growth(step: Callable[[], Any], device: torch.device) -> Growth:
    return _growth_on_gpu(step) if device.type == 'cuda' else _growth_on_cpu(step)


def allocated(step: Callable[[], Any], device: torch.device) -> tuple[int, int]:
    """Return the allocator's growth in bytes: while the step's result lives, and at its peak."""
    return growth(step, device)[1:]


def largest_that_fits(fits: Callable[[int], bool], guess: int, most: int) -> int:
    """Doubles, then bisects to within 3%. Returns 0 if nothing fits."""
    low, high = 0, min(guess, most)
    while fits(high):
        if high == most:
            return most
        low, high = high, min(2 * high, most)
    while high - low > max(1, low // 32):
        middle = (low + high) // 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low
