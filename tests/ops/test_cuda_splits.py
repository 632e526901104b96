"""Tensors whose tiles need many blocks, or overflow shared memory, and cards that are busy."""

import random
from functools import partial
from unittest import mock

import pytest
import torch
from support import backends, emulation
from support.truth import (
    CASES,
    TOLERANCE,
    assert_matches,
    channels_last,
    expected_step,
    randomised,
    step,
)

from mmsyncnorm import FusedInstanceNorm2d, NaiveSyncBatchNorm2d
from mmsyncnorm.ops import _C, nvrtc
from mmsyncnorm.ops.backends import Backend
from mmsyncnorm.ops.native import NativePasses

each_type = pytest.mark.parametrize('dtype', [torch.float32, torch.bfloat16], ids=str)
each_layout = pytest.mark.parametrize('arrange', [torch.clone, channels_last])


def draw(shape, dtype, arrange, device):
    """Every pixel has another mean, so that a split that is missed or counted twice shows."""
    x, dy, residual = torch.randn(3, *shape, device=device)
    x = x + torch.linspace(0, 4, x[:, :1].numel(), device=device).view_as(x[:, :1])
    return [arrange(tensor.to(dtype)) for tensor in (x, dy + 0.5 + 0.3 * x, residual)]


def check(layer, *tensors):
    layer = randomised(layer).to(tensors[0].device)
    expected = expected_step(layer, *tensors)
    found = step(layer, *tensors)
    assert_matches(found, expected, TOLERANCE[tensors[0].dtype])
    return found


@each_type
@each_layout
@pytest.mark.parametrize('ordinal', [0, 1], ids=['few multiprocessors', 'many'])
@pytest.mark.parametrize('shape', [(3, 64, 47, 45), (4, 1, 500, 512)], ids=str)
def test_emulated_blocks_that_never_meet(ordinal, shape, dtype, arrange):
    tensors, runs = draw(shape, dtype, arrange, 'cpu'), []
    with backends.use(emulation.backend(ordinal)):
        for reverse in (1, 0):
            emulation.driver().emulation_reverse_order(reverse)
            runs.append(check(NaiveSyncBatchNorm2d(shape[1], activation='elu'), *tensors))
    assert all(torch.equal(runs[0][name], runs[1][name]) for name in runs[0])


@pytest.mark.parametrize('name', ['emulation', 'emulation-two-kernels', backends.GPU])
def test_any_rows_and_planes_are_covered_once(name):
    with backends.use(name) as device:
        for seed in range(CASES // 4):
            chance = random.Random(seed)
            count = int(2 ** chance.uniform(11, 16.5))
            rows = int(count ** chance.random())
            shape = rows, chance.choice([1, 2, 3, 4, 8]), 1, count // rows
            dtype = chance.choice([torch.float32, torch.bfloat16])
            tensors = draw(shape, dtype, chance.choice([torch.clone, channels_last]), device)
            family = chance.choice([NaiveSyncBatchNorm2d, FusedInstanceNorm2d][: 1 + (rows < 9)])
            layer = family(shape[1], affine=True, activation='elu')
            check(layer, *tensors[: chance.randint(2, 3)])


@backends.needs_gpu
@backends.needs_real_gpu('these sizes take minutes on a CPU')
@each_type
@each_layout
@pytest.mark.parametrize('shape', [(4, 64, 256, 256), (64, 520, 7, 7), (2, 72, 129, 129)], ids=str)
def test_large_tensors_on_a_gpu(shape, dtype, arrange):
    x, dy, residual = draw(shape, dtype, arrange, 'cuda')
    check(NaiveSyncBatchNorm2d(shape[1], activation='elu'), x, dy)
    check(NaiveSyncBatchNorm2d(shape[1], activation='elu'), x, dy, residual)
    check(FusedInstanceNorm2d(shape[1], affine=True), x, dy)


@backends.needs_gpu
@backends.needs_real_gpu('virtual streams never run side by side')
@each_type
@each_layout
def test_streams_that_compete_for_a_gpu_get_the_same_bits(dtype, arrange):
    # Each kernel wants the whole card, and urgent streams cut in on those that have begun.
    tensors = draw((16, 64, 224, 224), dtype, arrange, 'cuda')[:2]
    streams = [torch.cuda.Stream(priority=-(number % 4)) for number in range(8)]
    layer = randomised(NaiveSyncBatchNorm2d(64, track_running_stats=False)).cuda()
    x, dy = tensors[0].requires_grad_(), tensors[1]
    expected, found = torch.autograd.grad(layer(x), x, dy)[0], []
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**8)
            own = x.detach().requires_grad_()
            found += [torch.autograd.grad(layer(own), own, dy)[0] for _ in range(3)]
    torch.cuda.synchronize()
    assert all(torch.equal(dx, expected) for dx in found)


@backends.needs_gpu
@backends.needs_real_gpu('it runs PTX')
@each_layout
def test_the_code_for_gpus_without_asynchronous_copies(arrange):
    def compile_for_turing(*variant):
        with mock.patch.object(nvrtc.load(), 'architectures', [75]):  # So it gives PTX.
            return nvrtc.load().compile(nvrtc.Variant(*variant), 76)

    allocate = partial(torch.empty, dtype=torch.float64, device='cuda')
    gpu = _C.open_gpu('libcuda.so.1', 0, compile_for_turing, allocate)
    with backends.use(Backend('Turing', partial(NativePasses, target=gpu, threads_or_stream=int))):
        check(NaiveSyncBatchNorm2d(64), *draw((4, 64, 256, 256), torch.bfloat16, arrange, 'cuda'))
