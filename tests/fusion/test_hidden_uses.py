"""Uses of a norm's output that skip Python's tensor functions, and changes that come late."""

import pytest
import torch
import torch.nn.functional as F
from support.random_forward import mask_a_channel
from torch import nn
from torch.utils.checkpoint import checkpoint

from mmsyncnorm import convert, fuse
from mmsyncnorm.conversion.outcomes import outcomes
from mmsyncnorm.fusion import recipes

pytestmark = pytest.mark.filterwarnings(
    'ignore:To copy construct', 'ignore:Using a non-full backward hook'
)
LATE = 5


class Net(nn.Module):
    def __init__(self, body, inplace):
        super().__init__()
        self.conv, self.head = nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.Conv2d(4, 4, 1)
        self.norm, self.act, self.body, self.step = nn.BatchNorm2d(4), nn.ReLU(inplace), body, 0

    def forward(self, x):
        return self.body(self, x)


def usual(net, x):
    return net.head(net.act(net.norm(net.conv(x))))


def train(net, x):
    y = net(x)
    y.square().mean().backward()
    return y


@torch.no_grad()
def evaluate(net, x):
    return net.eval()(x)


def train_the_head(net, x):
    net.conv.requires_grad_(False), net.norm.requires_grad_(False)
    return train(net, x)


def history(body, step, inplace, prepare):
    torch.manual_seed(0)
    net, found = prepare(Net(body, inplace).double()), []
    for net.step in range(LATE + 2):
        net.zero_grad()
        result = step(net, torch.randn(3, 4, 6, 6).double())
        tensors = result, *net.buffers(), *(p.grad for p in net.parameters())
        found += [t.detach().clone() for t in tensors if t is not None]
    return found


def assert_like_stock(body=usual, step=train, inplace=False):
    expected = history(body, step, inplace, lambda net: net)
    for recompute in (True, False):
        found = history(body, step, inplace, lambda net, r=recompute: fuse(convert(net), r))
        torch.testing.assert_close(found, expected, rtol=1e-7, atol=1e-9)


def through_dlpack(y):
    return torch.from_dlpack(torch.utils.dlpack.to_dlpack(y)).clone()


def assigned_to_data(y):
    memory = torch.zeros(1).double()
    memory.data = y
    return memory * 1


HIDDEN_USES = [torch.tensor, assigned_to_data, torch.vmap(torch.tanh), through_dlpack]


def also(use, start, adds):
    def body(net, x):
        y = net.norm(net.conv(x))
        extra = use(y) if net.step >= start else 0
        return net.head(net.act(y + x if adds else y)) + extra

    return body


@pytest.mark.parametrize('start', [0, LATE])
@pytest.mark.parametrize('step', [train, evaluate, train_the_head])
@pytest.mark.parametrize('use', HIDDEN_USES)
def test_a_hidden_use_gives_the_stock_result(use, step, start):
    for adds, inplace in ((False, False), (False, True), (True, True)):
        assert_like_stock(also(use, start, adds), step, inplace)


def test_a_reentrant_checkpoint_that_begins_later_before_an_add():
    def body(net, x):
        y = net.norm(net.conv(x))
        y = checkpoint(torch.tanh, y, use_reentrant=True) if net.step >= LATE else y
        return net.act(y + x)

    assert_like_stock(body)


def keeps_a_feature(net, x):
    net.feature = y = net.norm(net.conv(x))
    return net.head(F.silu(y))


def test_a_feature_that_is_kept_as_an_alias():
    def body(net, x):
        y = net.norm(net.conv(x))
        net.feature = y.as_subclass(torch.Tensor)
        return net.head(net.act(y))

    assert_like_stock(body, lambda net, x: train(net, x) + net.feature)


def test_a_late_gradient_penalty_on_a_kept_feature():
    def step(net, x):
        loss = net(x.requires_grad_()).square().mean()
        if net.step >= LATE:
            loss = loss + net.feature.square().mean()
            loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
        loss.backward()

    assert_like_stock(keeps_a_feature, step)


