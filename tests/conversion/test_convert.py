"""convert() and revert()."""

import copy
import pickle

import pytest
import torch
from benchmarks.resnet import resnet
from mmcv.cnn import ConvModule, fuse_conv_bn
from mmengine.model import convert_sync_batchnorm, revert_sync_batchnorm
from support.backends import needs_torchscript
from support.models import assert_same_training, onnx_output
from support.truth import error, randomised
from torch import nn
from torch.nn.utils import parametrize, prune

import mmsyncnorm
from mmsyncnorm import InPlaceABN, convert, fuse, revert
from mmsyncnorm.activations import ACTIVATIONS

BATCH_TYPES = ['fusedBN2d', 'naiveSyncBN2d', 'inplaceABN', 'inplaceABNSync', 'encodingSyncBN']


def mixed_model():
    return nn.Sequential(
        nn.Conv3d(2, 4, 1),
        nn.BatchNorm3d(4, eps=0.1, momentum=None),
        nn.Flatten(2, 3),
        nn.BatchNorm2d(4, affine=False).eval(),
        nn.Flatten(2),
        nn.BatchNorm1d(4, track_running_stats=False).requires_grad_(False),
    )


@pytest.mark.parametrize('name', BATCH_TYPES)
def test_there_and_back_keeps_tensors_modes_and_function(name):
    model, x = randomised(mixed_model()), torch.randn(3, 2, 3, 4, 5)
    stock, tensors = copy.deepcopy(model), model.state_dict(keep_vars=True)
    for change in (
        lambda: convert(model, {'type': name, 'requires_grad': True}),
        lambda: revert(model),
    ):
        assert change() is model
        assert [type(a) is type(b) for a, b in zip(model, stock)][1::2] in ([False] * 3, [True] * 3)
        now = model.state_dict(keep_vars=True)
        assert list(now) == list(tensors) and all(now[key] is tensors[key] for key in now)
        assert not model[3].training and not model[5].weight.requires_grad
        assert_same_training(model, stock, x)
    assert list(map(type, model)) == list(map(type, stock))


class Doubled(nn.BatchNorm2d):
    def forward(self, x):
        return 2 * super().forward(x)


def names(model):
    return [type(layer).__name__ for layer in model]


def test_like_for_like():
    shared = nn.BatchNorm2d(4, eps=1e-3, momentum=0.01)
    model = nn.Sequential(
        shared,
        shared,
        nn.SyncBatchNorm(4),
        revert_sync_batchnorm(nn.SyncBatchNorm(4)),
        nn.BatchNorm2d(4).eval().requires_grad_(False),
        nn.InstanceNorm2d(4, affine=True),
        nn.GroupNorm(2, 4, eps=0.1),
        Doubled(4),
        InPlaceABN(4),
        mmsyncnorm.SyncND(4),
    )
    stock, x = copy.deepcopy(randomised(model)), torch.randn(3, 4, 5, 5)
    batch = ['FusedBatchNorm2d'] * 2 + ['NaiveSyncBatchNorm', 'FusedBatchNorm', 'FusedBatchNorm2d']
    others = ['FusedInstanceNorm2d', 'FusedGroupNorm', 'Doubled', 'InPlaceABN', 'SyncND']
    assert names(convert(model)) == names(convert(model)) == batch + others
    assert model[0] is model[1]
    assert_same_training(model, stock, x)
    assert names(revert(model))[:7] == ['BatchNorm2d'] * 5 + ['InstanceNorm2d', 'GroupNorm']
    assert error(model(x), stock(x)) < 1e-5


@pytest.mark.parametrize(
    'cfg, changed', [({'type': 'fusedIN3d'}, 1), ({'type': 'fusedGN', 'num_groups': 32}, 2)]
)
def test_a_config_converts_only_its_kind(cfg, changed):
    model = nn.Sequential(nn.BatchNorm1d(4), nn.InstanceNorm1d(4), nn.GroupNorm(2, 4))
    stock, expected = copy.deepcopy(model), names(model)
    expected[changed] = f'Fused{expected[changed]}'
    assert names(convert(model, cfg)) == expected
    assert_same_training(model, stock, torch.randn(3, 4, 5))


