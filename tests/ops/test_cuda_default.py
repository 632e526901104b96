"""What a card gets with no setting: selection, compilation, the first-use check and fallbacks."""

from contextlib import contextmanager
from functools import cache
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import backends, emulation
from support.commands import ROOT, logged, train
from support.truth import assert_matches, channels_last, check_step, expected_step, randomised, step
from torch.utils._python_dispatch import TorchDispatchMode

from mmsyncnorm import FusedGroupNorm, NaiveSyncBatchNorm2d, fuse
from mmsyncnorm.activations import NONE, NUMBERS
from mmsyncnorm.device_check import check_device, check_devices
from mmsyncnorm.ops import _C, Passes, kernel_cache, nvrtc
from mmsyncnorm.ops import backends as selection
from mmsyncnorm.ops.first_use_check import CheckedPasses
from mmsyncnorm.ops.native import NativePasses
from mmsyncnorm.ops.nvrtc import INTERLEAVED, PLANES, Variant

pytestmark = backends.needs_gpu
GPU = torch.device('cuda', 0)
ALIGNED, MISALIGNED = Variant(0, 4, PLANES, NONE), Variant(0, 1, PLANES, NONE)


class Compiler:
    """Stands in front of NVRTC, notes what is compiled, and can give wrong kernels."""

    def __init__(self):
        self.real, self.compiled = nvrtc.load().compile, []
        self.broken, self.gives_garbage = None, False

    def compile(self, variant, architecture):
        self.compiled.append(variant)
        if variant == self.broken:
            variant = variant._replace(activation=NUMBERS['gelu'])
        return b'not an image' if self.gives_garbage else self.real(variant, architecture)


@contextmanager
def as_in_a_new_process(cache_folder):
    def emptied(owner, name):
        return mock.patch.object(owner, name, cache(getattr(owner, name).__wrapped__))

    compiler = Compiler()
    with (
        mock.patch.dict(
            'os.environ', MMSYNCNORM_CACHE_DIR=str(cache_folder), MMSYNCNORM_BACKEND=''
        ),
        mock.patch.object(nvrtc.load(), 'compile', compiler.compile),
        mock.patch('mmsyncnorm.core.plan._plans', {}),
        emptied(kernel_cache, 'kernel_image'),
        emptied(selection, 'backend_for'),
        emptied(selection, 'open_gpu'),
    ):
        yield compiler


@pytest.fixture
def compiler(tmp_path):
    with as_in_a_new_process(tmp_path / 'cache') as compiler:
        yield compiler


@pytest.fixture
def crash_next_kernel():
    yield lambda: emulation.driver().emulation_crash_next_kernel(1)
    emulation.driver().emulation_crash_next_kernel(0)


def launches_of(function, *arguments):
    """Count the calls of the compiled module that ran their kernels."""
    launched = []

    def counted(real):
        return lambda *given: launched.append(real(*given))

    with mock.patch.multiple(_C, forward=counted(_C.forward), backward=counted(_C.backward)):
        function(*arguments)
    return len(launched)


def on_gpu(*shape):
    return torch.randn(shape, device=GPU)


def a_step(x=None, **options):
    layer = randomised(NaiveSyncBatchNorm2d(6, **options)).cuda()
    check_step(layer, on_gpu(2, 6, 4, 4) if x is None else x)


@pytest.mark.slow
def test_the_digits_config_trains_on_the_cuda_kernels(tmp_path, caplog):
    steps, config, logs = 150, ROOT / 'configs/digits/naive_sync_bn.py', []
    settings = 'train_dataloader.batch_size=8', 'model.norm_cfg.momentum=0.1'
    launches = launches_of(lambda: logs.append(train(config, tmp_path, steps, settings=settings)))
    (log,) = logs
    assert 'with: CUDA kernels (' in log and logged('accuracy', log)[-1] > 90
    assert launches >= steps * 3 * 2 and 'reference' not in caplog.text and 'fused with relu' in log


def test_a_first_use_compiles_one_variant_and_says_so_once(compiler, caplog):
    assert launches_of(a_step) > 2 and launches_of(a_step) == 2
    assert compiler.compiled == [ALIGNED]
    (line,) = caplog.messages
    assert f'Compiling the CUDA kernels for {ALIGNED} on sm_' in line


def test_each_activation_of_a_model_is_a_variant_with_its_own_check(compiler, caplog):
    names = ['relu', 'none', 'elu']
    compiler.broken = ALIGNED._replace(activation=NUMBERS['elu'])
    for name in names * 2:
        a_step(activation=name)
    assert compiler.compiled == [ALIGNED._replace(activation=NUMBERS[name]) for name in names]
    assert caplog.text.count('failed') == caplog.text.count('activation elu failed') == 1


