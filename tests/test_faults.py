"""Ranks that disagree or die, and a kernel cache in a bad state."""

import copy
import os
import time

import backends
import pytest
import torch
import torch.distributed as dist
from families import SYNCHRONISED, make
from ranks import RankError, Ranks
from torch import nn
from truth import assert_unchanged, snapshot

from mmsyncnorm import NaiveSyncBatchNorm1d
from mmsyncnorm.exchange.all_reduce import AllReduceRoute, DeferredCheck, Label
from mmsyncnorm.ops import kernel_cache

ROUTES = [{}, {'MMSYNCNORM_SHARED_MEMORY': '0'}]
each_route = pytest.mark.parametrize('route', ROUTES, ids=['default', 'all-reduce'])


class TwoLayers(nn.Module):
    def __init__(self, first, second):
        super().__init__()
        self.head, self.neck = first, second

    def forward(self, swapped):
        layers = [self.neck, self.head] if swapped else [self.head, self.neck]
        return [layer(self.input_for(layer)).sum() for layer in layers]

    @staticmethod
    def input_for(layer):
        shape = (3, layer.num_features) if type(layer) is NaiveSyncBatchNorm1d else (3, 4, 5, 5)
        return torch.randn(shape, device=layer.running_mean.device, requires_grad=True)


def swap_on_one_rank(rank, model, good_steps):
    for _ in range(good_steps):
        model(False)
    before = snapshot(model)
    with pytest.raises(RuntimeError, match='different order') as caught:
        model(rank == 1)
    assert_unchanged(model, before)
    sum(model(False)).backward()
    return str(caught.value)


@each_route
@pytest.mark.parametrize('good_steps', [0, 3])
def test_a_different_order_names_the_layers_and_moves_nothing(ranks, route, good_steps):
    pairs = [(make(family), make(family)) for family in SYNCHRONISED]
    pairs += [(NaiveSyncBatchNorm1d(4), NaiveSyncBatchNorm1d(size)) for size in (9, 5000)]
    for pair in pairs:
        for message in ranks(3, **route).run(swap_on_one_rank, TwoLayers(*pair), good_steps):
            assert "rank 0 is at 'head' (forward" in message and "rank 1 is at 'neck'" in message


def swap_bare_layers(rank):
    layers = [NaiveSyncBatchNorm1d(4) for _ in range(2)]
    for layer in layers[:: -1 if rank else 1]:
        layer(torch.randn(3, 4))


def swap_backward(rank):
    for loss in TwoLayers(make('naive'), make('naive'))(False)[:: -1 if rank else 1]:
        loss.backward()


@each_route
@pytest.mark.parametrize('swap', [swap_bare_layers, swap_backward])
def test_layers_outside_a_model_and_backward_are_checked_too(ranks, route, swap):
    for outcome in ranks(2, **route).attempt(swap):
        assert outcome.type is RuntimeError and 'different order' in outcome.message


def build_extra_layers(rank):
    layers = []
    for _ in range(3):
        if rank == 0:
            copy.deepcopy(make('naive')).eval()(torch.randn(2, 4, 3, 3))
        layers.append(make('naive'))
    model = TwoLayers(*layers[:2])
    sum((nn.Sequential(model)[0] if rank else model)(False)).backward()
    layers[2](torch.randn(2, 4, 3, 3))
    return [layer.running_mean.tolist() for layer in layers]


def test_extra_layers_on_one_rank_raise_no_alarm(ranks):
    first, second = ranks(2).run(build_extra_layers)
    assert first == second


def swap_unchecked(rank):
    return len(TwoLayers(make('naive'), make('naive'))(rank == 1))


@each_route
def test_the_check_can_be_switched_off(route):
    with Ranks(2, MMSYNCNORM_CHECK_ORDER='0', **route) as group:
        assert group.run(swap_unchecked) == [2, 2]


def sum_with_the_late_check(rank):
    route = AllReduceRoute(2, check_order=True, deferred=True)
    labels = [Label(5, 'head'), Label(9, 'neck')]
    for step in range(3 * DeferredCheck.BATCH):
        route.deferred.sent_at = time.monotonic()  # Both ranks then read at the same step.
        label = labels[(step + (rank and step in (70, 71))) % 2]
        assert route.sum(dist.group.WORLD, torch.ones(3).double(), label)[:3].tolist() == [2] * 3


def test_the_late_check_that_gpus_use(ranks):
    for outcome in ranks(2).attempt(sum_with_the_late_check):
        assert 'different order' in outcome.message
        assert 'head' in outcome.message and 'neck' in outcome.message


def swap_on_gpus(rank):
    model = TwoLayers(make('naive'), make('naive')).cuda()
    for _ in range(4):
        model(rank == 1)
        torch.cuda.synchronize()
        dist.barrier()
        time.sleep(0.2)


@backends.needs_gpu
def test_a_different_order_on_gpus():
    with Ranks(2, 'nccl', timeout=20) as group:
        messages = [getattr(outcome, 'message', '') for outcome in group.attempt(swap_on_gpus)]
    assert any('different order' in message and 'head' in message for message in messages)


def leave_after_a_step(rank, dies):
    layer, x = make('naive'), torch.randn(2, 4, 3, 3)
    layer(x)
    if rank != 1:
        layer(x)
    elif dies:
        os._exit(1)


@each_route
@pytest.mark.parametrize('dies', [True, False], ids=['dies', 'skips'])
def test_a_missing_rank_ends_the_others(route, dies):
    with Ranks(3, timeout=4, **route) as group:
        first, missing, last = group.attempt(leave_after_a_step, dies)
    assert missing is None
    for outcome in (first, last):
        assert isinstance(outcome, RankError) and issubclass(outcome.type, RuntimeError)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv('MMSYNCNORM_CACHE_DIR', str(tmp_path / 'cache'))
    return tmp_path / 'cache'


@pytest.mark.parametrize(
    'damage', [lambda data: b'', lambda data: data[:-1], lambda data: data[:-1] + b'?']
)
def test_a_damaged_cache_entry_is_built_again(cache, damage):
    assert kernel_cache.cached(b'key', lambda: b'first') == b'first'
    assert kernel_cache.cached(b'key', lambda: b'second') == b'first'
    (entry,) = cache.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert kernel_cache.cached(b'key', lambda: b'third') == b'third'
    assert kernel_cache.cached(b'key', lambda: b'fourth') == b'third'


def test_a_cache_that_cannot_be_written_is_reported(cache, caplog):
    cache.touch()  # Permissions would not stop root.
    assert kernel_cache.cached(b'key', lambda: b'image') == b'image'
    assert 'Set MMSYNCNORM_CACHE_DIR to a writable folder' in caplog.text


def fill_the_cache(rank, folder):
    os.environ['MMSYNCNORM_CACHE_DIR'] = str(folder)
    dist.barrier()
    images = [bytes([key]) * 200_000 for key in range(50)]
    return all(
        kernel_cache.cached(image[:1], lambda image=image: image) == image for image in images
    )


def test_ranks_may_fill_the_cache_at_once(ranks, cache):
    assert ranks(3).run(fill_the_cache, cache) == [True] * 3
    assert [path.suffix for path in cache.iterdir()] == ['.kernel'] * 50
