"""Brings a value from a GPU to the host without waiting for it."""

import torch
from torch import Tensor


class HostCopy:
    """``value`` may be read once ``has_arrived()`` is true, or after ``wait()``."""

    def __init__(self, tensor: Tensor) -> None:
        self.value = tensor.contiguous().to('cpu', non_blocking=tensor.is_cuda)
        self._event = None
        if tensor.is_cuda:
            self._event = torch.cuda.current_stream(tensor.device).record_event()

    def has_arrived(self) -> bool:
        return self._event is None or self._event.query()

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()
