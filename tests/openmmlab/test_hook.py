"""FuseNormHook in a single process. Real models on two ranks are in stock/."""

import pytest
import torch
from mmengine.model import BaseModel
from mmengine.runner import Runner
from torch import nn
from torch.utils.data import DataLoader

from mmsyncnorm import FusedBatchNorm2d, FuseNormHook, NaiveSyncBatchNorm2d
from mmsyncnorm.conversion.outcomes import outcomes


class Net(BaseModel):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.ReLU())
        self.seen = []

    def init_weights(self):
        self.seen.append(type(self.body[1]))

    def forward(self, images, mode):
        self.seen.append((type(self.body[1]), self.body[1].fusion))
        return {'loss': self.body(images).sum()} if mode == 'loss' else list(images)


def runner_for(folder, **options):
    loader = DataLoader([{'images': image} for image in torch.randn(4, 3, 2, 2)], 2)
    loops = {}
    for loop in ('val', 'test'):
        loops |= {f'{loop}_dataloader': loader, f'{loop}_cfg': {}, f'{loop}_evaluator': []}
    return Runner(
        Net(),
        str(folder),
        loader,
        train_cfg={'by_epoch': True, 'max_epochs': 2},
        optim_wrapper={'optimizer': {'type': 'SGD', 'lr': 0.1}},
        custom_hooks=[{'type': 'mmsyncnorm.FuseNormHook', **options}],
        **loops,
    )


def test_it_acts_once_after_the_weights_are_initialised(tmp_path):
    model = runner_for(tmp_path).train()
    initialised, *steps = model.seen
    assert initialised is nn.BatchNorm2d
    assert steps == [(FusedBatchNorm2d, model.body[1].fusion)] * 8
    assert outcomes(model)['body.1'][0] == 'relu' and (model.body[1].weight != 1).any()


@pytest.mark.parametrize('loop', ['val', 'test'])
def test_it_acts_without_a_training(loop, tmp_path):
    runner = runner_for(tmp_path, sync=True)
    getattr(runner, loop)()
    cls, fusion = runner.model.seen[0]
    assert cls is NaiveSyncBatchNorm2d and fusion is not None


def test_a_word_is_no_switch():
    with pytest.raises(ValueError, match="sync is 'no'. Set it to True or False"):
        FuseNormHook(sync='no')
