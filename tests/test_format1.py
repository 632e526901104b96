"""What commit 3ff1578 stored opens, and gives the results that it gave then."""

import pickle

import format1_models
import pytest
import torch
from commands import ROOT, logged
from format1_models import FOLDER, one_step
from models import fused_calls
from test_tools import evaluate
from torch.nn.modules.batchnorm import _BatchNorm
from truth import error

from mmsyncnorm import InPlaceABNSync, revert

BUILDERS = {
    'layers': format1_models.every_layer,
    'config': lambda: format1_models.from_a_config(activation='leaky_relu'),  # The upgrade step.
    'fused': lambda: format1_models.fused(recompute=False),
    'recomputing': lambda: format1_models.fused(recompute=True),
}


def load(name, kind):
    return torch.load(FOLDER / f'{name}.{kind}.pt', weights_only=False)


def assert_gives_the_stored_results(model, name):
    for found, expected in zip(one_step(model), load(name, 'state')['results'], strict=True):
        assert error(found, expected) < 1e-4


@pytest.mark.parametrize('name', BUILDERS)
def test_whole_models(name):
    model = load(name, 'model')
    assert_gives_the_stored_results(model, name)
    assert_gives_the_stored_results(pickle.loads(pickle.dumps(model)), name)
    x = torch.randn(2, 4, 6, 6)
    expected = model.eval()(x)
    assert error(revert(model)(x), expected) < 1e-4


@pytest.mark.parametrize('name', BUILDERS)
def test_state_dicts(name):
    model = BUILDERS[name]()
    model.load_state_dict(load(name, 'state')['state_dict'], strict=True)
    assert_gives_the_stored_results(model, name)


@pytest.mark.parametrize('name', ['fused', 'recomputing'])
def test_a_fused_model_is_still_fused(name):
    model = load(name, 'model')
    assert fused_calls(model, torch.randn(2, 4, 6, 6)) == ['relu', 'add relu'] * 2
    assert model[0].norm.fusion.recomputes == (name == 'recomputing')
    assert type(model) is torch.nn.Sequential


def test_layers_keep_their_activation_their_ranks_and_their_kind():
    layer = load('config', 'model').bn
    assert isinstance(layer, InPlaceABNSync) and isinstance(layer, _BatchNorm)
    assert layer.activation == 'leaky_relu'
    synchronised = [layer.sync_group is not None for layer in load('layers', 'model')[1::2]]
    assert synchronised == [True, True, True, False, True, True, False, True, True]


def test_an_mmengine_checkpoint(tmp_path):
    config = ROOT / 'configs/digits/inplace_abn.py'
    log = evaluate(config, FOLDER / 'digits_inplace_abn.pth', tmp_path)
    assert logged('accuracy', log) == [81.6121]
