"""What the docs say of TResNet and of an inherited model, and a shipped whitening config."""

import runpy
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import torch
from mmengine.config import Config
from mmengine.registry import MODELS, DefaultScope
from support.commands import snippets, train
from support.truth import error, randomised
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

import mmsyncnorm
from mmsyncnorm.layers.base import ActivatedNorm

DEEPLAB = 'deeplabv3plus/deeplabv3plus_r18-d8_4xb2-80k_cityscapes-512x1024.py'
ONE_LINE, NAMED_LAYERS, _ = snippets('README.md', 'python')


def deeplab_norms(folder, lines):
    base = Path(find_spec('mmseg').origin).parent / '.mim/configs' / DEEPLAB
    (folder / 'config.py').write_text(f'_base_ = {str(base)!r}\n{lines}')
    config = Config.fromfile(folder / 'config.py')
    with DefaultScope.overwrite_default_scope('mmseg'):
        model = MODELS.build(config.model)
    if 'fuse' in config.default_hooks:
        mmsyncnorm.FuseNormHook().prepare(model)
    return [layer for layer in model.modules() if isinstance(layer, _BatchNorm)]


@pytest.mark.parametrize(
    'lines, count',
    [(ONE_LINE, 37), (NAMED_LAYERS, 37), ("norm_cfg = dict(type='naiveSyncBN2d')", 0)],
    ids=['the hook', 'each part named', 'norm_cfg alone'],
)
def test_what_reaches_an_inherited_model(lines, count, tmp_path):
    norms = deeplab_norms(tmp_path, lines)
    ours = [layer for layer in norms if isinstance(layer, ActivatedNorm) and layer.sync_group]
    assert len(norms) == 37 and len(ours) == count


def tresnet():
    import timm

    torch.manual_seed(0)
    model = timm.models.TResNet([1, 1, 1, 1], width_factor=0.25, num_classes=5)
    return randomised(model).double()


def with_inplace_abn(model):
    """Give it the layers that it had up to timm 0.6, imported behind the docs' lines."""
    (lines,) = [block for block in snippets('docs/layers.md', 'py') if 'sys.modules' in block]
    with mock.patch.dict(sys.modules):
        exec(lines, {})
        del sys.modules['timm.layers.inplace_abn']
        inplace_abn = runpy.run_module('timm.layers.inplace_abn')['InplaceAbn']
    for block in list(model.modules()):
        if isinstance(old := getattr(block, 'bn', None), nn.BatchNorm2d):
            slope = getattr(old.act, 'negative_slope', None)
            block.bn = inplace_abn(old.num_features, apply_act=slope is not None, act_param=slope)
            block.bn.double().load_state_dict(old.state_dict(), strict=False)
    assert not [layer for layer in model.modules() if isinstance(layer, _BatchNorm)]
    return model


def converted(model):
    mmsyncnorm.fuse(mmsyncnorm.convert(model))
    assert all(isinstance(m, ActivatedNorm) for m in model.modules() if isinstance(m, _BatchNorm))
    return model


@pytest.mark.parametrize('prepare', [with_inplace_abn, converted])
def test_tresnet(prepare):
    x, found = torch.randn(3, 3, 64, 64, dtype=torch.float64), []
    for model in tresnet(), prepare(tresnet()):
        y = model(x)
        gradients = torch.autograd.grad(y.sin().sum(), list(model.parameters()))
        found.append([y, torch.cat([each.flatten() for each in gradients]), model.eval()(x)])
    assert all(error(ours, theirs) < 1e-9 for theirs, ours in zip(*found))


def test_the_whitening_config_saves_recalibrated_statistics(small_config, tmp_path):
    """From the identity, two steps at a momentum of 0 would have moved nothing."""
    settings = ['model.decode_head.norm_cfg.momentum=0', 'train_dataloader.batch_size=2']
    train(small_config('mmseg', 'whitening'), tmp_path, 2, settings=tuple(settings))
    state = torch.load(tmp_path / 'iter_2.pth', weights_only=False)['state_dict']
    assert state['decode_head.bottleneck.gn.running_mean'].abs().min() > 0
    assert state['backbone.layer1.0.bn1.num_batches_tracked'] == 2