def converted_on_a_rank(rank, model, xs, options):
    return convert(model, **options)(xs[rank]).detach()


@pytest.mark.parametrize(
    'layer, options, is_shared',
    [
        (nn.BatchNorm1d(3), {}, False),
        (nn.SyncBatchNorm(3), {}, True),
        (nn.BatchNorm1d(3), {'sync': True}, True),
        (nn.BatchNorm1d(3), {'norm_cfg': {'type': 'inplaceABN'}, 'sync': True}, True),
        (InPlaceABN(3, activation='none'), {'sync': True}, True),
        (mmsyncnorm.ABN(3, activation='none'), {'sync': True}, True),
        (mmsyncnorm.EncodingSyncBatchNorm(3, sync=False), {'sync': True}, True),
        (mmsyncnorm.NaiveSyncBatchNorm1d(3, stats_mode='rank'), {'sync': True}, True),
    ],
)
def test_which_layers_share_their_statistics(ranks, layer, options, is_shared):
    xs = torch.randn(6, 3, 4).split([1, 5])
    truth = nn.BatchNorm1d(3).double()
    expected = [truth(x.double()) for x in ([torch.cat(xs)] if is_shared else xs)]
    found = ranks(2).run(converted_on_a_rank, layer, xs, options)
    assert error(torch.cat(found), torch.cat(expected)) < 1e-5


def converted_in_groups_of_one(rank, xs):
    group = [torch.distributed.new_group([member]) for member in range(2)][rank]
    layers = [nn.SyncBatchNorm(3, process_group=group) for _ in range(2)]
    layers = convert(layers[0], sync=True), convert(layers[1], {'type': 'inplaceABNSync'})
    return [error(layer(xs[rank]), nn.BatchNorm1d(3)(xs[rank])) for layer in layers]


def test_a_process_group_is_kept(ranks):
    assert max(map(max, ranks(2).run(converted_in_groups_of_one, torch.randn(2, 4, 3)))) < 1e-5


@pytest.mark.parametrize('options', [{'sync': True}, {'norm_cfg': {'type': 'naiveSyncBN2d'}}])
@pytest.mark.parametrize('layer', [Doubled(4), nn.LazyBatchNorm2d()])
def test_a_layer_that_cannot_be_synchronised_is_named(layer, options):
    model = nn.Sequential(nn.BatchNorm2d(4), nn.Sequential(layer))
    with pytest.raises(ValueError, match=f'Cannot synchronise 1.0: {type(layer).__name__}'):
        convert(model, **options)
    assert type(model[0]) is nn.BatchNorm2d


class Frozen(nn.BatchNorm2d):
    def train(self, mode=True):
        return super().train(False)


def test_a_subclass_keeps_its_methods():
    stock = randomised(nn.Sequential(Frozen(4))).train()
    model = pickle.loads(pickle.dumps(convert(copy.deepcopy(stock), sync=True))).train()
    assert isinstance(model[0], mmsyncnorm.NaiveSyncBatchNorm2d) and not model[0].training
    assert_same_training(copy.deepcopy(model), stock, torch.randn(2, 4, 3, 3))
    assert type(revert(model)[0]) is Frozen


class OwnSync(nn.SyncBatchNorm):
    pass


def test_a_synchronised_subclass_and_a_quantised_layer_come_back_whole():
    one = nn.Parameter(torch.ones(4))
    model = nn.Sequential(OwnSync(4), torch.ao.nn.quantized.GroupNorm(2, 4, one, one, 1.0, 0))
    stock = copy.deepcopy(model)
    assert convert(model)[0].sync_group is not None and type(model[1]) is type(stock[1])
    assert type(revert(model)[0]) is OwnSync and set(vars(model[0])) == set(vars(stock[0]))


def parametrised(model):
    parametrize.register_parametrization(model[0], 'weight', nn.Softplus())


def pruned(model):
    prune.l1_unstructured(model[0], 'weight', 0.5)


def observed(model):
    model.qconfig = torch.ao.quantization.get_default_qat_qconfig()
    torch.ao.quantization.prepare_qat(model, inplace=True)


