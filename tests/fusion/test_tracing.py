"""A trace freezes no Python state: whatever changes gives the stock result at the next call."""

import copy
import functools
import inspect
import pickle
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support.models import assert_same_training, fused_calls, fused_copy
from support.truth import error, randomised
from torch import nn

from mmsyncnorm import convert, revert
from mmsyncnorm.conversion.outcomes import outcomes
from mmsyncnorm.fusion import forwards

SCALE, CALLS, STATE = 2, 0, {'scale': 2}


def helper(y):
    return y * SCALE


class Counter(nn.Module):
    count = 0

    def forward(self, x):
        self.count += 1
        return None if self.count % 2 else x


class Appender(nn.Linear):
    def forward(self, features):
        features.append(features[0].sin())


class Block(nn.Module):
    factor = 1

    def __init__(self, rest):
        super().__init__()
        self.conv, self.norm, self.act = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU()
        self.counter, self.appender, self.extra = Counter(), Appender(1, 1), None
        self.rest, self.scales, self.number = rest, [1, 2], 0
        self.register_parameter('gamma', None)

    def forward(self, x):
        return self.rest(self, self.activate(self.norm(self.conv(x))))

    def activate(self, z):
        return self.act(z)

    @property
    def scale(self):
        return self.scales[0] * self.factor


def reads_much(m, y):
    y = helper(y) * m.scale * getattr(m, 'late', 1) * len(m.scales)
    y = y if m.gamma is None else y * m.gamma
    return y if m.extra is None else m.extra(y)


def sets_a_global(m, y):
    global CALLS
    CALLS = 1
    return y


def asks_if_a_result_is_none(m, y):
    other = m.counter(y)
    return y if other is None else y * other


def reads_after_a_call(m, y):
    m.counter(y)
    return y * m.counter.count


def lends_a_list(m, y):
    m.appender(features := [y])
    return sum(features)


def catches(m, y):
    try:
        return y + m.counter(y)
    except TypeError:
        return y


def counts(m, y):
    m.number += 1
    return y * m.number


def remembers(m, y, seen=[]):  # noqa: B006
    seen.append(1)
    return y * (len(seen) > 0)


def grows_a_size(m, y):
    size = larger = y.size(1)
    larger += 1
    return y * size * larger


UNTRACEABLE = {
    sets_a_global: 'it uses self.rest',
    asks_if_a_result_is_none: 'it uses self.rest',
    catches: 'it uses self.rest',
    reads_after_a_call: 'it reads .count of a child that it has called',
    lends_a_list: 'it gives a child a list',
    counts: 'it sets .number',
    remembers: 'it changes a default',
    lambda m, y: y * STATE['scale']: 'it uses STATE',
    lambda m, y: y * torch.rand(1): 'it calls rand on no tensor',
    lambda m, y: y * (2 if torch.is_grad_enabled() else 3): 'it calls is_grad_enabled on no tensor',
    lambda m, y: y * 2 if y.sum() > 0 else y: 'it branches on a tensor',
    lambda m, y: y * hasattr(y, 'meta'): 'it calls hasattr on no module',
    lambda m, y: y * (m.scales.append(1) or len(m.scales)): 'it changes self.scales',
    lambda m, y: y * (m.act == m.act): 'it compares modules',
    lambda m, y: y * len(m.__dict__['scales']): 'it uses self.__dict__',
}


def pair(rest):
    stock = randomised(Block(rest))
    return fused_copy(stock), stock


@pytest.mark.parametrize('rest', UNTRACEABLE)
def test_a_forward_that_cannot_be_confined_runs_as_it_is(rest):
    (fused, stock), x, found = pair(rest), torch.randn(3, 4, 5, 5), []
    for model in fused, stock:
        torch.manual_seed(0)
        found.append(torch.stack([model(x) for _ in range(3)]))
    assert error(*found) < 1e-5
    assert f'Block is not traced, since {UNTRACEABLE[rest]}' in outcomes(fused)['norm'].obstacle


def test_an_operation_in_place_on_a_size_leaves_its_other_users_alone():
    (fused, stock), x = pair(grows_a_size), torch.randn(3, 4, 5, 5)
    assert fused_calls(fused, x) == ['relu']
    assert_same_training(fused, stock, x)


