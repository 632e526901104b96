"""The reference's passes, and their second derivatives, against float64 torch."""

import pytest
import torch
import torch.nn.functional as F
from support import backends

from mmsyncnorm.activations import ACTIVATIONS, NUMBERS
from mmsyncnorm.core import second_order
from mmsyncnorm.ops import passes_for
from mmsyncnorm.ops.options import Options, Saved, State
from mmsyncnorm.ops.reference import input_from_output

REFERENCES = ['reference', 'reference-in-pieces']
NORMS = {
    'batch': lambda x, w, b: F.batch_norm(x, None, None, w, b, True),
    'instance': lambda x, w, b: F.group_norm(x, 6, w, b),
    'group': lambda x, w, b: F.group_norm(x, 2, w, b),
}
PARAMS = [(a.name, a.default_param) for a in ACTIVATIONS] + [('leaky_relu', -0.5), ('elu', 0.3)]


def options_of(norm, name, param):
    pooled_channels = 3 if norm == 'group' else 1
    return Options(NUMBERS[name], param, 1e-5, 0.1, True, False, norm != 'batch', pooled_channels)


def tensors(dtype):
    """The input, the weight with a zero in it, the bias, the residual and the output's gradient."""
    torch.manual_seed(0)
    x, residual, dy = torch.randn(3, 3, 6, 4, 5, dtype=dtype)
    weight = torch.tensor([3, 0, -2, 1, 0.5, 4], dtype=dtype)
    return x + torch.arange(6).view(6, 1, 1), weight, torch.randn(6, dtype=dtype), residual, dy


def with_torch(norm, options, x, weight, bias, residual=None):
    z = NORMS[norm](x, weight, bias) + (0 if residual is None else residual)
    return ACTIVATIONS[options.activation].function(z, options.activation_param)


def forward(options, x, weight, bias, residual=None):
    passes = passes_for(x, options.per_sample)
    y, coefficients = passes.normalize(options, x, None, State(weight, bias), False, residual)
    if residual is not None and ACTIVATIONS[options.activation].output_is_enough(options[1]):
        return passes, y, Saved(x, coefficients, output=y)
    return passes, y, Saved(x, coefficients, residual=residual)


@pytest.mark.parametrize('backend', REFERENCES)
@pytest.mark.parametrize('norm', NORMS)
@pytest.mark.parametrize('name, param', PARAMS)
@pytest.mark.parametrize('count', [3, 4], ids=['plain', 'residual'])
def test_outputs_and_gradients(backend, norm, name, param, count):
    options = options_of(norm, name, param)
    for dtype, layout, tolerance in [
        (torch.float64, torch.contiguous_format, 1e-11),
        (torch.float32, torch.contiguous_format, 1e-5),
        (torch.float32, torch.channels_last, 1e-5),
    ]:
        *inputs, dy = (t.to(memory_format=layout) if t.dim() == 4 else t for t in tensors(dtype))
        leaves = [t.double().contiguous().clone().requires_grad_() for t in inputs[:count]]
        truth = with_torch(norm, options, *leaves)
        expected = truth, *torch.autograd.grad(truth, leaves, dy.double().contiguous())
        with backends.use(backend):
            passes, y, saved = forward(options, *inputs[:count])
            actual = y, *passes.gradients(options, saved, dy, (dtype, dtype))[:count]
        torch.testing.assert_close(
            actual, expected, rtol=tolerance, atol=tolerance, check_dtype=False
        )
        assert all(t.stride() == dy.stride() for t in actual if t.dim() == 4)
        assert torch.equal(passes.repeat(options, *saved[:2], inputs[3] if count > 3 else None), y)


@pytest.mark.parametrize('norm', NORMS)
@pytest.mark.parametrize('name, param', PARAMS)
@pytest.mark.parametrize('count', [3, 4], ids=['plain', 'residual'])
def test_second_derivatives(norm, name, param, count):
    options = options_of(norm, name, param)
    *inputs, dy = (t.clone().requires_grad_() for t in tensors(torch.float64))
    inputs = inputs[:count]
    with backends.use('reference'):
        saved = forward(options, *inputs)[2]
    shard = second_order.Shard(saved, State(*inputs[1:3]), dy, (torch.float64, torch.float64))
    ours = second_order.gradients([shard], options, None)[0][:count]
    theirs = torch.autograd.grad(with_torch(norm, options, *inputs), inputs, dy, create_graph=True)
    actual, expected = (
        torch.autograd.grad(
            sum(g.sin().sum() for g in first), [*inputs, dy], materialize_grads=True
        )
        for first in (ours, theirs)
    )
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize('name, param', [('silu', 0), ('elu', 1), ('leaky_relu', -0.5)])
def test_an_output_that_is_not_enough_is_refused(name, param):
    options = options_of('batch', name, param)
    *inputs, dy = tensors(torch.float32)
    with backends.use('reference'):
        passes, y, saved = forward(options, *inputs)
    with pytest.raises(ValueError, match='does not follow from its output'):
        passes.gradients(options, Saved(*saved[:2], output=y), dy, (None, None))


@pytest.mark.parametrize('norm', NORMS)
def test_the_input_and_its_gradient_follow_from_the_output(norm):
    options = options_of(norm, 'leaky_relu', 0.1)
    x, weight, bias, _, dy = tensors(torch.float64)
    weight = weight + 0.25
    with backends.use('reference'):
        passes = passes_for(x, options.per_sample)
    y, coefficients = passes.normalize(options, x, None, State(weight, bias), invertible=True)
    saved = Saved(y, coefficients, from_output=True)
    torch.testing.assert_close(input_from_output(options, saved), x)
    expected = torch.autograd.grad(
        with_torch(norm, options, x.requires_grad_(), weight, bias), x, dy
    )
    torch.testing.assert_close(passes.gradients(options, saved, dy, (None, None))[0], expected[0])
