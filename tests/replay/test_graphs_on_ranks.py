"""DDP on two ranks, whose graphs hold the layers' exchanges."""

import pytest
import torch
import torch.distributed as dist
from support.backends import needs_two_gpus
from support.graphs import Net, compare, images, loss_of, one_step, replayed_parts, stage
from support.ranks import Ranks
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from mmsyncnorm import SyncND, convert, fuse
from mmsyncnorm.replay.part import gradients_of

pytestmark = needs_two_gpus
BOTH = ['backbone', 'head']


def train_on_a_rank(rank, model, oddity, steps):
    wrappers = {}

    def step(model, number):
        if model not in wrappers:
            wrappers[model] = DistributedDataParallel(model, find_unused_parameters=True)
        side = 6 + (oddity == 'own shape' and rank)
        if rank and number == 6:
            side += oddity == 'other shape'
            if oddity == 'hook':
                model.head[0].register_forward_hook(lambda *_: None)
            if oddity == 'validates':
                with torch.no_grad():
                    model.eval()(torch.ones(2, 4, 6, 6, device='cuda'))
                model.train()
        loss = loss_of(wrappers[model], images(side=side) + rank)
        loss.backward(retain_graph=oddity == 'retains' and rank)
        return loss

    return compare(model, step, steps, 1e-4, lambda model: convert(model, sync=True))


@pytest.mark.parametrize(
    'oddity, last_steps',
    [
        (None, [BOTH] * 3),
        ('own shape', [BOTH] * 3),
        ('retains', [BOTH] * 3),
        ('other shape', [BOTH, [], BOTH]),
        ('validates', [BOTH, [], BOTH]),
        ('hook', [BOTH, ['backbone'], [], [], [], [], ['backbone', 'head.6']]),
    ],
)
def test_all_ranks_replay_or_none_does(ranks, oddity, last_steps):
    model, steps = Net(head=stage().append(SyncND(4, block=2))), 5 + len(last_steps)
    first, second = ranks(2, 'gpu').run(train_on_a_rank, model, oddity, steps)
    assert first == second and first[5:] == last_steps


def train_in_a_subgroup(rank, model):
    group = dist.new_group([0, 1])

    def prepare(model):
        convert(model, sync=True).head[1].process_group = group
        return model

    return compare(model, prepare=prepare)[-1]


def test_a_part_that_synchronises_in_a_subgroup_stays_eager(ranks):
    for served in ranks(2, 'gpu').run(train_in_a_subgroup, Net()):
        assert 'backbone' in served and not {'head', 'head.1'} & set(served)


def end_the_group(rank, model):
    with replayed_parts() as served:
        model = fuse(convert(model.cuda(), sync=True), graphs=True)
        for number in range(5):
            one_step(model, number)
        graphs = model.forward.pool.graphs
        dist.destroy_process_group()
    return served, model.forward.pool, len(graphs)


@pytest.mark.skipif(torch.__version__ < '2.7', reason='an older NCCL ends with graphs alive')
def test_the_graphs_go_before_the_process_group():
    with Ranks(2, 'nccl') as group:
        assert group.run(end_the_group, Net()) == [(BOTH, None, 0)] * 2


def train_with_a_blocking_wait(rank, model):
    return compare(model, steps=6, prepare=lambda model: convert(model, sync=True))[-1]


def test_a_part_that_would_wait_for_nccl_on_the_host_stays_eager():
    name = 'TORCH_' * (torch.__version__ >= '2.2') + 'NCCL_BLOCKING_WAIT'
    model = Net(head=stage(norm=lambda channels: nn.GroupNorm(2, channels)))
    with Ranks(2, 'nccl', **{name: '1'}) as group:
        assert group.run(train_with_a_blocking_wait, model) == [['head']] * 2


def test_the_branches_of_a_part_run_backward_in_one_order():
    """Each branch may exchange, so the order must not be left to a race of autograd's threads."""
    x, order = torch.ones(2, device='cuda', requires_grad=True), []
    for _ in range(20):
        branches = [x * 2 for _ in range(500)]
        for place, y in enumerate(branches):
            y.register_hook(lambda _, place=place: order.append(place))
        gradients_of(branches, [x.detach()] * 500, [x], False)
    assert order == list(reversed(range(500))) * 20
