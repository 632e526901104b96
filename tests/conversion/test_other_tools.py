"""Other packages' tools find our layers, and never drop an activation. timm's are in stock/."""

import copy
import pickle

import pytest
import torch
from mmcv.cnn import ConvModule, fuse_conv_bn, get_model_complexity_info
from mmengine.model import convert_sync_batchnorm, initialize, revert_sync_batchnorm
from mmengine.model.efficient_conv_bn_eval import turn_on_efficient_conv_bn_eval_for_single_model
from mmengine.registry import MODELS
from support.backends import needs_torchscript
from support.truth import error, randomised
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from mmsyncnorm import InPlaceABN, InPlaceABNSync, convert, revert
from mmsyncnorm.openmmlab.registry import LAYERS

BATCH_TYPES = ['fusedBN2d', 'naiveSyncBN2d', 'inplaceABN', 'inplaceABNSync', 'encodingSyncBN']
CONVERTERS = [nn.SyncBatchNorm.convert_sync_batchnorm, convert_sync_batchnorm]
COPIES = [lambda model: model, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]


def block(name, **options):
    norm_cfg = {'type': name, 'activation': 'leaky_relu', **options}
    return randomised(ConvModule(3, 4, 1, norm_cfg=norm_cfg, act_cfg=None)).eval()


@pytest.fixture
def x():
    return torch.randn(2, 3, 5, 5)


@pytest.mark.parametrize('copied', COPIES)
@pytest.mark.parametrize('name', BATCH_TYPES)
def test_a_named_activation_is_kept_or_the_tool_raises(name, copied, x):
    expected = block(name)
    state = expected.state_dict()
    expected = nn.functional.leaky_relu(
        nn.functional.batch_norm(
            expected.conv(x),
            *(state[f'bn.{k}'] for k in ('running_mean', 'running_var', 'weight', 'bias')),
        )
    )

    def fresh():
        model = block(name)
        model.load_state_dict(state)
        return copied(model)

    for tool in (*CONVERTERS, revert_sync_batchnorm):
        assert error(tool(fresh()).eval()(x), expected) < 1e-5
    model = fresh()
    model.turn_on_efficient_conv_bn_eval(True)
    assert error(model(x), expected) < 1e-5
    for attempt in (
        lambda: fuse_conv_bn(model),
        lambda: nn.utils.fuse_conv_bn_eval(model.conv, model.bn),
        lambda: CONVERTERS[0](model.bn),
        lambda: CONVERTERS[1](model.bn),
    ):
        with pytest.raises(ValueError, match=r'would drop the leaky_relu .*revert\(\) first'):
            attempt()
        torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert error(model(x), expected) < 1e-5
    assert error(fuse_conv_bn(revert(model))(x), expected) < 1e-5


@pytest.mark.parametrize('layer', [InPlaceABN, InPlaceABNSync])
def test_the_default_activation_survives_each_tool(layer, x):
    model = randomised(ConvModule.create_from_conv_bn(nn.Conv2d(3, 4, 1), layer(4))).eval()
    plain = nn.BatchNorm2d(4).eval()
    plain.load_state_dict(model.bn.state_dict())
    expected = nn.functional.leaky_relu(plain(model.conv(x)))
    for tool in (copy.copy, *CONVERTERS, revert_sync_batchnorm, fuse_conv_bn):
        assert error(tool(copy.deepcopy(model)).eval()(x), expected) < 1e-5


@pytest.mark.parametrize('name', ['inplaceABN', 'naiveSyncBN2d'])
def test_fx_keeps_the_activation(name, x):
    model = nn.Sequential(*block(name).children())
    expected = model(x)
    turn_on_efficient_conv_bn_eval_for_single_model(model)
    assert error(model(x), expected) == 0


def converted_on_a_rank(rank, model, xs):
    return nn.SyncBatchNorm.convert_sync_batchnorm(model).train()(xs[rank]).detach()


@pytest.mark.parametrize('options', [{}, {'affine': False, 'track_running_stats': False}])
@pytest.mark.parametrize('name', ['fusedBN2d', 'inplaceABN'])
def test_a_layer_that_the_converter_keeps_is_synchronised(ranks, name, options):
    model = nn.Sequential(LAYERS[name](3, activation='relu', **options))
    x = torch.randn(5, 3, 2, 2)
    expected = nn.BatchNorm2d(3).double()(x.double()).relu()
    assert (
        error(torch.cat(ranks(2).run(converted_on_a_rank, model, x.split([1, 4]))), expected) < 1e-5
    )