class Block(torch.nn.Module):
    def __init__(self, batch_norm, group_norm):
        super().__init__()
        self.frozen = batch_norm(4).requires_grad_(False).eval()
        self.group, self.last = group_norm(2, 4), batch_norm(4)
        self.convolution = torch.nn.Conv2d(4, 4, 3, padding=1, bias=False)

    def forward(self, x):
        y = F.silu(self.group(F.relu(self.frozen(x))))
        return F.silu(self.last(self.convolution(y)) + x)


@pytest.mark.parametrize('broken', [None, 'relu', 'silu'])
def test_a_fused_block_matches_torch_at_every_step(compiler, caplog, broken):
    """With one variant refused, the kernels and the reference work from each other's results."""
    if broken:
        compiler.broken = ALIGNED._replace(activation=NUMBERS[broken])
    stock = randomised(Block(torch.nn.BatchNorm2d, torch.nn.GroupNorm)).double()
    ours = fuse(Block(NaiveSyncBatchNorm2d, FusedGroupNorm).cuda())
    ours.load_state_dict(stock.state_dict())
    for _ in range(4):
        x, dy = torch.randn(2, 3, 4, 6, 6)
        results = []
        for model in ours, stock:
            leaves = [
                x.to(model.last.weight, copy=True).requires_grad_(),
                *model.group.parameters(),
                model.last.weight,
            ]
            y = model(leaves[0])
            results.append(dict(enumerate([y, *torch.autograd.grad(y, leaves, dy.to(y))])))
        assert_matches(*results, 1e-5)
    used = {variant.activation for variant in compiler.compiled}
    assert used == {NUMBERS['relu'], NUMBERS['silu']}
    assert caplog.text.count('failed their check') == bool(broken)


def test_a_later_process_compiles_nothing_and_checks_again(compiler, tmp_path, caplog):
    a_step()
    caplog.clear()
    with as_in_a_new_process(tmp_path / 'cache') as later:
        assert launches_of(a_step) > 2
    assert not later.compiled and not caplog.text


def test_the_callers_modes_do_not_see_the_check(compiler):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen[-1].append(function)
            return function(*args, **(kwargs or {}))

    layer, x, seen = NaiveSyncBatchNorm2d(6).cuda(), on_gpu(2, 6, 4, 4), []
    for _ in range(2):
        seen.append([])
        with Recorder():
            layer(x)
    assert compiler.compiled and seen[0] == seen[1]


def test_a_variant_that_fails_leaves_the_others_in_service(compiler, caplog):
    broken = Variant(0, 2, INTERLEAVED, NONE)
    compiler.broken = broken
    x = channels_last(on_gpu(2, 6, 4, 4))
    a_step(x), a_step()
    assert launches_of(a_step, x) == 0 and launches_of(a_step) == 2
    assert caplog.text.count(f'{broken} failed their check, with a relative error') == 1


def test_every_pass_can_fall_back():
    passes = {name for name in vars(NativePasses) if name in vars(Passes) and name[0] != '_'}
    assert passes <= set(vars(CheckedPasses))


def test_a_variant_that_does_not_load_falls_back(compiler, caplog):
    compiler.gives_garbage = True
    assert launches_of(a_step) == 0
    assert 'failed their check: cuModuleLoadData failed' in caplog.text


@pytest.mark.parametrize('which', ['x', 'dy', 'residual'])
def test_a_misaligned_tensor_cannot_reach_an_unchecked_variant(compiler, caplog, which):
    compiler.broken = MISALIGNED
    layer = randomised(NaiveSyncBatchNorm2d(6)).cuda()
    tensors = {name: on_gpu(2, 6, 4, 4) for name in ('x', 'dy', 'residual')}
    step(layer, *tensors.values())  # The plan for this shape is now cached.
    tensors[which] = on_gpu(193)[1:].view(2, 6, 4, 4)
    expected = expected_step(layer, *tensors.values())
    assert_matches(step(layer, *tensors.values()), expected, 1e-5)
    assert compiler.compiled == [ALIGNED, MISALIGNED] and f'{MISALIGNED} failed' in caplog.text


def test_a_capture_without_warm_up_runs_the_reference(compiler, caplog):
    layer, x = NaiveSyncBatchNorm2d(6).cuda().requires_grad_(False), on_gpu(2, 6, 4, 4)

    def capture_and_replay():
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = layer(x)
        graph.replay()
        torch.testing.assert_close(y, F.batch_norm(x, None, None, training=True))

    assert launches_of(capture_and_replay) == 0 and 'Warm up before capturing' in caplog.text
    layer(x)
    assert launches_of(capture_and_replay) == 1