def test_a_late_look_at_a_feature_whose_input_was_overwritten():
    def body(net, x):
        x = net.conv(x)
        net.feature = y = net.norm(x)
        x += net.head(net.act(y))
        return x

    def step(net, x):
        evaluate(net, x)
        return net.feature.mean() if net.step == LATE else None

    assert_like_stock(body, step)


def rounded_from(start):
    def body(net, x):
        y = net.act(net.norm(net.conv(x)))
        if net.step >= start:
            y.data.copy_((y.data * 2).round() / 2 - 0.5)
        return net.head(y)

    return body


def test_a_write_through_data_in_a_stage_that_thaws_later():
    def step(net, x):
        net.conv.requires_grad_(net.step >= LATE), net.norm.requires_grad_(net.step >= LATE)
        return train(net, x)

    assert_like_stock(rounded_from(0), step)


def test_a_write_through_data_after_an_activation_that_has_no_kernel():
    def body(net, x):
        y = F.mish(net.norm(net.conv(x)), inplace=True)
        y.data.clamp_(max=1)
        return net.head(y)

    assert_like_stock(body)


@pytest.mark.parametrize('inplace', [False, True])
def test_a_write_through_data_that_begins_later_is_found_at_the_next_comparison(
    inplace, monkeypatch, caplog
):
    monkeypatch.setattr(recipes, 'STEPS_BETWEEN_COMPARISONS', LATE)
    assert_like_stock(rounded_from(LATE), inplace=inplace)
    assert 'earlier steps had the gradients of the unwritten values' in caplog.text


@pytest.mark.parametrize('start', [0, LATE])
@pytest.mark.parametrize('recompute', [True, False])
def test_a_hook_that_prunes_the_output_of_a_fused_block(start, recompute):
    found = []
    for prepare in (lambda net: net), lambda net: fuse(convert(net), recompute):
        torch.manual_seed(0)
        block = nn.Sequential(nn.Conv2d(4, 4, 1, bias=False), nn.BatchNorm2d(4), nn.ReLU())
        net = prepare(nn.Sequential(block, nn.Conv2d(4, 4, 1)).double())
        for step in range(LATE + 2):
            if step == start:
                block.register_forward_hook(mask_a_channel)
            train(net, torch.randn(3, 4, 6, 6).double())
        found.append([p.grad for p in net.parameters()])
    torch.testing.assert_close(*found, rtol=1e-7, atol=1e-9)
    assert 'written where autograd does not see it' in outcomes(net)['0.1'].obstacle


HOOKS = {
    'pruning': lambda act: act.register_forward_hook(mask_a_channel),
    'scaling the input': lambda act: act.register_forward_pre_hook(lambda _, args: args[0] * 2),
    'guided backprop': lambda act: act.register_backward_hook(
        lambda _, grad_in, __: (grad_in[0].clamp(min=0),)
    ),
    'scaling the gradient': lambda act: act.register_full_backward_pre_hook(
        lambda _, grad_out: (grad_out[0] * 2,)
    ),
}


@pytest.mark.parametrize('start', [0, LATE])
@pytest.mark.parametrize('hook', HOOKS)
def test_a_hook_on_the_activation_sees_and_does_what_it_does_in_stock(hook, start):
    def step(net, x):
        if net.step == start:
            HOOKS[hook](net.act)
        return train(net, x)

    assert_like_stock(step=step, inplace=hook != 'scaling the gradient')


def test_a_late_grad_cam_on_the_activations_input():
    def step(net, x):
        if net.step < LATE:
            return train(net, x)
        seen = []
        with net.act.register_forward_hook(lambda _, inputs, output: seen.append(inputs[0])):
            return torch.autograd.grad(net(x).sum(), seen)[0]

    assert_like_stock(step=step)