def hooked(model):
    model[0].factor = 3
    model[0].register_forward_hook(lambda layer, _, y: y * layer.factor)


@pytest.mark.parametrize('prepare', [parametrised, pruned, observed, hooked])
@pytest.mark.parametrize('cfg', [None, {'type': 'inplaceABNSync'}])
def test_a_layer_keeps_everything(prepare, cfg):
    model, stock = (randomised(nn.Sequential(nn.BatchNorm2d(4))) for _ in range(2))
    prepare(model), prepare(stock)
    x = torch.randn(3, 4, 5, 5)
    assert convert(model, cfg, sync=True)[0].sync_group is not None
    assert_same_training(model, stock, x)
    assert_same_training(revert(model), stock, x)
    assert names(model) == names(stock) and set(vars(model[0])) == set(vars(stock[0]))
    assert list(model.state_dict()) == list(stock.state_dict())


def test_a_parametrisation_can_be_removed_after_convert():
    parametrised(model := nn.Sequential(nn.BatchNorm2d(4)))
    layer = parametrize.remove_parametrizations(convert(model)[0], 'weight')
    assert type(layer) is mmsyncnorm.FusedBatchNorm2d
    assert error(layer.weight, nn.Softplus()(torch.ones(4))) == 0


@pytest.mark.parametrize('prepare', [parametrised, pruned])
def test_an_activated_layer_keeps_its_weight_and_hooks(prepare):
    model = randomised(nn.Sequential(InPlaceABN(4)))
    prepare(model)
    model[0].register_forward_hook(lambda _, __, y: y - 1)
    layer, x = model[0], torch.randn(3, 4, 5, 5)
    expected = model(x)
    assert error(revert(model)(x), expected) < 1e-5 and error(layer(x), expected) == 0


def sharded_steps(rank, stock, x):
    from torch.distributed.fsdp import FSDPModule, fully_shard

    model, errors = copy.deepcopy(stock), []
    sharded = [fully_shard(module) for module in (model[1], model)]
    for change in (convert, fuse, fuse, revert):
        y = change(model)(x)
        y.sum().backward()
        errors.append(error(y, stock(x)))
        assert all(isinstance(module, FSDPModule) for module in sharded)
        assert ('Fused' in type(model[1]).__name__) == (change is not revert)
    return max(errors)


def test_sharded_modules_stay_sharded(ranks):
    if not hasattr(pytest.importorskip('torch.distributed.fsdp'), 'fully_shard'):
        pytest.skip('needs fully_shard')
    stock = randomised(nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.ReLU()))
    assert max(ranks(2).run(sharded_steps, stock, torch.randn(2, 3, 4, 4))) < 1e-5


@pytest.mark.parametrize('activation', [row.name for row in ACTIVATIONS[1:]])
def test_each_activation_reverts(activation):
    layer, x = mmsyncnorm.FusedGroupNorm(2, 4, activation=activation), torch.randn(3, 4, 50)
    nn.init.constant_(layer.weight, 4)
    assert error(revert(layer)(x), layer(x)) < 1e-6


@pytest.mark.parametrize(
    'before, after, shape, dimensions',
    [
        ([], [nn.Conv1d(4, 2, 1)], (3, 4, 5), 1),
        ([nn.Conv2d(2, 1, 1), nn.Flatten()], [], (3, 2, 2, 2), 1),
        ([nn.Conv2d(2, 8, 1), nn.GLU(1)], [], (3, 2, 2, 2), 2),
        ([nn.Conv3d(2, 4, 1)], [], (3, 2, 2, 2, 2), 3),
        ([], [], (3, 4, 2, 2, 2), 2),  # Nothing tells, and the wrong class does no harm.
    ],
)
def test_a_layer_of_any_dimensions_reverts_to_one(before, after, shape, dimensions):
    model = nn.Sequential(*before, InPlaceABN(4, activation='none'), *after)
    x = torch.randn(shape)
    expected, stored = model(x), pickle.dumps(revert(model))
    assert names(model)[len(before)] == f'BatchNorm{dimensions}d' and b'mmsyncnorm' not in stored
    for same in (pickle.loads(stored), convert(copy.deepcopy(model))):
        assert error(same(x), expected) < 1e-5


