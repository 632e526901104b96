"""tools/train.py --resume never loses a checkpoint."""

import pickle
import shutil
from fractions import Fraction
from unittest import mock

import pytest
import torch
from mmengine import Config
from mmengine.runner import CheckpointLoader
from support.commands import ROOT, tool, train
from torch.torch_version import TorchVersion

from mmsyncnorm.launch import UsageError, checkpoints
from mmsyncnorm.launch.resume import plan_resume

DIGITS = ROOT / 'configs/digits/naive_sync_bn.py'
HOOK = 'default_hooks.checkpoint'
QUICK = f'{HOOK}.interval=5', 'val_cfg=None', 'val_dataloader=None', 'val_evaluator=None'


def run(folder, steps, *options, settings=()):
    return train(DIGITS, folder, steps, *options, settings=(*QUICK, *settings))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob('*.pth')}


@pytest.fixture(scope='module')
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp('original')
    run(folder, 10)
    assert set(contents(folder)) == {'iter_5.pth', 'iter_10.pth'}
    return folder


@pytest.fixture
def copied(original, tmp_path):
    return shutil.copytree(original, tmp_path / 'copy', ignore=shutil.ignore_patterns('2*'))


@pytest.mark.parametrize(
    'pointer',
    [None, b'', b'{old}/iter_5.pth', b'\xef\xbb\xbfD:\\moved\\iter_10.pth\r\n', b'\xff\xfe\0'],
)
def test_the_newest_file_in_the_work_dir_decides(pointer, original, copied):
    (copied / 'last_checkpoint').unlink()
    if pointer is not None:
        (copied / 'last_checkpoint').write_bytes(pointer.replace(b'{old}', bytes(original)))
    before, log = contents(copied), run(copied, 11, '--resume')
    assert f'from {copied}/iter_10.pth' in log and 'resumed epoch: 0, iter: 10' in log
    assert contents(copied).items() > before.items() and contents(original) == before


def test_resume_in_the_config_is_as_safe(copied):
    (copied / 'last_checkpoint').unlink()
    assert 'iter: 10' in run(copied, 11, settings=('resume=True',))


def test_a_file_that_was_cut_off_is_passed_over(copied, caplog):
    (copied / 'iter_15.pth').write_bytes((copied / 'iter_10.pth').read_bytes()[:5000])
    assert 'iter: 10' in run(copied, 11, '--resume')
    assert 'iter_15.pth is truncated' in caplog.text


def overwrite_some_weights(path):
    weights = max(torch.load(path, weights_only=False)['state_dict'].values(), key=torch.numel)
    content = path.read_bytes()
    start = content.index(weights.numpy().tobytes())
    path.write_bytes(content[:start] + b'\x7f' * 512 + content[start + 512 :])


def test_damaged_weights_are_never_loaded(copied, caplog):
    overwrite_some_weights(damaged := copied / 'iter_10.pth')
    with pytest.raises(SystemExit, match='iter_10.pth is damaged .* CRC.. Copy it again'):
        run(copied, 11, '--resume', damaged)
    with pytest.raises(SystemExit, match='is damaged'):
        run(copied, 11, settings=(f'load_from={damaged}',))
    assert 'resumed epoch: 0, iter: 5' in run(copied, 6, '--resume')
    assert 'iter_10.pth is damaged' in caplog.text


@pytest.mark.parametrize(
    'damage',
    [lambda data: b'', lambda data: bytes(len(data)), lambda data: b'?' * 512 + data[512:]],
)
def test_a_file_whose_start_is_lost_is_passed_over(damage, copied):
    (copied / 'iter_10.pth').write_bytes(damage((copied / 'iter_10.pth').read_bytes()))
    assert planned(copied, 'auto') == f'{copied}/iter_5.pth'


def save_again(path, extra=None, **options):
    torch.save({**torch.load(path, weights_only=False), 'extra': extra}, path, **options)


def needs_trust_for_the_format_before_zip(sample):
    """torch 2.16 does."""
    torch.save(0, sample, _use_new_zipfile_serialization=False)
    try:
        torch.load(sample, weights_only=True)
    except pickle.UnpicklingError:
        return True
    return False


