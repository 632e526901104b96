"""Ways of training give with graphs what they give without."""

import copy
import inspect
import pickle

import pytest
import torch
from support.backends import needs_gpu
from support.graphs import (
    FIRST_REPLAY,
    Net,
    compare,
    images,
    loss_of,
    one_step,
    replayed_parts,
    stage,
)
from support.replicas import data_parallel
from torch import nn

from mmsyncnorm import InPlaceABN, SyncND, SyncNDConv2d, convert, fuse, revert

pytestmark = needs_gpu
BOTH = ['backbone', 'head']


def test_each_part_is_replayed_from_the_fifth_step():
    model = Net(head=stage().append(nn.Dropout(0.3)))
    assert compare(model) == [[]] * FIRST_REPLAY + [BOTH] * 4


@pytest.mark.parametrize('prepare', [convert, lambda stock: stock], ids=['ours', 'stock'])
def test_a_plain_model_is_one_part_and_its_outputs_may_be_kept(prepare):
    def step(model, number):
        kept[number:] = [model(x := images().requires_grad_())]
        kept[-1].sin().mean().backward()
        return torch.stack([*kept, x.grad])

    kept = []
    assert compare(stage(), step, prepare=prepare)[-1] == ['']


@pytest.mark.parametrize(
    'layer',
    [
        *(nn.GroupNorm(2, 4), nn.InstanceNorm2d(4, affine=True), InPlaceABN(4)),
        *(nn.BatchNorm2d(4, momentum=None), SyncND(4, block=2), SyncNDConv2d(4, 4, 3, padding=1)),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_each_family(layer):
    assert compare(Net(head=stage().append(layer)), steps=6, tolerance=1e-4)[-1] == BOTH


def test_gradient_accumulation():
    def step(model, number):
        return sum(one_step(model, number) for _ in range(3))

    assert compare(Net(), step, steps=4)[-1] == BOTH * 3


def test_amp_with_a_scaler_whose_first_steps_overflow():
    def step(model, number):
        scale = float('inf') if number < 5 else 1024.0
        with torch.autocast('cuda'):
            loss = loss_of(model, images())
        (loss * scale).backward()
        for parameter in model.parameters():
            parameter.grad.div_(scale).nan_to_num_(0, 0, 0)
        return loss

    served = compare(Net(), step, steps=9)
    assert served[5] == [] and served[6:] == [BOTH] * 3


def test_validation_frees_the_graphs_and_training_goes_on_with_new_ones():
    def step(model, number):
        if number == 6:
            with torch.no_grad():
                score = loss_of(model.eval(), images())
            assert getattr(model.forward, 'pool', None) is None
            return one_step(model.train(), number) + score
        return one_step(model, number)

    assert compare(Net(), step, steps=9)[5:] == [BOTH, [], BOTH, BOTH]


def freeze_the_backbone(model, number):
    model.backbone.requires_grad_(number >= 6).train(number >= 6)


def load_other_weights(model, number):
    if number == 6:
        model.load_state_dict({k: v * 0.5 for k, v in model.state_dict().items()})


def move_a_weight(model, number):
    if number == 6:
        model.head[0].weight.data = model.head[0].weight.data * 2


def change_an_attribute(model, number):
    model.head[1].eps = 1e-5 if number < 6 else 1.0


def add_a_hook(model, number):
    if number == 6:
        model.head[0].register_forward_hook(lambda _, inputs, output: output * number)


def swap_a_layer(model, number):
    if number == 6:
        model.head[2] = nn.SiLU()


@pytest.mark.parametrize(
    'change',
    [
        freeze_the_backbone,
        load_other_weights,
        move_a_weight,
        change_an_attribute,
        add_a_hook,
        swap_a_layer,
    ],
)
def test_a_model_that_changes_later(change):
    def step(model, number):
        change(model, number)
        return one_step(model, number)

    served = compare(Net(), step, steps=12)
    assert served[5] == BOTH and 'backbone' in served[-1]
    assert ('head' in served[-1]) == (change is not add_a_hook)


def test_a_short_last_batch():
    def step(model, number):
        loss_of(model, images(1 if number == 5 else 2)).backward()

    assert compare(Net(), step)[4:] == [BOTH, [], BOTH, BOTH]


def test_eleven_shapes_in_turn():
    sides = [side for side in (6, 3, 9, 4, 13, 5, 12, 7, 11, 8, 10) for _ in range(5)]
    sides += [*range(3, 14)] * 2

    def step(model, number):
        loss_of(model, images(side=sides[number])).backward()

    assert compare(Net(), step, len(sides), 1e-4)[-11:] == [BOTH] * 11


def test_two_forwards_before_one_backward():
    def step(model, number):
        (loss_of(model, images()) + loss_of(model, images())).backward()

    assert compare(Net(), step)[-1] == BOTH  # The second forward is eager.


def second_backward(model, loss, x):
    loss.backward(retain_graph=True)
    loss.square().backward()


def gradient_penalty(model, loss, x):
    (slope,) = torch.autograd.grad(loss, x, create_graph=True)
    (loss + slope.square().sum()).backward()


def validation_before_backward(model, loss, x):
    with torch.no_grad():
        model.eval()(x, range(1))
    model.train()
    loss.backward()


def no_backward(model, loss, x):
    pass


class Spectral(nn.Module):
    """Its output depends on a buffer that each forward moves."""

    def __init__(self):
        super().__init__()
        self.conv = nn.utils.parametrizations.spectral_norm(nn.Conv2d(4, 4, 1))

    def forward(self, x):
        return self.conv(x)


@pytest.mark.parametrize('start', [0, 6])
@pytest.mark.parametrize(
    'unusual', [second_backward, gradient_penalty, validation_before_backward, no_backward]
)
def test_a_backward_that_no_graph_can_serve(unusual, start):
    def step(model, number):
        loss = loss_of(model, x := images().requires_grad_())
        unusual(model, loss, x) if number >= start else loss.backward()
        return loss

    served = compare(Net(head=stage().extend([nn.Dropout(0.3), Spectral()])), step)
    assert served[6] == (BOTH if start else [])


class Branches(nn.Module):
    """Its backbone has two outputs, and its heads run in any order or not at all."""

    def __init__(self):
        super().__init__()
        self.backbone, self.first, self.second = TwoLevels(), stage(), stage()

    def forward(self, x, order):
        levels = self.backbone(x)
        return {name: getattr(self, name)(levels[name]).sin().mean() for name in order}


class TwoLevels(nn.Module):
    def __init__(self):
        super().__init__()
        self.early, self.late = stage(), stage()

    def forward(self, x):
        return {'first': (y := self.early(x)), 'second': self.late(y)}


@pytest.mark.parametrize('order', ['first', 'second', 'second first', 'first second'])
@pytest.mark.parametrize('apart', [False, True])
def test_parts_and_their_backwards_in_another_order(order, apart):
    def step(model, number):
        names = order.split() if number >= 5 else ['first', 'second']
        losses = list(model(images(), iter(names)).values())
        for loss in losses if apart and number >= 5 else [sum(losses)]:
            loss.backward(retain_graph=apart)

    assert compare(Branches(), step, steps=7)[4] == ['backbone', 'first', 'second']


def test_a_weight_that_is_stepped_before_backward_is_still_an_error():
    with replayed_parts():
        model = fuse(convert(Net().cuda()), graphs=True)
        for number in range(FIRST_REPLAY):
            one_step(model, number)
        loss = loss_of(model, images())
        with torch.no_grad():
            model.head[0].weight.mul_(2)
        with pytest.raises(RuntimeError, match='modified by an inplace operation'):
            loss.backward()


def test_copies_pickles_and_reverting():
    with replayed_parts() as served:
        model = fuse(convert(Net().cuda()), graphs=True)
        for number in range(FIRST_REPLAY + 1):
            one_step(model, number)
        assert list(inspect.signature(model.forward).parameters) == ['x', 'samples']
        for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            served.clear()
            other.zero_grad(), model.zero_grad()
            for number in range(FIRST_REPLAY + 1):
                one_step(other, number)
            assert served == BOTH and model.head[0].weight.grad is None
        with pytest.raises(RuntimeError, match='Use DDP, or graphs=False'):
            data_parallel(model, images().split(1))
        assert 'forward' not in vars(revert(model))
