"""convert(), revert(), and the tools that mistake our layers for plain ones."""

import copy
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from benchmarks.resnet import resnet
from mmcv.cnn import ConvModule, fuse_conv_bn
from mmengine.model import convert_sync_batchnorm, revert_sync_batchnorm
from models import assert_same_training, onnx_output
from torch import nn
from truth import error, randomised

import mmsyncnorm
from mmsyncnorm import FuseNormHook, InPlaceABN, convert, fuse, revert

BATCH_TYPES = ['naiveSyncBN2d', 'inplaceABN', 'inplaceABNSync', 'encodingSyncBN']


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


def test_shared_synchronised_and_unusual_layers():
    shared = nn.BatchNorm2d(4)
    model = nn.Sequential(shared, shared, nn.SyncBatchNorm(4), Doubled(4), InPlaceABN(4))
    stock, x = copy.deepcopy(model).eval(), torch.randn(2, 4, 3, 3)
    convert(model, {'type': 'naiveSyncBN1d'}).eval()
    assert model[0] is model[1] and type(model[0]) is mmsyncnorm.NaiveSyncBatchNorm2d
    assert not isinstance(model[2], nn.SyncBatchNorm) and type(model[3]) is Doubled
    assert error(model(x), stock(x)) < 1e-6
    assert isinstance(convert(shared, {'type': 'inplaceABN'}), InPlaceABN)


@pytest.mark.parametrize(
    'cfg, message',
    [
        ({'type': 'GN'}, 'one of naiveSyncBN1d'),
        ({'type': 'SyncND'}, 'one of naiveSyncBN1d'),
        ('naiveSyncBN2d', r'Give dict\(type=...\)'),
        ({'type': 'inplaceABN', 'activation': 'relu'}, 'would change what the model computes'),
    ],
)
def test_bad_configs_leave_the_model_alone(cfg, message):
    model = mixed_model()
    before = list(model)
    with pytest.raises(ValueError, match=message):
        convert(model, cfg)
    assert list(model) == before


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


def test_fx_keeps_the_activation():
    from mmengine.model.efficient_conv_bn_eval import (
        turn_on_efficient_conv_bn_eval_for_single_model,
    )

    model = randomised(nn.Sequential(nn.Conv2d(3, 4, 1), InPlaceABN(4))).eval()
    x = torch.randn(2, 3, 4, 4)
    expected = model(x)
    turn_on_efficient_conv_bn_eval_for_single_model(model)
    assert error(model(x), expected) == 0


def run_hook(model, /, **config):
    runner = SimpleNamespace(model=model, cfg=config, logger=mock.Mock())
    FuseNormHook().before_run(runner)
    return runner.logger


def test_the_hook_refuses_what_drops_an_activation():
    cfg = {'norm_cfg': {'type': 'inplaceABNSync', 'activation': 'leaky_relu'}}
    for model, config, message in [
        (ConvModule(3, 4, 1, **cfg), {'sync_bn': 'torch'}, 'sync_bn would drop'),
        (ConvModule(3, 4, 1, efficient_conv_bn_eval=True, **cfg), {}, 'efficient_conv_bn_eval'),
        (fuse_conv_bn(ConvModule(3, 4, 1, **cfg)), {'model': cfg}, 'folding has dropped it'),
    ]:
        with pytest.raises(ValueError, match=f'{message}.*revert'):
            run_hook(model, **config)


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