def test_a_file_in_torchs_format_before_zip_is_whole(copied, monkeypatch):
    save_again(path := copied / 'iter_10.pth', _use_new_zipfile_serialization=False)
    if needs_trust_for_the_format_before_zip(copied / 'sample'):
        cause_and_cure = 'not in the zipfile format.* set TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1'
        with pytest.raises(SystemExit, match=cause_and_cure):
            run(copied, 11, '--resume')
        with pytest.raises(SystemExit, match=cause_and_cure):
            tool('test.py', DIGITS, path, '--work-dir', copied / 'test')
        monkeypatch.setenv('TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD', '1')
    assert 'iter: 10' in run(copied, 11, '--resume')


@pytest.mark.skipif(not hasattr(torch.serialization, 'set_crc32_options'), reason='always has CRCs')
def test_a_file_without_checksums_is_whole(copied):
    torch.serialization.set_crc32_options(False)
    try:
        save_again(copied / 'iter_10.pth')
    finally:
        torch.serialization.set_crc32_options(True)
    assert 'iter: 10' in run(copied, 11, '--resume')


def test_torchs_switch_for_trusted_files_holds(copied, monkeypatch):
    save_again(path := copied / 'iter_10.pth', extra=Fraction(1, 3))
    with pytest.raises(UsageError, match='set TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1'):
        checkpoints.read_checkpoint(path)
    monkeypatch.setenv('TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD', '1')
    assert checkpoints.read_checkpoint(path)['extra'] == Fraction(1, 3)
    assert 'iter: 10' in run(copied, 11, '--resume')
    assert f'from {path}' in run(copied / 'new', 1, settings=(f'load_from={path}',))


FLEXIBLE = 'runner_type=FlexibleRunner', 'env_cfg.dist_cfg.backend=gloo'


@pytest.mark.parametrize('runner', [(), FLEXIBLE], ids=['Runner', 'FlexibleRunner'])
def test_resume_may_be_a_path(runner, tmp_path):
    run(tmp_path / 'first', 5, settings=runner)
    settings = *runner, f'resume={tmp_path}/first/iter_5.pth'
    assert 'resumed epoch: 0, iter: 5' in run(tmp_path / 'second', 6, settings=settings)
    with pytest.raises(SystemExit, match='and load_from=other.pth. Keep one'):
        run(tmp_path / 'second', 6, settings=(*settings, 'load_from=other.pth'))


def planned(folder, request, **checkpoint_hook):
    config = Config({'work_dir': str(folder), 'default_hooks': {'checkpoint': checkpoint_hook}})
    plan_resume(config, request)
    assert config.resume is True
    return config.load_from


def test_folders_as_deepspeed_saves_them_go_to_mmengine(tmp_path):
    for name in ('iter_5.pth', 'iter_10.pth'):
        (tmp_path / name).mkdir()
    with pytest.raises(UsageError, match='no last_checkpoint'):
        planned(tmp_path, 'auto')
    (tmp_path / 'last_checkpoint').write_text('/before/a/move/iter_10.pth')
    assert planned(tmp_path, 'auto') == f'{tmp_path}/iter_10.pth'
    assert planned(tmp_path, f'{tmp_path}/iter_5.pth') == f'{tmp_path}/iter_5.pth'


def test_remote_storage_goes_to_mmengine(copied):
    assert planned(copied, 's3://bucket/iter_20.pth') == 's3://bucket/iter_20.pth'
    (copied / 'last_checkpoint').write_text('mapped/iter_20.pth')
    assert planned(copied, 'auto', backend_args={'backend': 'petrel'}) == 'mapped/iter_20.pth'


def test_a_loader_of_ones_own_gets_its_checkpoint(copied):
    def load(name, map_location):
        return torch.load(copied / name.removeprefix('zoo:'), weights_only=False)

    with mock.patch.object(CheckpointLoader, '_schemes', dict(CheckpointLoader._schemes)):
        CheckpointLoader.register_scheme('zoo:', load)
        assert 'iter: 10' in run(copied, 11, '--resume', 'zoo:iter_10.pth')
        assert 'from zoo:iter_5.pth' in run(
            copied / 'new', 1, settings=('load_from=zoo:iter_5.pth',)
        )