def regrouped_on_a_rank(rank, name, options, xs):
    own = [torch.distributed.new_group([member]) for member in range(2)][rank]
    model, found = nn.Sequential(LAYERS[name](3, **options)), []
    for group in (own, None, own):
        found.append(nn.SyncBatchNorm.convert_sync_batchnorm(model, group)(xs[rank]).detach())
    return *found, convert(model, sync=True)(xs[rank]).detach()


@pytest.mark.parametrize(
    'name, options',
    [
        *((name, {}) for name in BATCH_TYPES),
        ('naiveSyncBN2d', {'stats_mode': 'rank'}),
        ('encodingSyncBN', {'sync': False}),
    ],
)
def test_the_converter_gives_one_big_batch_over_its_group(ranks, name, options):
    xs, truth = torch.randn(5, 3, 2, 2).split([1, 4]), nn.BatchNorm2d(3).double()
    alone, together = torch.cat([truth(x.double()) for x in xs]), truth(torch.cat(xs).double())
    found = zip(*ranks(2).run(regrouped_on_a_rank, name, options, xs))
    for shards, expected in zip(found, (alone, together, alone, alone), strict=True):
        assert error(torch.cat(shards), expected) < 1e-5


def test_a_plain_layer_still_folds(x):
    model = block('naiveSyncBN2d', activation='none')
    expected = model(x)
    model.turn_on_efficient_conv_bn_eval(True)
    assert model.efficient_conv_bn_eval_forward and error(model(x), expected) < 1e-5
    model.turn_on_efficient_conv_bn_eval(False)
    assert error(fuse_conv_bn(model)(x), expected) < 1e-5 and type(model.bn) is nn.Identity


@needs_torchscript
def test_a_trace_may_replace_its_layer():
    model = block('naiveSyncBN2d')
    model.bn = traced = torch.jit.trace(model.bn, torch.randn(2, 4, 3, 3))
    assert model.bn is traced


def test_only_a_replacement_made_from_the_layer_is_refused():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    for make in (
        lambda _: nn.SyncBatchNorm(4),
        lambda _: nn.Identity(),
        checkpoint_wrapper,
        revert,
    ):
        model = block('naiveSyncBN2d')
        model.bn = new = make(model.bn)
        assert model.bn is new
    model, new = block('naiveSyncBN2d'), nn.BatchNorm2d(4)
    old, new.weight = model.bn, model.bn.weight
    with pytest.raises(ValueError, match='Replacing bn by a BatchNorm2d'):
        model.bn = new
    assert model.bn is old


@pytest.mark.parametrize('name', [name for name in LAYERS if 'ND' not in name])
def test_mmengines_initialisers_find_each_layer(name):
    sizes = {'num_groups': 2, 'num_channels': 4} if name == 'fusedGN' else {'num_features': 4}
    layer = MODELS.build({'type': name, 'affine': True, **sizes})
    kind = '_BatchNorm' if 'BN' in name else 'GroupNorm' if 'GN' in name else '_InstanceNorm'
    initialize(layer, {'type': 'Constant', 'val': 0.5, 'layer': kind})
    assert layer.weight.tolist() == [0.5] * 4


@needs_torchscript  # Importing fvcore calls it.
@pytest.mark.parametrize('norm_cfg', [None, *({'type': name} for name in BATCH_TYPES)])
def test_fvcores_precise_statistics(norm_cfg):
    precise_bn = pytest.importorskip('fvcore.nn.precise_bn')
    model = convert(nn.Sequential(nn.SyncBatchNorm(3)), norm_cfg)
    batches = 2 * torch.randn(3, 4, 3, 5, 5) + 7
    assert isinstance(model[0], _BatchNorm)
    precise_bn.update_bn_stats(model, batches, num_iters=3)
    variance, mean = torch.var_mean(batches.double(), (0, 1, 3, 4), correction=0)
    assert error(model[0].running_mean, mean) < 1e-5
    assert error(model[0].running_var, variance) < 1e-5


def test_tools_that_match_exact_classes_work_after_revert(x):
    def flops(model):
        return get_model_complexity_info(model, (3, 5, 5), False, False)[0]

    stock, model = (
        randomised(ConvModule(3, 4, 1, norm_cfg={'type': name})).eval()
        for name in ('BN', 'inplaceABNSync')
    )
    expected = model(x)
    assert flops(copy.deepcopy(model)) < flops(stock) == flops(copy.deepcopy(revert(model)))
    folded = torch.ao.quantization.fuse_modules(model, ['conv', 'bn'])
    assert type(folded.bn) is nn.Identity and error(folded(x), expected) < 1e-5