@backends.needs_virtual_card
def test_a_crash_in_the_check_stops_the_run(compiler, crash_next_kernel, caplog):
    layer, x = NaiveSyncBatchNorm2d(6).cuda(), on_gpu(2, 6, 4, 4)
    crash_next_kernel()
    with pytest.raises(RuntimeError, match='can no longer use.*MMSYNCNORM_BACKEND=reference'):
        layer(x)
    assert 'runs the slow' not in caplog.text
    with pytest.raises(RuntimeError, match=r'^CUDA error: an illegal'):  # Now it came before.
        layer(x)


def lose_nvrtc(compiler, monkeypatch):
    monkeypatch.setattr(nvrtc, 'load', mock.Mock(side_effect=OSError('libnvrtc.so.12')))
    return 'NVRTC is missing'


def lose_the_driver(compiler, monkeypatch):
    monkeypatch.setattr(selection, 'CUDA_DRIVER', 'libmissing.so')
    return 'Cannot load the CUDA driver'


def outdate_the_card(compiler, monkeypatch):
    monkeypatch.setattr(nvrtc.load(), 'architectures', [999])
    return 'does not support sm_'


def break_a_kernel(compiler, monkeypatch):
    compiler.gives_garbage = True
    return 'failed their check'


@pytest.mark.parametrize('fault', [lose_nvrtc, lose_the_driver, outdate_the_card, break_a_kernel])
def test_asking_for_the_kernels_turns_a_fallback_into_an_error(compiler, caplog, fault):
    with pytest.MonkeyPatch.context() as monkeypatch:
        reason = fault(compiler, monkeypatch)
        monkeypatch.setenv('MMSYNCNORM_BACKEND', ' Kernels\r')
        with pytest.raises(RuntimeError, match=f'MMSYNCNORM_BACKEND=kernels, but .*{reason}'):
            a_step()
        monkeypatch.delenv('MMSYNCNORM_BACKEND')
        assert launches_of(a_step) == 0 and reason in caplog.text


def test_float64_and_double_backward_still_fall_back(compiler, caplog):
    with mock.patch.dict('os.environ', MMSYNCNORM_BACKEND='kernels'):
        check_step(NaiveSyncBatchNorm2d(6).cuda().double(), on_gpu(2, 6, 4, 4).double())
        assert 'float64 input runs the slow' in caplog.text and not compiler.compiled
        x, gradients = on_gpu(2, 6, 4, 4).requires_grad_(), []
        for layer in (NaiveSyncBatchNorm2d(6), torch.nn.BatchNorm2d(6)):
            (dx,) = torch.autograd.grad(layer.cuda()(x).pow(3).sum(), x, create_graph=True)
            gradients += torch.autograd.grad(dx.square().sum(), x)
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


def test_the_reference_can_be_asked_for(compiler, caplog):
    with mock.patch.dict('os.environ', MMSYNCNORM_BACKEND='reference'):
        assert launches_of(a_step) == 0 and not compiler.compiled and not caplog.text


@pytest.mark.parametrize(
    'device, cuda_version, has_kernels',
    [('cuda:0', torch.version.cuda, True), ('cuda:0', None, False), ('xpu', '13.0', False)],
    ids=['NVIDIA', 'ROCm', 'another kind'],
)
def test_only_nvidia_cards_get_them(monkeypatch, caplog, device, cuda_version, has_kernels):
    monkeypatch.setattr(torch.version, 'cuda', cuda_version)
    monkeypatch.delenv('MMSYNCNORM_BACKEND', raising=False)
    backend = selection.backend_for.__wrapped__(torch.device(device))
    assert backend.name.startswith('CUDA kernels' if has_kernels else 'reference')
    assert (f'{device} runs the slow plain-torch reference' in caplog.text) != has_kernels


@backends.needs_virtual_card
def test_the_device_check_shows_what_training_would_fall_back_from(
    compiler, crash_next_kernel, capsys
):
    with mock.patch.multiple(
        'mmsyncnorm.device_check', backend_for=selection.backend_for, SAMPLE_VARIANTS=[MISALIGNED]
    ):
        compiler.broken = MISALIGNED
        assert not check_device(GPU) and 'MISMATCH' in capsys.readouterr().out
        crash_next_kernel()
        assert not check_device(GPU) and 'FAILED' in capsys.readouterr().out


def test_the_kernels_pass_their_check():
    # Without this, the other GPU tests could pass on the reference.
    assert selection.backend_for(GPU) is not selection.REFERENCE
    assert check_devices() == 0
