"""Lets CUDA kernels serve only after they have run correctly on this card, in this process."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..compat import is_capturing
from ..host_copy import host_reads_allowed
from ..log import warn_once
from .passes import Passes
from .piecewise import bind_reference
from .self_check import SHAPES, TOLERANCES, worst_error

if TYPE_CHECKING:  # The compiled module may be missing.
    from .native import NativePasses


class FirstUseCheck:
    """Checks each type, layout and pack width at its first use, which waits for the GPU once."""

    def __init__(self, bind: Callable[[Tensor, bool], 'NativePasses']) -> None:
        self.bind = bind
        self.verdicts: dict[tuple[int, int, int], bool] = {}

    def __call__(self, x: Tensor, per_sample: bool) -> Passes:
        passes = self.bind(x, per_sample)
        variant = passes.cuda_variant
        if variant not in self.verdicts:
            if is_capturing(x):
                warn_once('CUDA kernels first ran in a graph, unchecked. Warm up before capturing.')
                return passes
            self.verdicts[variant] = self._judge(x, passes.inner == 1, variant)
        return passes if self.verdicts[variant] else bind_reference(x, per_sample)

    def _judge(self, x: Tensor, channels_last: bool, variant: tuple[int, int, int]) -> bool:
        layout = torch.channels_last if channels_last else torch.contiguous_format
        probes = (
            torch.empty(s, dtype=x.dtype, device='meta', memory_format=layout) for s in SHAPES
        )
        shape = next(p.shape for p in probes if self.bind(p, False).cuda_variant == variant)
        try:
            with host_reads_allowed(x.device):
                error = worst_error(self.bind, x.device, x.dtype, channels_last, shape)
            if error <= TOLERANCES[x.dtype]:
                return True
            fault = f'a relative error of {error:.1e}'
        except torch.cuda.OutOfMemoryError:
            raise
        except RuntimeError as failure:
            fault = str(failure)
        warn_once(
            f'{x.device} runs the slow plain-torch reference for some {x.dtype} input, because '
            f'the CUDA kernels failed their check: {fault}'
        )
        return False