@needs_torchscript
@pytest.mark.parametrize('activation', ['none', 'elu'])
@pytest.mark.parametrize('shape', [(3, 4), (3, 4, 2, 2), (3, 4, 2, 2, 2)])
def test_a_reverted_layer_scripts(activation, shape):
    model, x = randomised(nn.Sequential(InPlaceABN(4, activation=activation))), torch.randn(shape)
    expected = model(x)
    assert error(torch.jit.script(revert(model))(x), expected) < 1e-5


@pytest.mark.parametrize(
    'cfg, message',
    [
        ({'type': 'GN'}, 'one of .*naiveSyncBN1d'),
        ({'type': 'SyncND'}, 'one of .*naiveSyncBN1d'),
        ('naiveSyncBN2d', r'Give dict\(type=...\)'),
        ({'type': 'inplaceABN', 'activation': 'relu'}, 'would change what the model computes'),
    ],
)
def test_bad_configs_leave_the_model_alone(cfg, message):
    model = mixed_model()
    before = names(model)
    with pytest.raises(ValueError, match=message):
        convert(model, cfg)
    assert names(model) == before


def activated_model():
    return randomised(
        nn.Sequential(
            ConvModule(
                3,
                4,
                1,
                norm_cfg={'type': 'inplaceABN', 'activation': 'leaky_relu', 'slope': 0.3},
                act_cfg=None,
            ),
            ConvModule(4, 4, 1, norm_cfg={'type': 'naiveSyncBN2d', 'activation': 'elu'}),
            ConvModule(4, 4, 3, norm_cfg={'type': 'fusedIN2d', 'activation': 'relu'}, act_cfg=None),
            ConvModule(4, 4, 3, conv_cfg={'type': 'SyncNDConv2d'}, norm_cfg={'type': 'SyncND'}),
        )
    )


def test_a_reverted_model_survives_the_tools_that_drop_activations(tmp_path):
    model, x = activated_model(), torch.randn(2, 3, 12, 12)
    model(x)
    expected = model.eval()(x)
    assert error(revert_sync_batchnorm(copy.deepcopy(model))(x), expected) == 0
    revert(model)
    assert not [m for m in model.modules() if type(m).__module__.startswith('mmsyncnorm')]
    for tool in (fuse_conv_bn, convert_sync_batchnorm, nn.SyncBatchNorm.convert_sync_batchnorm):
        assert error(tool(copy.deepcopy(model)).eval()(x), expected) < 1e-5
    assert error(onnx_output(model, x, tmp_path / 'model.onnx'), expected) < 1e-5


def pretrained_resnet18():
    """timm's weights, in the same network under our names."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    weights = load_file(hf_hub_download('timm/resnet18.a1_in1k', 'model.safetensors'))
    model, state = resnet(18).eval(), {}
    for key, value in weights.items():
        first, *rest = key.split('.')
        if first.startswith('layer'):
            first = str(2 + 2 * int(first[-1]) + int(rest.pop(0)))
            if rest[0] != 'downsample':
                rest[0] = f'{"convs" if "conv" in rest[0] else "norms"}.{int(rest[0][-1]) - 1}'
        state['.'.join([{'conv1': '0', 'bn1': '1', 'fc': '14'}.get(first, first), *rest])] = value
    model.load_state_dict(state)
    return model


@pytest.mark.slow
def test_a_pretrained_resnet_gives_the_same_logits(tmp_path):
    from skimage import data

    photo = torch.from_numpy(data.chelsea()[30:254, 110:334]).permute(2, 0, 1)[None]
    x, stock = (photo / 255 - 0.45) / 0.225, pretrained_resnet18()
    expected = stock(x)
    assert expected.argmax() in range(281, 286)  # ImageNet's domestic cats.
    for name in BATCH_TYPES:
        model = convert(copy.deepcopy(stock), {'type': name})
        for change in (lambda model: model, fuse, revert):
            assert error(change(model)(x), expected) < 1e-5
    assert error(onnx_output(model, x, tmp_path / 'resnet.onnx'), expected) < 1e-5
