"""What works on torch's own layers works on ours, or names the cure."""

import copy
import pickle

import pytest
import torch
from mmcv.cnn import build_norm_layer
from mmengine.model import initialize
from support import backends
from support.backends import needs_torchscript
from support.families import FAMILIES, make
from support.models import assert_same_training, fused_copy
from support.truth import (
    assert_matches,
    channels_last,
    check_step,
    error,
    expected_step,
    randomised,
    step,
)
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

import mmsyncnorm
from mmsyncnorm.openmmlab.registry import LAYERS

X = torch.randn(3, 4, 6, 7, generator=torch.Generator().manual_seed(1))
ON_KERNELS = [family for family in FAMILIES if family not in ('whitening', 'deconv')]


class Image(torch.Tensor):
    pass


@pytest.mark.parametrize('family', FAMILIES)
def test_a_subclass_comes_back_and_may_be_overwritten(family):
    found = []
    for kind in (torch.Tensor, Image):
        torch.manual_seed(0)
        x = X.clone().requires_grad_()
        y = make(family)(x.as_subclass(kind)).relu_()
        assert type(y) is kind
        found.append(torch.autograd.grad(y.sin().sum(), x)[0])
    assert error(*found) < 1e-6


def test_monais_dynunet_keeps_its_metadata():
    monai = pytest.importorskip('monai')
    stock = monai.networks.nets.DynUNet(3, 1, 2, [3] * 3, [1, 2, 2], [2, 2], filters=[4] * 3)
    x = monai.data.MetaTensor(torch.randn(2, 1, 8, 8, 8), meta={'patient': 7})
    ours = fused_copy(stock, norm='fusedIN3d')
    for _ in range(2):
        assert_same_training(ours, stock, x)
    assert ours(x).meta['patient'] == 7


@pytest.mark.parametrize('family', ON_KERNELS)
def test_model_type_which_converts_the_counter_too(family):
    layer = make(family)
    assert_same_training(
        copy.deepcopy(layer).type(torch.float32), layer, X.clone().requires_grad_()
    )


@pytest.mark.parametrize('family', ON_KERNELS)
def test_skip_init(family):
    layer, build = make(family), FAMILIES[family]
    skipped = nn.utils.skip_init(build.func, *build.args, **build.keywords)
    skipped.load_state_dict(layer.state_dict())
    assert_same_training(skipped, layer, X.clone().requires_grad_())


@pytest.mark.parametrize('family', ON_KERNELS)
@pytest.mark.parametrize('has_a_hook_already', [False, True])
def test_each_hook_runs_once_in_a_traced_model(family, has_a_hook_already):
    model = nn.Sequential(make(family))
    if has_a_hook_already:
        model[0].register_forward_hook(lambda _, __, y: y + 1)
    traced = torch.fx.symbolic_trace(model)
    model[0].register_forward_hook(lambda _, __, y: y + 2)
    assert error(traced(X), model(X)) < 1e-6


def test_a_traced_model_is_pickled():
    traced = torch.fx.symbolic_trace(nn.Sequential(make('in-place')))
    assert error(pickle.loads(pickle.dumps(traced))(X), traced(X)) < 1e-6


@needs_torchscript
@pytest.mark.parametrize('family', FAMILIES)
def test_scripting_names_revert(family):
    with pytest.raises(RuntimeError, match=r'Call mmsyncnorm.revert\(model\) first'):
        torch.jit.script(nn.Sequential(make(family)))


@pytest.mark.parametrize('name', [name for name in LAYERS if not name.startswith('SyncND')])
def test_mmengines_initialisers_find_the_layer(name):
    options = {'num_groups': 2} if name == 'fusedGN' else {'affine': True}
    key, layer = build_norm_layer({'type': name, **options}, 4)
    base = {'bn': '_BatchNorm', 'in': '_InstanceNorm', 'gn': 'GroupNorm'}[key]
    initialize(layer, {'type': 'Constant', 'val': 0.5, 'layer': base})
    assert layer.weight.tolist() == [0.5] * 4


@pytest.mark.parametrize('dims', [1, 2, 3])
def test_the_local_layers(dims):
    layer = randomised(build_norm_layer({'type': f'fusedBN{dims}d', 'activation': 'gelu'}, 4)[1])
    assert type(layer) is getattr(mmsyncnorm, f'FusedBatchNorm{dims}d') and not layer.sync_group
    check_step(layer, torch.randn(5, 4, *[3] * dims))


@pytest.mark.parametrize('backend', ['reference', backends.BEST_CPU])
@pytest.mark.parametrize('oddity', ['frozen weight', 'no bias', 'gradient', 'saved input'])
def test_backward_takes_odd_tensors(backend, oddity):
    layer, dy = randomised(mmsyncnorm.FusedBatchNorm2d(4, activation='relu')), torch.randn_like(X)
    layer.bias = None if oddity == 'no bias' else layer.bias
    expected = expected_step(layer, X, dy)
    if oddity == 'frozen weight':
        layer.weight.requires_grad_(False), expected.pop('dweight')

    def pack(tensor):
        return channels_last(tensor) if oddity == 'saved input' and tensor.dim() == 4 else tensor

    with backends.use(backend), saved_tensors_hooks(pack, lambda tensor: tensor):
        found = step(layer, X, channels_last(dy) if oddity == 'gradient' else dy)
    assert_matches(found, expected, 1e-5)


def test_a_change_between_two_calls_is_noticed():
    layer = randomised(mmsyncnorm.NaiveSyncBatchNorm2d(4))
    changes = {
        'eps': 0.5,
        'momentum': None,
        'activation': 'elu',
        'activation_param': 0.3,
        'weight': nn.Parameter(torch.randn(4)),
        'running_var': torch.rand(4),
        'training': False,
    }
    for name, value in changes.items():
        check_step(layer, X)
        setattr(layer, name, value)
        check_step(layer, X)
    layer.bias.data = layer.bias.data[:3]
    with pytest.raises(ValueError, match=r'bias must have shape \(4,\)'):
        layer(X)
