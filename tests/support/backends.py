"""The back ends that the suite runs over."""

from contextlib import contextmanager
from functools import cache
from unittest import mock

import pytest
import torch

from mmsyncnorm.compat.tensors import lazy_clone
from mmsyncnorm.core import plan
from mmsyncnorm.ops import _C, Passes, backends, piecewise
from mmsyncnorm.ops.native import NativePasses
from support import emulation, virtual_card

needs_copy_on_write = pytest.mark.skipif(
    lazy_clone is None, reason='no copy-on-write in this torch'
)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason='no CUDA device')
needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason='needs two CUDA devices')
needs_virtual_card = pytest.mark.skipif(
    not virtual_card.IS_RUNNING, reason='only a virtual card recovers from a crashed kernel'
)
needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, 'script'), reason='this torch has neither jit.script nor jit.trace'
)


def needs_real_gpu(what_for):
    """Goes beside ``needs_gpu``, on a test that a virtual card cannot run."""
    return pytest.mark.skipif(virtual_card.IS_RUNNING, reason=f'needs a real card: {what_for}')


GPU = pytest.param('gpu', marks=needs_gpu)
GPU_REFERENCE = pytest.param('gpu-reference', marks=needs_gpu)
CPU_KERNELS = _C.instruction_sets()
BEST_CPU = CPU_KERNELS[0]
KERNELS = [*CPU_KERNELS, 'emulation', 'emulation-two-kernels', GPU]
EVERY = ['reference', 'reference-in-pieces', *KERNELS, GPU_REFERENCE]
# For tests of what happens around the passes, where the instruction set plays no part. A virtual
# card runs the emulation, so that needs no place of its own.
EACH_KIND = ['reference', BEST_CPU, GPU, GPU_REFERENCE]


class SeparatePasses(NativePasses):
    """Runs a reduction and its map as two calls, as a synchronised layer does."""

    gradients = Passes.gradients

    def normalize(self, options, x, sums, *arguments):
        if sums is None and options.batch_statistics:
            sums = self.moments(options, x)
        return super().normalize(options, x, sums, *arguments)


def _in_small_pieces(x, per_sample):
    with mock.patch.multiple(piecewise, CPU_PIECE_BYTES=1, GPU_PIECE_BYTES=1, MOST_PIECES=3):
        return backends.REFERENCE.bind(x, per_sample)


@cache
def _backend(name):
    if name in ('reference', 'gpu-reference'):
        return backends.REFERENCE
    if name == 'reference-in-pieces':
        return backends.Backend(name, _in_small_pieces)
    if name.startswith('emulation'):
        return emulation.backend(passes=NativePasses if name == 'emulation' else SeparatePasses)
    return backends.cpu_backends()[CPU_KERNELS.index(name)]


@contextmanager
def on_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def spy_on(method):
    """Record the calls of one of the kernels' passes, which still run."""
    real = getattr(NativePasses, method)
    return mock.patch.object(NativePasses, method, autospec=True, side_effect=real)


def _gpu():
    return torch.device('cuda', torch.cuda.current_device())


@contextmanager
def use(name):
    """Run tensors on a back end, given as itself or by name. Yields the device to use."""
    if name == 'gpu':
        yield _gpu()
        return
    backend = _backend(name) if isinstance(name, str) else name
    with (
        mock.patch.object(backends, 'backend_for', lambda device: backend),
        mock.patch.object(plan, '_plans', {}),
    ):
        yield _gpu() if name == 'gpu-reference' else torch.device('cpu')
