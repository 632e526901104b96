"""What earlier releases stored opens, and gives the results that it gave then."""

import pickle

import pytest
import torch
from support.commands import ROOT, evaluate, logged
from support.models import fused_calls
from support.stored_models import BUILDERS, DATA, one_step
from support.truth import error
from torch.nn.modules.batchnorm import _BatchNorm

from mmsyncnorm import InPlaceABNSync, revert
from mmsyncnorm.replay.replayer import GraphedForward

each_format = pytest.mark.parametrize('folder', BUILDERS)
each_model = pytest.mark.parametrize(
    'folder, name', [(folder, name) for folder, names in BUILDERS.items() for name in names]
)


def load(folder, name, kind):
    return torch.load(DATA / folder / f'{name}.{kind}.pt', weights_only=False)


def assert_gives_the_stored_results(model, folder, name):
    stored = load(folder, name, 'state')['results']
    for found, expected in zip(one_step(model), stored, strict=True):
        assert error(found, expected) < 1e-4


@each_model
def test_whole_models(folder, name):
    model = load(folder, name, 'model')
    assert_gives_the_stored_results(model, folder, name)
    assert_gives_the_stored_results(pickle.loads(pickle.dumps(model)), folder, name)
    x = torch.randn(2, 4, 6, 6)
    expected = model.eval()(x)
    assert error(revert(model)(x), expected) < 1e-4


@each_model
def test_state_dicts(folder, name):
    model = BUILDERS[folder][name]()
    model.load_state_dict(load(folder, name, 'state')['state_dict'], strict=True)
    assert_gives_the_stored_results(model, folder, name)


@each_format
@pytest.mark.parametrize('name', ['fused', 'recomputing'])
def test_a_fused_model_is_still_fused(folder, name):
    model = load(folder, name, 'model')
    model(x := torch.randn(2, 4, 6, 6))  # Format 2 has a hook only for the end of a forward.
    assert fused_calls(model, x) == ['relu', 'add relu'] * 2
    assert model[0].norm.fusion.recomputes == (name == 'recomputing')
    assert type(model) is torch.nn.Sequential


@pytest.mark.parametrize('name', ['graphs', 'channels_last', 'not_yet_run'])
def test_the_hooks_options_still_hold(name):
    model = load('format3', name, 'model')
    assert fused_calls(model, x := torch.randn(2, 4, 6, 6)) == ['relu', 'add relu'] * 2
    assert model(x).is_contiguous() == (name != 'channels_last')
    assert isinstance(model.forward, GraphedForward) == (name == 'graphs')


@each_model
def test_a_reverted_model_no_longer_needs_the_package(folder, name):
    if name != 'layers':  # Whitening in training mode has no plain form.
        assert b'mmsyncnorm' not in pickle.dumps(revert(load(folder, name, 'model')))


@pytest.mark.parametrize('folder', ['format2', 'format3'])
def test_layers_that_recomputed_by_themselves_still_do(folder):
    assert load(folder, 'self_fusing', 'model')[0].norm.fusion.recomputes


@each_format
def test_layers_keep_their_activation_their_ranks_and_their_kind(folder):
    layer = load(folder, 'config', 'model').bn
    assert isinstance(layer, InPlaceABNSync) and isinstance(layer, _BatchNorm)
    assert layer.activation == 'leaky_relu'
    synchronised = [layer.sync_group is not None for layer in load(folder, 'layers', 'model')[1::2]]
    assert synchronised == [True, True, True, False, True, True, False, True, True]


@pytest.mark.parametrize(
    'folder, name, accuracy',
    [
        ('format1', 'inplace_abn', 81.6121),
        ('format2', 'naive_sync_bn', 81.6121),
        ('format3', 'naive_sync_bn', 82.6196),
    ],
)
def test_an_mmengine_checkpoint(folder, name, accuracy, tmp_path):
    config = ROOT / f'configs/digits/{name}.py'
    log = evaluate(config, DATA / folder / f'digits_{name}.pth', tmp_path)
    assert logged('accuracy', log) == [accuracy]