@pytest.mark.parametrize('template', ['latest.pth', 'saved/step{}.pth'])
def test_names_without_a_step_or_in_a_subfolder(template, tmp_path):
    settings = (f'{HOOK}.filename_tmpl={template}',)
    run(tmp_path, 5, settings=settings)
    assert 'resumed epoch: 0, iter: 5' in run(tmp_path, 6, '--resume', settings=settings)


def test_own_names_in_another_folder(tmp_path):
    settings = f'{HOOK}.out_dir={tmp_path}/store', f'{HOOK}.filename_tmpl=step{{:03}}.ckpt'
    assert 'resumed' not in run(tmp_path / 'work', 6, '--resume', settings=settings)
    (tmp_path / 'work/last_checkpoint').unlink()
    log = run(tmp_path / 'work', 7, '--resume', settings=settings)
    assert f'from {tmp_path}/store/work/step006.ckpt' in log


def earlier_file(folder):
    return [folder / 'iter_5.pth']


def bare_weights(folder):
    torch.save({'weight': torch.ones(1)}, folder / 'bare.pth')
    return [folder / 'bare.pth']


def lost_files(folder):
    (folder / 'iter_5.pth').unlink()
    (folder / 'iter_10.pth').rename(folder / 'best_accuracy_iter_10.pth')
    return []


def second_run(folder):
    content = torch.load(folder / 'iter_5.pth', weights_only=False)
    content['meta']['time'] = '99990101_000000'
    torch.save(content, folder / 'iter_5.pth')
    (folder / 'last_checkpoint').write_text('iter_5.pth')
    return []


@pytest.mark.parametrize(
    'prepare, message',
    [
        (earlier_file, 'would overwrite later checkpoints, up to .*iter_10.pth. Give another'),
        (bare_weights, 'no training state. To start from its weights, pass .* load_from='),
        (lost_files, 'belongs to an earlier run'),
        (second_run, 'mixes two runs: iter_5.pth was saved last'),
    ],
)
def test_refusals_change_nothing(prepare, message, copied):
    arguments, before = prepare(copied), contents(copied)
    with pytest.raises(SystemExit, match=message):
        run(copied, 20, '--resume', *arguments)
    assert contents(copied) == before


def run_keeping_the_best(folder, scores, steps, *options):
    settings = 'train_cfg.val_interval=2', f'{HOOK}.interval=2', f'{HOOK}.max_keep_ckpts=2'
    settings += f'{HOOK}.save_best=accuracy', 'val_dataloader.batch_size=1000'
    results = [{'accuracy': score} for score in scores]
    with mock.patch('mmengine.evaluator.Evaluator.evaluate', side_effect=results):
        train(DIGITS, folder, steps, *options, settings=settings)
    return set(contents(folder))


def test_a_copy_tidies_only_its_own_files(tmp_path):
    old, new = tmp_path / 'old', tmp_path / 'new'
    run_keeping_the_best(old, [1, 2], 4)
    before = contents(old)
    shutil.copytree(old, new)
    names = run_keeping_the_best(new, [3], 6, '--resume')
    assert names == {'iter_4.pth', 'iter_6.pth', 'best_accuracy_iter_6.pth'}
    run_keeping_the_best(tmp_path / 'empty', [3], 6, '--resume', old / 'iter_4.pth')
    assert contents(old) == before and 'best_accuracy_iter_4.pth' in before


def test_a_later_best_file_gives_way_only_to_a_better_one(tmp_path):
    run_keeping_the_best(tmp_path, [1, 9], 4)
    (tmp_path / 'iter_4.pth').unlink()
    best = contents(tmp_path)['best_accuracy_iter_4.pth']
    run_keeping_the_best(tmp_path, [5], 4, '--resume')
    assert contents(tmp_path)['best_accuracy_iter_4.pth'] == best


def test_the_version_string_does_not_matter(copied):
    checkpoints._can_allow_logs.cache_clear()
    with mock.patch.object(torch, '__version__', TorchVersion('2.6.0a0')):
        assert 'iter: 10' in run(copied, 11, '--resume')
