"""The CPU kernels' activations, group norm and frozen map, against float64 torch."""

import itertools

import pytest
import torch
from support import backends
from support.passes import (
    BOTH_PARAMETERS,
    LAYOUTS,
    PARAMS,
    assert_close,
    batch_norm,
    check,
    group_norm,
    random_state,
    truth,
)
from support.truth import KERNEL_TYPES, TOLERANCE, error

from mmsyncnorm.activations import ACTIVATIONS, NUMBERS
from mmsyncnorm.ops import passes_for
from mmsyncnorm.ops.options import INVSTD, MEAN, Saved, State


@pytest.fixture(params=backends.CPU_KERNELS, autouse=True)
def _each_instruction_set(request):
    with backends.use(request.param):
        yield


@pytest.mark.parametrize('name, param', PARAMS)
def test_each_activation(name, param):
    for dtype, arrange, adds in itertools.product(KERNEL_TYPES, LAYOUTS, (False, True)):
        x = arrange(torch.randn(3, 12, 7, 11) + torch.randn(12, 1, 1)).to(dtype)
        check(batch_norm(name, param), x, adds)
        check(batch_norm(name, param), x, adds, in_stages=True)
        check(group_norm(name, 3, param), x, adds)


def activation_alone(name, param, z):
    """Return the output and the derivative, through a norm that changes nothing."""
    options = batch_norm(name, param, training=False)._replace(eps=0.0)
    x = z.view(1, 1, -1)
    passes = passes_for(x, False)
    y, coefficients = passes.normalize(
        options, x, None, State(None, None, *torch.eye(2)[1, :, None])
    )
    dx = passes.grad_input(options, Saved(x, coefficients), torch.ones_like(x), None)
    return y.flatten(), dx.flatten()


@pytest.mark.parametrize('name, param', PARAMS)
def test_huge_values_follow_the_asymptotes_and_nan_passes_through(name, param):
    z = torch.tensor([100, 1e4, 1e13, 1e20, 3e38])
    z = torch.cat([z, -z, torch.tensor([torch.nan])])
    wide = z.double().requires_grad_()
    expected = ACTIVATIONS[NUMBERS[name]].function(wide, param)
    (derivative,) = torch.autograd.grad(expected.sum(), wide)
    y, dx = activation_alone(name, param, z)
    torch.testing.assert_close(y, expected.float(), rtol=1e-6, atol=1e-30, equal_nan=True)
    torch.testing.assert_close(dx[:-1], derivative[:-1].float(), rtol=1e-6, atol=1e-30)


@pytest.mark.parametrize('name', ['elu', 'silu', 'gelu', 'gelu_tanh'])
def test_smooth_activations_are_accurate_in_every_range(name):
    """A channel with a low bias lies wholly in the tail, where 1 + erf(z) would cancel."""
    for low, high in [(-1e-4, 1e-4), *((start, start + 1) for start in range(-6, 12))]:
        z = torch.linspace(low, high, 1000)
        wide = z.double().requires_grad_()
        expected = ACTIVATIONS[NUMBERS[name]].function(wide, 1.0)
        expected = expected, *torch.autograd.grad(expected.sum(), wide)
        assert_close(activation_alone(name, 1.0, z), expected, 3e-6, low)


# Shapes, and the channels in a group. Each takes another way through the tiling.
GROUPS = [
    ((5, 12), 4),
    ((40, 96, 1, 1), 3),
    ((3, 70, 2, 2), 35),
    ((2, 64, 7, 7), 2),
    ((1, 6, 130, 131), 6),
    ((1, 10, 90, 91), 5),
    ((3, 330, 8, 9), 33),
    ((2, 4200, 3, 3), 2100),
    ((9, 1200, 2, 2), 600),
    ((2, 8, 3, 4, 5), 4),
]


@pytest.mark.parametrize('shape, pooled_channels', GROUPS)
@pytest.mark.parametrize('threads', [1, 3])
def test_group_norm(shape, pooled_channels, threads):
    options = group_norm('silu', pooled_channels)
    with backends.on_threads(threads):
        for arrange, in_stages in itertools.product(LAYOUTS, (False, True)):
            x = torch.randn(shape) + torch.randn(*shape[:2], *[1] * len(shape[2:]))
            coefficients = check(options, arrange(x), adds=in_stages, in_stages=in_stages)
            variance, mean = torch.var_mean(x.view(-1, x[0, :pooled_channels].numel()), 1, False)
            for row, values in (MEAN, mean), (INVSTD, (variance + 1e-5).rsqrt()):
                assert error(coefficients[row], values.repeat_interleave(pooled_channels)) < 1e-6


