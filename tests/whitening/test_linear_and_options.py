"""SyncNDLinear, and network-deconvolution-pp's ``sync`` and ``norm_type``."""

import copy
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from mmengine.registry import MODELS
from support.replicas import data_parallel
from support.truth import (
    assert_matches,
    assert_unchanged,
    channels_last,
    error,
    joined,
    results,
    snapshot,
    step,
)
from torch import nn

from mmsyncnorm import SyncND, SyncNDConv2d, SyncNDLinear, revert

LAYERS = {
    'conv': (partial(SyncNDConv2d, 8, 8, 3, padding=1, block=4), (5, 8, 9, 9)),
    'norm': (partial(SyncND, 8), (5, 8, 9)),
    'linear': (partial(SyncNDLinear, 8, 8, block=4), (5, 6, 8)),
}


def scaled(rows, norm_type, groups):
    """The definition, for one sample in each row."""
    if norm_type == 'none':
        return rows
    if norm_type == 'l1norm':
        return rows / (rows.abs().mean(1, keepdim=True) + 1e-5)
    parts = rows.chunk(groups if norm_type == 'groupnorm' else 1, 1)
    return torch.cat([(p - p.mean(1, True)) / (p.std(1, keepdim=True) + 1e-5) for p in parts], 1)


def linear_by_definition(layer, x):
    """Return the output, the mean and the whitening matrix."""
    rows = scaled(x.reshape(-1, x.size(-1)), layer.norm_type, min(16, layer.block))
    rows, eye = rows.reshape(-1, layer.block), torch.eye(layer.block, dtype=x.dtype)
    covariance = rows.T.cov(correction=0) + layer.eps * eye
    y, z = covariance / covariance.norm(), eye
    for _ in range(layer.n_iter):
        factor = (3 * eye - z @ y) / 2
        y, z = y @ factor, factor @ z
    matrix = z / covariance.norm().sqrt()
    white = ((rows - rows.mean(0)) @ matrix).view(x.shape)
    return F.linear(white, layer.weight, layer.bias), rows.mean(0), matrix


@pytest.mark.parametrize('norm_type', ['none', 'l1norm', 'layernorm', 'groupnorm'])
@pytest.mark.parametrize(
    'shape, options',
    [((90, 64), {'block': 32}), ((9, 5, 12), {'block': 8, 'bias': False, 'n_iter': 7})],
)
def test_the_linear_layer_against_its_definition(norm_type, shape, options):
    layer = SyncNDLinear(shape[-1], 3, momentum=1, norm_type=norm_type, **options)
    x, dy = torch.randn(shape) + torch.randn(*shape[:-1], 1) + 1, torch.randn(*shape[:-1], 3)
    wide, wide_x = copy.deepcopy(layer).double(), x.double().requires_grad_()
    y, wide.running_mean, wide.running_cov_isqrt = linear_by_definition(wide, wide_x)
    expected, found = results(wide, y, {'dx': wide_x}, dy.double()), step(layer, x, dy)
    # Scaled samples have a mean of nearly zero, where a relative error says nothing.
    assert (found.pop('running_mean') - expected.pop('running_mean')).abs().max() < 1e-6
    assert_matches(found, expected, 2e-5)
    plain = revert(nn.Sequential(copy.deepcopy(layer)).eval())
    assert type(list(plain.modules())[-1]) is nn.Linear and plain[0].in_features == shape[-1]
    for same in (layer.eval(), pickle.loads(pickle.dumps(plain))):
        assert error(same(x), y) < 2e-5
        assert error(same(x.flatten(0, -2)[0]), y.flatten(0, -2)[0]) < 2e-5


def test_the_linear_layers_keys_and_bad_input():
    layer = MODELS.build({'type': 'SyncNDLinear', 'in_features': 1280, 'out_features': 2})
    before = snapshot(layer)
    assert {key: tuple(value.shape) for key, value in before.items()} == {
        'weight': (2, 1280),
        'bias': (2,),
        'running_mean': (256,),
        'running_cov_isqrt': (256, 256),
    }
    with pytest.raises(ValueError, match='1280'):
        layer(torch.randn(4, 1280, 256))
    assert layer(torch.randn(0, 1280)).shape == (0, 2)
    assert_unchanged(layer, before)
    with torch.autocast('cpu', torch.bfloat16):
        assert layer(torch.randn(4, 1280)).dtype == torch.bfloat16


@pytest.mark.parametrize('channels, groups', [(3, 3), (32, 16), (24, 16)])
@pytest.mark.parametrize('arrange', [torch.clone, channels_last])
def test_groupnorm_scales_at_most_16_parts_of_a_sample(channels, groups, arrange):
    layer, plain = (SyncNDConv2d(channels, 2, 3, norm_type=kind) for kind in ('GroupNorm', 'none'))
    plain.double().load_state_dict(layer.state_dict())
    x = torch.randn(9, channels, 8, 8).cumsum(1)
    prepared = scaled(x.double().flatten(1), 'groupnorm', groups).view(x.shape)
    assert error(layer(arrange(x)), plain(prepared)) < 2e-5
    assert error(layer.fold()(arrange(x)), plain.eval()(prepared)) < 2e-5


def test_a_sample_that_groupnorm_cannot_cut():
    for layer, shape in (
        (SyncNDConv2d(24, 2, 1, norm_type='groupnorm'), (4, 24, 5, 5)),
        (SyncNDLinear(16, 2, norm_type='groupnorm'), (4, 16)),
    ):
        with pytest.raises(ValueError, match='into 16 equal groups.*Use a smaller block'):
            layer(torch.randn(shape))


def rank_step(rank, layer, xs, dys, is_compiled=False):
    x = xs[rank].requires_grad_()
    run = torch.compile(layer, backend='aot_eager') if is_compiled else layer
    return results(layer, run(x), {'dx': x}, dys[rank])


def test_the_linear_layer_equals_one_big_batch(ranks):
    layer, (x, dy) = SyncNDLinear(8, 8, block=4).double(), torch.randn(2, 9, 8).double()
    found = ranks(3).run(rank_step, layer, x.split([2, 0, 7]), dy.split([2, 0, 7]))
    assert_matches(joined(found), step(layer, x, dy), 1e-10)


@pytest.mark.parametrize(
    'name, is_compiled', [*((name, False) for name in LAYERS), ('linear', True)]
)
def test_without_sync_each_rank_and_replica_is_alone(ranks, name, is_compiled):
    make, shape = LAYERS[name]
    layer, twin = make(sync=False).double(), make().double()
    twin.load_state_dict(layer.state_dict())
    xs, dys = (tensor.split([2, 3]) for tensor in torch.randn(2, *shape).double())
    expected = [step(copy.deepcopy(twin), x, dy) for x, dy in zip(xs, dys)]
    for found, alone in zip(ranks(2).run(rank_step, layer, xs, dys, is_compiled), expected):
        assert_matches(found, alone, 1e-10)
    assert all(error(y, alone['y']) < 1e-10 for y, alone in zip(data_parallel(layer, xs), expected))
    assert error(layer.running_mean, expected[0]['running_mean']) < 1e-10
