"""``channels_last=True`` changes no gradient and no update. mmcv's operators are in stock/."""

import copy
import random
import warnings
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from mmcv.cnn import ConvWS2d
from support import virtual_card
from support.backends import needs_gpu
from support.truth import error
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from mmsyncnorm import FuseNormHook, convert, revert
from mmsyncnorm.conversion.layout import to_channels_last

SGD = partial(torch.optim.SGD, lr=0.1, momentum=0.9)
# With the usual eps, Adam would make a full step of a gradient that is only rounding.
FUSED_ADAM = partial(torch.optim.AdamW, lr=0.1, eps=0.1, fused=True)


def network(conv=nn.Conv2d):
    """With plain, pointwise and depthwise weights."""
    shapes = [(3, 1), (3, 1), (1, 1), (3, 4)]
    convs = [conv(4, 4, kernel, groups=groups, bias=False) for kernel, groups in shapes]
    return nn.Sequential(*(m for each in convs for m in (each, nn.BatchNorm2d(4), nn.SiLU())))


def train(model, make_optimiser, rank, device):
    """Return each parameter's gradient and update in each step. DDP rebuilds its buckets in one."""
    parameters, found = list(model.parameters()), []
    optimiser, generator = make_optimiser(parameters), torch.Generator().manual_seed(rank)
    for _ in range(3):
        optimiser.zero_grad()
        x = torch.randn(2, 4, 10, 9, generator=generator).to(device, parameters[0].dtype)
        model(x).sin().mean().backward()
        assert all(p.grad.stride() == p.stride() for p in parameters)
        before = [p.detach().clone() for p in parameters]
        found += [p.grad.clone() for p in parameters]
        optimiser.step()
        found += [p.detach() - old for p, old in zip(parameters, before)]
    return found


def worst_error_under_ddp(rank, conv, make_optimiser, options, device):
    torch.manual_seed(0)
    stock = network(conv).to(device)
    exact = DistributedDataParallel(copy.deepcopy(stock).double(), **options)
    ours = DistributedDataParallel(stock, **options)
    strides = [p.stride() for p in ours.parameters()]
    FuseNormHook(channels_last=True).before_train(SimpleNamespace(model=ours))  # After DDP.
    assert strides == [p.stride() for p in ours.parameters()]
    with warnings.catch_warnings():
        warnings.filterwarnings('error', 'Grad strides do not match')
        found = train(ours, make_optimiser, rank, device)
    return max(map(error, found, train(exact, make_optimiser, rank, device)))


@pytest.mark.parametrize('device', ['cpu', pytest.param('cuda', marks=needs_gpu)])
@pytest.mark.parametrize(
    'conv, make_optimiser, options',
    [
        (nn.Conv2d, SGD, {}),
        (nn.Conv2d, SGD, {'find_unused_parameters': True}),
        (ConvWS2d, SGD, {}),
        (nn.Conv2d, FUSED_ADAM, {}),
        (nn.Conv2d, FUSED_ADAM, {'gradient_as_bucket_view': True}),
    ],
    ids=['plain', 'find_unused', 'ConvWS2d', 'fused', 'fused_bucket_view'],
)
def test_gradients_and_updates_under_ddp_are_stocks(ranks, conv, make_optimiser, options, device):
    is_on_a_cpu = device == 'cpu' or virtual_card.IS_RUNNING
    if make_optimiser is FUSED_ADAM and is_on_a_cpu and torch.__version__ < '2.4':
        pytest.skip('fused optimisers run on a CPU from torch 2.4')
    group = ranks(2, 'gpu' if device == 'cuda' else 'gloo')
    assert max(group.run(worst_error_under_ddp, conv, make_optimiser, options, device)) < 1e-3


@pytest.mark.parametrize('seed', range(12))
def test_random_models_give_stocks_gradients_from_channels_last_activations(seed):
    chance = random.Random(seed)
    dimensions = chance.choice([2, 3])
    conv, batch_norm, instance_norm = (
        getattr(nn, f'{kind}{dimensions}d') for kind in ('Conv', 'BatchNorm', 'InstanceNorm')
    )
    stock = nn.Sequential()
    for _ in range(3):
        shape = {'kernel_size': chance.choice([1, 3]), 'groups': chance.choice([1, 2])}
        norm = chance.choice([batch_norm, instance_norm, partial(nn.GroupNorm, 2)])
        stock.extend([conv(4, 4, padding='same', bias=False, **shape), norm(4), nn.SiLU()])
    ours = FuseNormHook(channels_last=True).prepare(copy.deepcopy(stock))
    x = torch.randn(2, 4, *(chance.randint(3, 6) for _ in range(dimensions)))
    y, expected = ours(x), stock.double()(x.double())
    assert y.movedim(1, -1).is_contiguous() and error(y, expected) < 1e-5
    for output in (y, expected):
        output.sin().sum().backward()
    for own, exact in zip(ours.parameters(), stock.parameters()):
        assert error(own.grad, exact.grad) < 1e-4 and own.grad.stride() == exact.stride()


def test_a_view_is_right_or_raises_with_its_cure():
    stock, x = network(), torch.randn(2, 4, 10, 9)
    y, expected = to_channels_last(convert(copy.deepcopy(stock)))(x), stock(x)
    for shape in ((2, 4, -1), (2, 2, 2, 4, 3)):
        torch.testing.assert_close(y.view(shape), expected.view(shape))
    with pytest.raises(RuntimeError, match=r'Use \.reshape'):
        y.view(2, -1)


def test_frozen_and_lazy_weights_are_no_obstacle_and_revert_undoes_it():
    model = nn.Sequential(network().requires_grad_(False), nn.LazyConv2d(4, 1))
    x = torch.randn(2, 4, 10, 9)
    assert not to_channels_last(convert(model))(x).is_contiguous()
    assert revert(model)(x).is_contiguous()


def test_a_model_with_none_of_our_norms_is_told_so(caplog):
    to_channels_last(network())
    assert 'channels_last does nothing' in caplog.text
    with pytest.raises(TypeError, match='takes an nn.Module'):
        to_channels_last(network)
