"""Under the hook, the real Runner validates and saves whitening layers with fresh statistics."""

import os
import random
from unittest import mock
from uuid import uuid4

import numpy as np
import pytest
import torch
from mmengine.hooks import Hook
from mmengine.logging import MessageHub, MMLogger
from mmengine.model import BaseDataPreprocessor, BaseModel
from mmengine.runner import Runner
from support.truth import error
from torch import nn
from torch.utils.data import DataLoader

from mmsyncnorm import SyncND, SyncNDConv2d
from mmsyncnorm.log import warn_once

HOOK = {'type': 'mmsyncnorm.FuseNormHook'}
IMAGES = torch.randn(24, 3, 4, 4, generator=torch.Generator().manual_seed(0)).cumsum(1) + 2
BY_EPOCH = {'by_epoch': True, 'max_epochs': 2}
BY_STEP = {'by_epoch': False, 'max_iters': 6, 'val_interval': 3}


class Careless(BaseDataPreprocessor):
    """Like mmdet's, it writes to its batch and remembers what it drew."""

    drawn = 0.0

    def forward(self, data, training):
        self.drawn += random.random() + np.random.rand()
        data['images'] += 1
        return data


class Net(BaseModel):
    def __init__(self):
        super().__init__(Careless())
        torch.manual_seed(0)
        self.conv, self.norm = nn.Conv2d(3, 4, 1), SyncND(4)
        frozen = SyncNDConv2d(4, 4, 1, sampling_stride=1, freeze=True, freeze_iter=1)
        self.rest = nn.Sequential(nn.BatchNorm2d(4), nn.Dropout(), frozen)
        self.validated = []

    def forward(self, images, mode):
        if mode == 'loss':
            return {'loss': (self.rest(self.norm(self.conv(images))) - 1).sin().mean()}
        self.validated.append({key: value.clone() for key, value in self.state_dict().items()})
        return list(images)


class Watch(Hook):
    priority = 'LOWEST'

    def __init__(self):
        self.steps = []

    def after_train_iter(self, runner, batch_idx, data_batch, outputs):
        model = getattr(runner.model, 'module', runner.model)
        state = [value.clone() for value in model.state_dict().values()]
        self.steps.append([data_batch['images'], model.data_preprocessor.drawn, *state])


