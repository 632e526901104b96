"""recalibrate(). What the hook does with it is in openmmlab/."""

import copy
import random

import numpy as np
import pytest
import torch
from support import backends
from support.truth import assert_unchanged, error, randomised, snapshot
from torch import nn

from mmsyncnorm import SyncND, SyncNDConv2d, SyncNDLinear, recalibrate


def batches_of(count):
    return list(torch.randn(count, 6, 4, 5, 5, dtype=torch.float64).cumsum(2) + 1)


def by_definition(rows):
    """The mean and the exact whitening matrix of ``[samples, channels]``."""
    values, vectors = torch.linalg.eigh(rows.T.cov(correction=0) + 1e-5 * torch.eye(rows.size(1)))
    return rows.mean(0), vectors * values.rsqrt() @ vectors.T


def on_a_rank(rank, layer, batches):
    recalibrate(
        nn.parallel.DistributedDataParallel(layer), [x.split([1, 5])[rank] for x in batches]
    )
    return layer.running_mean, layer.running_cov_isqrt


@pytest.mark.parametrize(
    'layer',
    [
        SyncND(4, n_iter=16),
        SyncNDConv2d(4, 2, 1, n_iter=16, sampling_stride=1, freeze=True, freeze_iter=1),
    ],
)
def test_it_averages_each_batchs_statistics_over_all_ranks(ranks, layer):
    layer, batches = randomised(layer).double(), batches_of(4)
    each = [by_definition(x.movedim(1, -1).flatten(0, 2)) for x in batches]
    expected = [torch.stack(parts).mean(0) for parts in zip(*each)]
    batches.insert(0, batches[0] * torch.inf)  # It must not count.
    found = ranks(2).run(on_a_rank, layer, batches)
    recalibrate(layer, ((x, 'label') for x in batches))
    for buffers in (*found, (layer.running_mean, layer.running_cov_isqrt)):
        assert all(error(*pair) < 1e-8 for pair in zip(buffers, expected))


def test_a_later_layer_measures_what_the_averages_give_it():
    model, batches = nn.Sequential(SyncND(4), SyncND(4)).double().eval(), batches_of(3)
    first, means = copy.deepcopy(model[0]), []
    for count, x in enumerate(batches, 1):
        recalibrate(first, batches[:count])
        means.append(first(x).mean((0, 2, 3)))
    recalibrate(model, batches)
    assert error(model[1].running_mean, sum(means) / 3) < 1e-8


class Restless(nn.Module):
    """Draws from each random stream, and changes its own state."""

    def __init__(self):
        super().__init__()
        self.calls = 0
        self.register_buffer('written', torch.zeros(1))
        self.register_buffer('rebound', torch.zeros(1))
        self.register_buffer('expanded', torch.zeros(1, dtype=torch.float64).expand(3, 2))

    def forward(self, x):
        self.calls += 1
        self.written += random.random()
        self.rebound = torch.rand(1) + np.random.rand()
        return x


class Frozen(SyncND):
    def train(self, mode=True):
        return super().train(False)


def draws():
    return random.random(), np.random.rand(), torch.rand(1).item()


def seed():
    random.seed(1), np.random.seed(1), torch.manual_seed(1)


def test_eval_then_equals_training_and_nothing_else_changes():
    layers = [nn.BatchNorm2d(4), nn.Dropout(), Frozen(4), Restless(), SyncND(4), SyncNDLinear(5, 2)]
    model, (x,) = randomised(nn.Sequential(*layers)).double().eval(), batches_of(1)
    model[1].train()
    before, twin = snapshot(model), copy.deepcopy(model).eval()
    seed()
    expected = draws()
    seed()
    recalibrate(model, [{'image': x}], forward=lambda batch: model(batch['image']))
    assert draws() == expected and model[3].calls == 0
    assert [layer.training for layer in model] == [False, True, False, False, False, False]
    changed = [key for key, value in snapshot(model).items() if not torch.equal(value, before[key])]
    assert changed == [f'{n}.running_{name}' for n in (4, 5) for name in ('mean', 'cov_isqrt')]
    twin[4:].train()
    assert error(model.eval()(x), twin(x)) < 1e-10

    mean = model[4].running_mean.clone()
    model[4].train()(x)
    assert error(model[4].running_mean, mean.lerp(x.mean((0, 2, 3)), 0.1)) < 1e-10


@backends.needs_gpu
def test_a_gpus_random_stream_stays():
    model, batches = nn.Sequential(SyncND(4)).double(), batches_of(2)
    on_gpu, before = copy.deepcopy(model).cuda(), torch.cuda.get_rng_state()
    on_gpu.register_forward_hook(lambda _, __, y: torch.rand_like(y))
    recalibrate(on_gpu, batches), recalibrate(model, batches)
    assert torch.equal(torch.cuda.get_rng_state(), before)
    assert error(on_gpu[0].running_cov_isqrt, model[0].running_cov_isqrt) < 1e-10


def test_an_error_changes_nothing():
    model, (x,) = nn.Sequential(SyncND(4)).double().eval(), batches_of(1)
    before = snapshot(model)
    for batches, kind, message in [
        ([], ValueError, 'got no batch'),
        ([x, {'image': x}], TypeError, 'give the model a dict. Pass forward='),
        ([x, x[:, :3]], ValueError, r'Expected shape \(N, 4'),
    ]:
        with pytest.raises(kind, match=message):
            recalibrate(model, batches)
        assert_unchanged(model, before)
        assert not model[0].training
    with pytest.raises(ValueError, match='no whitening layer.*update_bn'):
        recalibrate(nn.BatchNorm2d(4), [x])
