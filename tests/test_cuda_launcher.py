"""The launcher against the emulated driver, and the kernels through the real NVRTC."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import backends
import emulation
import pytest
import torch
from truth import channels_last, check_step, randomised, step

import mmsyncnorm.__main__ as self_check
from mmsyncnorm import NaiveSyncBatchNorm2d
from mmsyncnorm.ops import nvrtc
from mmsyncnorm.ops.backends import REFERENCE, Backend, backend_for, cpu_backends
from mmsyncnorm.ops.first_use_check import FirstUseCheck
from mmsyncnorm.ops.native import NativePasses
from mmsyncnorm.ops.self_check import SHAPES


def test_a_new_thread_gets_the_devices_context_and_the_stream_is_torchs():
    x, found = torch.randn(2, 4, 4, 4), []
    for ordinal in (0, 1):
        with backends.use(emulation.backend(ordinal)):
            thread = threading.Thread(
                target=lambda: found.append(check_step(NaiveSyncBatchNorm2d(4), x))
            )
            thread.start()
            thread.join()
    assert len(found) == 2
    assert emulation.driver().emulation_last_stream() == emulation.STREAM


def test_driver_failures_become_errors():
    backend = emulation.backend(compile=lambda *variant: b'not an image')
    with backends.use(backend), pytest.raises(RuntimeError, match='cuModuleLoadData failed.* 200'):
        NaiveSyncBatchNorm2d(4)(torch.randn(2, 4, 4, 4))


@pytest.mark.parametrize('arrange', [torch.clone, channels_last])
def test_the_order_of_blocks_and_threads_changes_no_bit(arrange):
    x, dy = (arrange(tensor) for tensor in torch.randn(2, 3, 4, 90, 80))
    runs = []
    with backends.use('emulation'):
        for reverse in (1, 0):
            emulation.driver().emulation_reverse_order(reverse)
            layer = randomised(NaiveSyncBatchNorm2d(4, momentum=None, activation='relu'))
            runs.append(step(layer, x, dy))
    assert all(torch.equal(runs[0][name], runs[1][name]) for name in runs[0])


def test_alignment_and_extent_reach_every_variant():
    used = set()

    def record(*variant):
        used.add(variant)
        return emulation.image(*variant)

    with backends.use(emulation.backend(compile=record)):
        for dtype in (torch.float32, torch.float16, torch.bfloat16):
            for offset in (0, 1, 2):
                memory = torch.randn(1024 + offset).to(dtype)[offset:]
                whole = memory.view(2, 8, 8, 8)
                for x in (whole, whole.movedim(-1, 1), memory[:784].view(2, 8, 7, 7)):
                    check_step(randomised(NaiveSyncBatchNorm2d(8, activation='elu')), x)
    assert used == set(nvrtc.VARIANTS)


def test_kernels_serve_only_after_passing_their_check(caplog):
    real, compiled = NativePasses.gradients, []

    def record(*variant):
        compiled.append(variant)
        return emulation.image(*variant) if variant[0] != 1 else b'not an image'

    def wrong_in_channels_last(passes, *arguments):
        dx, *others = real(passes, *arguments)
        return dx * (1.01 if passes.inner == 1 else 1), *others

    probation = FirstUseCheck(emulation.backend(compile=record).bind)
    x = torch.randn(2, 6, 4, 5)
    with mock.patch.object(NativePasses, 'gradients', wrong_in_channels_last):
        assert type(probation(x, False)) is NativePasses and not caplog.text
        assert compiled == [(0, 4, 0)]  # The variant that x itself needs.
        with backends.use(Backend('on probation', probation)):
            check_step(NaiveSyncBatchNorm2d(6), channels_last(x))
            check_step(NaiveSyncBatchNorm2d(6), x.half())
    assert 'failed their check: a relative error of 1.0e-02' in caplog.text
    assert 'failed their check: cuModuleLoadData failed' in caplog.text


@backends.needs_gpu
def test_the_real_kernels_pass_their_check():
    # Without this, the other GPU tests could pass on the reference.
    assert backend_for(torch.device('cuda', 0)) is not REFERENCE and self_check.main() == 0


@pytest.mark.parametrize(
    'settings, expected',
    [
        ({}, 'reference'),
        ({'MMSYNCNORM_BACKEND': 'auto', 'MMSYNCNORM_CUDA_SINGLE_KERNEL': '0'}, 'reference'),
        ({'MMSYNCNORM_BACKEND': ' Kernels\r'}, 'emulation'),
        ({'MMSYNCNORM_CUDA_SINGLE_KERNEL': '1'}, 'emulation'),
        ({'MMSYNCNORM_BACKEND': 'reference', 'MMSYNCNORM_CUDA_SINGLE_KERNEL': '1'}, 'reference'),
    ],
)
def test_a_gpu_gets_its_kernels_only_on_request(monkeypatch, caplog, settings, expected):
    monkeypatch.setattr(torch.version, 'cuda', '13.0')
    monkeypatch.setattr('mmsyncnorm.ops.backends.cuda_backend', lambda _: emulation.backend())
    for name in ('MMSYNCNORM_BACKEND', 'MMSYNCNORM_CUDA_SINGLE_KERNEL'):
        monkeypatch.setenv(name, settings.get(name, ''))
    chosen = settings.get('MMSYNCNORM_BACKEND')
    assert backend_for.__wrapped__(torch.device('cuda', 0)).name == expected
    assert ('set MMSYNCNORM_BACKEND=kernels' in caplog.text) == (
        expected == 'reference' and chosen != 'reference'
    )
    assert (backend_for.__wrapped__(torch.device('cpu')) is REFERENCE) == (chosen == 'reference')


def test_the_self_check_tries_kernels_that_await_a_request(capsys):
    def check(backend):
        with mock.patch.multiple(
            self_check,
            backend_for=lambda _: REFERENCE,
            awaits_opt_in=lambda _: True,
            kernels_for=lambda _: backend,
        ):
            return self_check.check_device(torch.device('cpu'))

    assert check(cpu_backends()[0])
    assert 'reference\n  with MMSYNCNORM_BACKEND=kernels: CPU kernels' in capsys.readouterr().out
    with mock.patch.object(
        NativePasses, 'moments', lambda passes, *_: passes.new_sums().fill_(1)
    ):
        assert not check(cpu_backends()[0])


def test_a_device_without_kernels_is_reported(caplog):
    assert backend_for.__wrapped__(torch.device('xpu')) is REFERENCE
    assert 'xpu runs the slow plain-torch reference' in caplog.text


@pytest.mark.slow
def test_every_variant_compiles():
    compiler = nvrtc.load()
    jobs = [(variant, 90) for variant in nvrtc.VARIANTS]
    jobs += [(variant, 75) for variant in nvrtc.VARIANTS if variant[:2] == (2, 2)]  # No bf16 there.
    with ThreadPoolExecutor(2) as pool:
        for image in pool.map(lambda job: compiler.compile(*job), jobs):
            assert image.startswith(b'\x7fELF') and b'add_grad_sums' in image


@pytest.mark.slow
def test_a_gpu_newer_than_nvrtc_gets_ptx():
    assert b'.entry forward' in nvrtc.load().compile(nvrtc.VARIANTS[4], 990)


def launches_in_a_step(x, single_kernel):
    with backends.use(emulation.backend(1, single_kernel=single_kernel)):
        before = emulation.driver().emulation_launches()
        check_step(NaiveSyncBatchNorm2d(x.size(1)), x)
        return emulation.driver().emulation_launches() - before


@pytest.mark.parametrize('arrange', [torch.clone, channels_last])
def test_a_small_step_launches_one_kernel_each_way(arrange):
    x = arrange(torch.randn(2, 16, 8, 8))
    assert launches_in_a_step(x, True) == 2 and launches_in_a_step(x, False) == 4


@pytest.mark.parametrize('shape', SHAPES, ids=str)
@pytest.mark.parametrize('arrange', [torch.clone, channels_last])
def test_the_self_check_reaches_blocks_that_share_a_channel(shape, arrange):
    x = arrange(torch.randn(shape, dtype=torch.bfloat16))
    # One more kernel each way clears their sums, or adds them up.
    assert launches_in_a_step(x, True) == 4 and launches_in_a_step(x, False) == 6
