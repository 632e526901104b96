"""Training and testing through the tools, on the real Runner."""

import os
import pickle
import signal
import subprocess
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from mmengine import Config
from mmengine.optim import OptimWrapper
from support import backends
from support.commands import (
    ROOT,
    command_on_a_rank,
    environment,
    evaluate,
    logged,
    run,
    tool,
    train,
)
from support.ranks import Ranks

import mmsyncnorm.__main__ as self_check
from mmsyncnorm.launch.checkpoints import read_checkpoint
from mmsyncnorm.ops.native import NativePasses

DIGITS = ROOT / 'configs/digits/naive_sync_bn.py'
TRAINED = ROOT / 'tests/data/format2/digits_naive_sync_bn.pth'


def children(pid):
    files = Path(f'/proc/{pid}/task').glob('*/children')
    return [int(child) for file in files for child in file.read_text().split()]


@pytest.mark.slow
def test_the_demo_is_killed_resumes_and_beats_local_batch_norm(tmp_path):
    command = [ROOT / 'tools/dist_train.sh', DIGITS, '2', '--work-dir', tmp_path, '--resume']
    # Killed while it validates, mmengine leaves files in the current folder.
    first = subprocess.Popen(command, cwd=tmp_path, env=environment(), stdout=subprocess.DEVNULL)
    marker = tmp_path / 'last_checkpoint'
    while first.poll() is None and not (marker.exists() and marker.read_text()):
        time.sleep(0.05)
    for pid in [*children(first.pid), first.pid]:
        os.kill(pid, signal.SIGKILL)
    assert first.wait() == -signal.SIGKILL

    output = run(*command)
    assert 'resumed epoch: 0, iter: 500' in output and 'with: CPU kernels' in output
    accuracy = logged('accuracy', output)[-1]
    assert accuracy >= 95
    early = evaluate(DIGITS, tmp_path / 'iter_500.pth', tmp_path / 'early')
    early_accuracy = logged('accuracy', early)[-1]
    checkpoint = tmp_path / 'iter_2000.pth'
    output = evaluate(DIGITS, checkpoint, tmp_path / 'final')
    assert logged('accuracy', output) == [accuracy]

    twin = DIGITS.with_name('local_bn.py')
    shorter = '--cfg-options', 'train_cfg.max_iters=500'
    output = run('tools/dist_train.sh', twin, 2, '--work-dir', tmp_path / 'local', *shorter)
    assert logged('accuracy', output)[-1] < early_accuracy - 10


def threads_after(rank, *command):
    os.environ.update(LOCAL_RANK=str(rank), WORLD_SIZE='2')
    tool(*command)
    return [path.read_text() for path in Path('/proc/self/task').glob('*/comm')]


@pytest.mark.parametrize(
    'command',
    [
        ('train.py', DIGITS, '--cfg-options', 'train_cfg.max_iters=2'),
        ('test.py', DIGITS, TRAINED),
    ],
    ids=['train', 'test'],
)
def test_no_thread_of_gloos_is_left_to_abort_the_exit(command, tmp_path):
    with Ranks(2) as group:
        for names in group.run(threads_after, *command, '--work-dir', tmp_path):
            assert names and not any('gloo' in name for name in names)


def test_amp_reaches_the_kernels_in_half_precision(tmp_path):
    with backends.spy_on('normalize') as spy:
        losses = logged('loss', train(DIGITS, tmp_path, 20, '--amp'))
    assert spy.call_args_list[0].args[2].element_size() == 2
    assert len(losses) == 2 and all(0 < loss < 10 for loss in losses)


def test_amp_takes_a_pure_python_config(tmp_path):
    text = Config.fromfile(DIGITS).pretty_text
    imports = 'from mmengine.optim import OptimWrapper\nimport mmsyncnorm.demo.digits\n'
    wrapper = "optim_wrapper = dict(type=OptimWrapper, optimizer=dict(type='SGD', lr=0.01))"
    (tmp_path / 'pure.py').write_text(f'{imports}{text}\n{wrapper}')
    assert Config.fromfile(tmp_path / 'pure.py').optim_wrapper.type is OptimWrapper
    with backends.spy_on('normalize') as spy:
        train(tmp_path / 'pure.py', tmp_path, 2, '--amp', '--local-rank=0')
    assert spy.call_args_list[0].args[2].element_size() == 2


def test_the_flexible_runner_trains_on_cpu_ranks_as_the_runner_does(ranks, tmp_path):
    weights = []
    for runner in ('Runner', 'FlexibleRunner'):
        settings = f'runner_type={runner}', 'env_cfg.dist_cfg.backend=gloo', 'train_cfg.max_iters=3'
        # The two draw their random numbers in different orders.
        settings += f'load_from={TRAINED}', 'train_dataloader.sampler.seed=0'
        options = '--work-dir', tmp_path / runner, '--cfg-options', *settings
        assert ranks(2).run(command_on_a_rank, 'train.py', DIGITS, *options) == [None, None]
        state = torch.load(tmp_path / runner / 'iter_3.pth', weights_only=False)['state_dict']
        weights.append({key.removeprefix('module.'): value for key, value in state.items()})
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_the_learning_rate_is_scaled_only_on_request(tmp_path):
    settings = 'auto_scale_lr.base_batch_size=8', 'train_dataloader.batch_size=2'
    plain = train(DIGITS, tmp_path / 'plain', 10, settings=settings)
    scaled = train(DIGITS, tmp_path / 'scaled', 10, '--auto-scale-lr', settings=settings)
    (rate,) = logged('lr', plain)
    assert rate > 0 and logged('lr', scaled) == [pytest.approx(rate / 4, rel=1e-3)]


