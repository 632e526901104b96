"""Measures the time and the memory of a step, on a CPU or a GPU."""

import os
import time
from collections.abc import Callable
from typing import Any

import torch


def seconds_per_call(step: Callable[[], Any], device: torch.device, calls: int = 1) -> float:
    wait = torch.cuda.synchronize if device.type == 'cuda' else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    wait()
    return (time.perf_counter() - start) / calls


def allocated(step: Callable[[], Any], device: torch.device) -> tuple[int, int]:
    """Return the allocator's growth in bytes: while the step's result lives, and at its peak."""
    if device.type == 'cuda':
        torch.cuda.reset_peak_memory_stats()
        start = torch.cuda.memory_allocated()
        result = step()
        return torch.cuda.memory_allocated() - start, torch.cuda.max_memory_allocated() - start
    os.environ.setdefault('KINETO_LOG_LEVEL', '6')  # The profiler would log each start and stop.
    with torch.autograd.profiler.profile(profile_memory=True) as profiler:
        result = step()
    del result
    assert profiler is not None and profiler.kineto_results is not None
    events: list[Any] = [e for e in profiler.kineto_results.events() if e.name() == '[memory]']
    held = peak = 0
    for event in events:
        held += event.nbytes()
        peak = max(peak, held)
    return held, peak