CHANGES = {
    'a list': lambda m: m.scales.__setitem__(0, 3),
    'a longer list': lambda m: m.scales.append(3),
    'a new attribute': lambda m: setattr(m, 'late', 3),
    'a shadowed constant': lambda m: setattr(m, 'factor', 3),
    'a tensor for a number': lambda m: setattr(m, 'factor', torch.ones((), requires_grad=True) * 2),
    'a new parameter': lambda m: setattr(m, 'gamma', nn.Parameter(torch.tensor(3.0))),
    'a new child': lambda m: setattr(m, 'extra', nn.Tanh()),
    'another activation': lambda m: setattr(m, 'act', nn.LeakyReLU(0.5)),
    'another class': lambda m: setattr(m.act, '__class__', nn.Tanh),
    'no norm': lambda m: setattr(m, 'norm', nn.Identity()),
    'a method on the instance': lambda m: setattr(m, 'activate', torch.sin),
    "the activation's forward": lambda m: setattr(m.act, 'forward', torch.sin),
    "the norm's forward": lambda m: setattr(m.norm, 'forward', torch.sin),
}
PATCHES = {
    'a global': (sys.modules[__name__], 'SCALE', 3),
    'a helper': (sys.modules[__name__], 'helper', torch.sin),
    "a helper's code": (helper, '__code__', (lambda y: y * 5).__code__),
    'a constant of the class': (Block, 'factor', 3),
    'a property': (Block, 'scale', 3),
    'a method': (Block, 'activate', lambda self, z: z.sin()),
    'the forward': (Block, 'forward', lambda self, x: self.norm(self.conv(x)).cos()),
    "the activation's class": (nn.ReLU, 'forward', lambda self, z: z.sin()),
    "the activation's call": (nn.ReLU, '__call__', lambda self, z: z.sin()),
    "torch's function": (F, 'relu', lambda z, inplace: z.sin()),
}


@pytest.mark.parametrize('change', [*CHANGES, *PATCHES])
def test_a_later_change(change, monkeypatch):
    (fused, stock), x = pair(reads_much), torch.randn(3, 4, 5, 5)
    before = stock(x), fused(x)
    assert outcomes(fused)['norm'].fused == 'relu'
    if change in PATCHES:
        monkeypatch.setattr(*PATCHES[change])
    else:
        CHANGES[change](fused), CHANGES[change](stock)
    assert error(fused(x), stock(x)) < 1e-5 and error(before[1], stock(x)) > 0.1


def test_a_patch_of_our_layers_class():
    fused, x = pair(reads_much)[0], torch.randn(3, 4, 5, 5)
    fused(x)
    with mock.patch.object(type(fused.norm), 'forward', lambda self, z: z * 0):
        assert not fused(x).any()


def test_a_hook_unfuses_only_its_own_norm_and_only_while_it_is_there():
    fused = fused_copy(nn.Sequential(*(m for _ in 'ab' for m in (nn.BatchNorm2d(4), nn.ReLU()))))
    x, found = torch.randn(3, 4, 5, 5), []
    for _ in range(forwards.MOST_TRACES):
        with fused[0].register_forward_hook(lambda *_: None):
            found.append(len(fused_calls(fused, x))), fused(x)
        fused(x), found.append(sum(what == 'relu' for what, _ in outcomes(fused).values()))
    assert found == [1, 2] * forwards.MOST_TRACES


def test_an_attribute_that_keeps_changing_is_not_traced_for_ever(caplog):
    (fused, stock), x = pair(reads_much), torch.randn(3, 4, 5, 5)
    for number in range(1, forwards.MOST_TRACES + 3):
        fused.late = stock.late = number
        assert error(fused(x), stock(x)) < 1e-5
    assert 'its attributes keep changing' in caplog.text


def test_a_wrapper_as_accelerate_makes_it():
    (fused, stock), x = pair(reads_much), torch.randn(3, 4, 5, 5)
    fused._old_forward = fused.forward
    fused.forward = functools.update_wrapper(functools.partial(wrapped, fused), fused._old_forward)
    assert list(inspect.signature(fused.forward).parameters) == ['x']
    for each in fused, copy.deepcopy(fused):
        assert error(each(x), stock(x) + 1) < 1e-5 and outcomes(each)['norm'].fused == 'relu'
    del fused.forward.__wrapped__
    vars(fused.forward).clear()
    assert b'mmsyncnorm' not in pickle.dumps(revert(fused))
    assert error(fused(x), stock(x) + 1) < 1e-5


def wrapped(module, x):
    return module._old_forward(x) + 1


def test_converting_a_fused_model_again_keeps_it_fused():
    fused, x = pair(reads_much)[0], torch.randn(3, 4, 5, 5)
    assert fused_calls(convert(fused, {'type': 'fusedBN2d'}), x) == ['relu']


def test_a_forward_that_outlives_its_module_says_so():
    forward = pair(reads_much)[0].forward
    with pytest.raises(ReferenceError, match='Keep the module'):
        forward(torch.randn(3, 4, 5, 5))