@pytest.mark.slow
def test_two_ranks_evaluate_and_save_what_one_does(tmp_path):
    one, two = tmp_path / 'one.pkl', tmp_path / 'two ranks.pkl'
    expected = logged('accuracy', evaluate(DIGITS, TRAINED, tmp_path, '--out', one))
    output = run('tools/dist_test.sh', DIGITS, TRAINED, 2, '--work-dir', tmp_path, '--out', two)
    assert 'GPU number: 2' in output and logged('accuracy', output) == expected
    samples = pickle.loads(two.read_bytes())
    assert samples == pickle.loads(one.read_bytes())
    assert sum(each['accuracy'] for each in samples) / len(samples) == pytest.approx(*expected)


@pytest.mark.parametrize('script', ['dist_train.sh', 'dist_test.sh'])
def test_the_scripts_ask_for_a_number_of_ranks(script):
    done = subprocess.run([ROOT / 'tools' / script, 'a', 'b', 'c'], capture_output=True, text=True)
    assert done.returncode == 2 and 'RANKS_ON_THIS_MACHINE' in done.stderr


def test_a_config_saved_on_windows_gives_the_same_weights(tmp_path):
    (tmp_path / 'base.py').write_text(DIGITS.read_text(), 'utf-8-sig', newline='\r\n')
    (tmp_path / 'mine.py').write_text("_base_ = 'base.py'\n", 'utf-8-sig', newline='\r\n')
    weights = []
    for config in (DIGITS, tmp_path / 'mine.py'):
        train(config, tmp_path / config.stem, 3)
        weights.append(torch.load(tmp_path / config.stem / 'iter_3.pth', weights_only=False))
    torch.testing.assert_close(weights[0]['state_dict'], weights[1]['state_dict'], rtol=0, atol=0)


@pytest.mark.parametrize(
    'arguments, message',
    [
        (['train.py', 'absent.py'], 'no config at absent.py. Give the path'),
        (['train.py', ROOT / 'LICENSE'], 'Cannot read the config'),
        (['train.py', DIGITS, '--resume', 'absent.pth'], 'no checkpoint at absent.pth'),
        (['train.py', DIGITS, '--launcher', 'pytorch'], 'needs torchrun. Use tools/dist_train.sh'),
        (['train.py', DIGITS, '--auto-scale-lr'], r'Add auto_scale_lr = dict\(base_batch_size'),
        (['test.py', DIGITS, 'any.pth', '--out', 'a.json'], "'a.json'. .* name a .pkl"),
        (['test.py', DIGITS, 'any.pth', '--show'], 'Add one as default_hooks.visualization'),
        (['test.py', DIGITS, 'absent.pth'], 'no checkpoint at absent.pth'),
        (['test.py', DIGITS, 'any.pth', '--tta'], 'needs tta_model and tta_pipeline. Add'),
    ],
)
def test_mistakes_get_cause_and_cure(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=message):
        tool(*arguments)
    assert not list(tmp_path.iterdir())


class LooksUpAnAttribute:
    def __reduce__(self):
        return getattr, (torch.zeros(1), 'shape')


@pytest.mark.parametrize('foreign', [LooksUpAnAttribute(), Path('elsewhere')])
def test_foreign_objects_in_a_checkpoint_are_refused(tmp_path, foreign):
    torch.save({'meta': foreign}, tmp_path / 'foreign.pth')
    with pytest.raises(Exception, match='unsafe to load'):
        read_checkpoint(tmp_path / 'foreign.pth')


def test_the_self_check_passes_and_can_fail(capsys):
    assert self_check.main() == 0
    output = capsys.readouterr().out
    assert 'cpu: CPU kernels' in output and f'torch {torch.__version__}' in output
    real = NativePasses.gradients

    def slightly_wrong(*arguments):
        dx, *others = real(*arguments)
        return dx * 1.001, *others

    with mock.patch.object(NativePasses, 'gradients', slightly_wrong):
        assert self_check.main() == 1
    assert 'MISMATCH' in capsys.readouterr().out


@pytest.mark.parametrize('name', ['inplace_abn', 'encoding_sync_bn', 'fused_in'])
def test_each_family_learns_from_its_config(name, tmp_path):
    settings = 'train_dataloader.batch_size=16', 'optim_wrapper.optimizer.lr=0.1'
    log = train(DIGITS.with_name(f'{name}.py'), tmp_path, 250, settings=settings)
    assert logged('accuracy', log)[-1] > 70


@pytest.mark.parametrize('name', ['batch_norm', 'sync_nd', 'sync_nd_conv'])
def test_each_deblurring_config_sharpens_a_photo(name, tmp_path):
    settings = ('val_dataloader.dataset.photos=[chelsea]',)
    log = train(ROOT / f'configs/deblur/{name}.py', tmp_path, 120, settings=settings)
    assert logged('psnr', log)[-1] > 31.3  # The blurred photo scores 31.09.