@pytest.mark.parametrize('arrange', LAYOUTS)
def test_group_norm_with_a_large_mean(arrange):
    check(group_norm('gelu', 4), arrange(torch.randn(2, 8, 9, 9) + 1e4))


@pytest.mark.parametrize('arrange', LAYOUTS)
def test_group_norm_from_its_output_and_without_parameters(arrange):
    options, (x, dy) = group_norm('leaky_relu', 4, 0.1), map(arrange, torch.randn(2, 3, 8, 5, 5))
    expected = truth(options, State(torch.ones(8), torch.zeros(8)), x, dy, None)
    passes = passes_for(x, True)
    y, coefficients = passes.normalize(options, x, None, State(), invertible=True)
    dx = passes.gradients(options, Saved(y, coefficients, from_output=True), dy, (None, None))[0]
    assert_close([y, dx], expected[:2], 1e-5, None)


@pytest.mark.parametrize('shape', [(0, 6, 3), (2, 6, 0)])
def test_group_norm_of_nothing(shape):
    options, x = group_norm('silu', 3), torch.empty(shape)
    passes = passes_for(x, True)
    y, coefficients = passes.normalize(options, x, None, random_state(6))
    dx, weight, bias, _ = passes.gradients(options, Saved(x, coefficients), x, BOTH_PARAMETERS)
    assert y.shape == dx.shape == shape and weight.tolist() == bias.tolist() == [0] * 6


@pytest.mark.parametrize('name, param', [('none', 0), ('relu', 0), ('leaky_relu', 0.1)])
def test_frozen_gradients(name, param):
    options = batch_norm(name, param, training=False)
    for dtype, arrange, adds in itertools.product(KERNEL_TYPES, LAYOUTS, (False, True)):
        x, dy, residual = map(arrange, torch.randn(3, 2, 37, 7, 9).to(dtype))
        state, residual = random_state(37, has_buffers=True), residual if adds else None
        _, dx, _, _, *others = truth(options, state, x, dy, residual)
        passes = passes_for(x, False)
        y, coefficients = passes.normalize(options, x, None, state, False, residual)
        output = None if name == 'none' else y
        found = passes.frozen_gradients(options, coefficients, output, dy, adds)
        assert_close(found, [dx, *others], TOLERANCE[dtype], (dtype, adds))


@pytest.mark.parametrize(
    'options, cause',
    [
        (batch_norm('none')._replace(activation=len(ACTIVATIONS)), 'unknown to the kernels'),
        (batch_norm('none')._replace(activation=-1), 'unknown to the kernels'),
        (batch_norm('none')._replace(pooled_channels=2), 'single samples'),
        (group_norm('none', 4), 'in groups of 4'),
        (group_norm('none', 0), 'in groups of 0'),
        (group_norm('none', 2), 'running statistics'),
    ],
)
def test_bad_options_are_refused_before_the_buffers_move(options, cause):
    x, state = torch.randn(2, 6, 5), random_state(6, has_buffers=True)
    before = state.running_mean.clone()
    with pytest.raises(RuntimeError, match=cause):
        passes_for(x, options.per_sample).normalize(options, x, None, state)
    assert torch.equal(state.running_mean, before)


@pytest.mark.parametrize('name, param', [*PARAMS, ('leaky_relu', 0.0)])
def test_the_kernels_and_the_table_agree_on_when_the_output_is_enough(name, param):
    options, x = batch_norm(name, param), torch.randn(2, 6, 5)
    passes = passes_for(x, False)
    y, coefficients = passes.normalize(options, x, None, State(), False, x)
    for backward in (
        lambda: passes.gradients(options, Saved(x, coefficients, output=y), x, (None, None)),
        lambda: passes.frozen_gradients(
            options._replace(batch_statistics=False), coefficients, y, x, True
        ),
    ):
        if ACTIVATIONS[options.activation].output_is_enough(param):
            assert backward()[3].shape == x.shape
        else:
            with pytest.raises(RuntimeError, match='from its output'):
                backward()


@pytest.mark.parametrize('name, param', [('relu', 0), ('silu', 0), ('leaky_relu', 0)])
def test_only_an_invertible_activation_is_inverted(name, param):
    x = torch.randn(2, 6, 5)
    with pytest.raises(RuntimeError, match='cannot be inverted'):
        passes_for(x, False).normalize(batch_norm(name, param), x, None, State(), invertible=True)