def runner_for(folder, train_cfg, hooks, images=IMAGES, model=None, **options):
    samples, loops = [{'images': image} for image in images], {}
    for loop in ('val', 'test'):
        loader = DataLoader(samples, len(samples))
        loops |= {f'{loop}_dataloader': loader, f'{loop}_cfg': {}, f'{loop}_evaluator': []}
    by_epoch = train_cfg['by_epoch']
    return Runner(
        model or Net(),
        str(folder),
        DataLoader(samples, len(samples) // 3, shuffle=True),
        train_cfg=dict(train_cfg),
        optim_wrapper={'optimizer': {'type': 'SGD', 'lr': 3}},
        custom_hooks=hooks,
        default_hooks={
            'checkpoint': {
                'type': 'CheckpointHook',
                'by_epoch': by_epoch,
                'interval': 3 - 2 * by_epoch,
            }
        },
        randomness={'seed': 0},
        log_level='ERROR',
        experiment_name=uuid4().hex,
        **loops,
        **options,
    )


@pytest.fixture(autouse=True)
def _quick_and_apart():
    """The Runner pauses between epochs, and leaves its logger and message hub behind."""
    with (
        mock.patch('mmengine.runner.loops.time'),
        mock.patch.dict(MMLogger._instance_dict),
        mock.patch.dict(MessageHub._instance_dict),
    ):
        yield


def lag(state):
    """After whole epochs, the fresh mean is that of all images under the state's own weights."""
    mean = (IMAGES + 1).double().mean((0, 2, 3))
    expected = state['conv.weight'].double().flatten(1) @ mean + state['conv.bias']
    return error(state['norm.running_mean'], expected)


def saved_in(folder):
    return [torch.load(path, weights_only=False)['state_dict'] for path in folder.glob('*.pth')]


@pytest.mark.parametrize('train_cfg', [BY_EPOCH, BY_STEP], ids=['by epoch', 'by step'])
@pytest.mark.parametrize('averages_buffers', [None, False, True], ids=['no EMA', 'EMA', 'buffers'])
def test_fresh_statistics_and_the_same_training(train_cfg, averages_buffers, tmp_path, caplog):
    ema = {'type': 'EMAHook', 'momentum': 0.3, 'update_buffers': averages_buffers}
    hooks, watches = [HOOK] + [ema] * (averages_buffers is not None), (Watch(), Watch())
    with mock.patch('mmsyncnorm.openmmlab.hook.add_recalibration'):
        lagging = runner_for(tmp_path / 'lag', train_cfg, [*hooks, watches[0]]).train()
    assert min(map(lag, lagging.validated)) > 0.1
    caplog.clear(), warn_once.cache_clear()

    runner = runner_for(tmp_path, train_cfg, [*hooks, watches[1]])
    model = runner.train()
    torch.testing.assert_close(watches[1].steps, watches[0].steps, rtol=0, atol=0)
    runner.test()
    states = [*model.validated, *saved_in(tmp_path), model.state_dict()]
    assert len(states) == 6 and max(map(lag, states)) < 1e-5 and not caplog.text
    for ours, theirs in zip(model.validated, lagging.validated):
        assert torch.equal(ours['conv.weight'], theirs['conv.weight'])

    stored = tmp_path / 'lag' / ('epoch_2.pth' if train_cfg['by_epoch'] else 'iter_6.pth')
    with mock.patch.dict(os.environ, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD='1'):
        runner.load_checkpoint(str(stored))
    runner.test()
    assert lag(model.validated[-1]) > 0.1  # A checkpoint is tested as it is.


def train_on_a_rank(rank, folder):
    os.environ.update(LOCAL_RANK=str(rank), WORLD_SIZE='2')
    MMLogger._instance_dict.clear()
    model = Net()
    model.rest[0] = nn.Identity()
    wrapper = {'type': 'MMDistributedDataParallel', 'device_ids': None, 'broadcast_buffers': False}
    options = {'launcher': 'pytorch', 'cfg': {'model_wrapper_cfg': wrapper}}
    rarely_validates = {**BY_EPOCH, 'val_interval': 2}
    runner_for(folder, rarely_validates, [HOOK], IMAGES[rank::2], model, **options).train()
    return model.validated


def test_every_rank_measures_for_the_one_that_saves(ranks, tmp_path):
    first, second = ranks(2).run(train_on_a_rank, tmp_path)
    states = [*first, *second, *saved_in(tmp_path)]
    assert len(states) == 4 and max(map(lag, states)) < 1e-5


def test_without_the_hook_the_log_says_once_what_to_add(tmp_path, caplog):
    SyncND(3)(IMAGES)
    assert not caplog.text
    runner_for(tmp_path, BY_EPOCH, []).train()
    assert caplog.text.count("dict(fuse=dict(type='mmsyncnorm.FuseNormHook'))") == 1


class OwnStep(Net):
    def train_step(self, data, optim_wrapper):
        return super().train_step(data, optim_wrapper)


class SavesByItself(Hook):
    def after_train_iter(self, runner, **_):
        runner.save_checkpoint(runner.work_dir, 'own.pth')


def test_statistics_that_the_hook_cannot_renew_are_named(tmp_path, caplog):
    runner_for(tmp_path, BY_EPOCH, [HOOK], model=OwnStep()).train()
    assert len(caplog.records) == caplog.text.count('own train_step') == 1
    runner_for(tmp_path, BY_EPOCH, [HOOK, SavesByItself()]).train()
    assert caplog.text.count('no CheckpointHook saves') == 1
