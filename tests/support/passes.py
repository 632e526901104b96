"""Holds a back end's passes, with no layer around them, against float64 torch."""

import torch
import torch.nn.functional as F

from mmsyncnorm.activations import ACTIVATIONS, NUMBERS
from mmsyncnorm.ops import passes_for
from mmsyncnorm.ops.options import Options, Saved, State
from support.truth import TOLERANCE, channels_last, error

PARAMS = [(a.name, a.default_param) for a in ACTIVATIONS] + [('leaky_relu', -0.5), ('elu', 0.3)]


LAYOUTS = torch.clone, channels_last


KINKS = -3, 0, 3, 6


BOTH_PARAMETERS = torch.float32, torch.float32


def batch_norm(name, param=0.0, training=True):
    return Options(NUMBERS[name], param, 1e-5, 0.1, training, False, False)


def group_norm(name, pooled_channels, param=0.0):
    return Options(NUMBERS[name], param, 1e-5, 0.1, True, False, True, pooled_channels)


def random_state(channels, has_buffers=False):
    """Some weights are zero, and the others spread the outputs over every kink."""
    weight, bias, mean = torch.randn(3, channels)
    weight[1::5] = 0
    buffers = (mean, torch.rand(channels) + 0.5) if has_buffers else ()
    return State(3 * weight, bias, *buffers)


def truth(options, state, x, dy, residual):
    """Return y and the gradients. Zeroes ``dy`` where rounding decides the side of a kink."""
    inputs = [x, state.weight, state.bias] + ([] if residual is None else [residual])
    x, weight, bias, *added = leaves = [t.double().contiguous().requires_grad_() for t in inputs]
    if options.per_sample:
        z = torch.group_norm(x, x.size(1) // options.pooled_channels, weight, bias)
    else:
        buffers = [None if t is None else t.double() for t in state[2:4]]
        z = F.batch_norm(x, *buffers, weight, bias, options.batch_statistics)
    z = sum(added, z)
    for kink in KINKS:
        dy.masked_fill_((z - kink).abs() < 1e-3, 0)
    y = ACTIVATIONS[options.activation].function(z, options.activation_param)
    return y, *torch.autograd.grad(y, leaves, dy.double().contiguous())


def assert_close(actual, expected, tolerance, case):
    actual = [tensor for tensor in actual if tensor is not None]
    errors = [error(*pair) for pair in zip(actual, expected, strict=True)]
    assert all(found <= tolerance for found in errors), (errors, case)


def check(options, x, adds=False, in_stages=False, state=None):
    state = state or random_state(x.size(1))
    dy, residual = torch.randn_like(x), torch.randn_like(x) if adds else None
    expected = truth(options, state, x, dy, residual)
    passes = passes_for(x, options.per_sample)
    sums = passes.moments(options, x) if in_stages else None
    y, coefficients = passes.normalize(options, x, sums, state, False, residual)
    saved = Saved(x, coefficients, residual=residual)
    if adds and ACTIVATIONS[options.activation].output_is_enough(options.activation_param):
        saved = Saved(x, coefficients, output=y)
    if in_stages:
        sums, (_, *others) = passes.grad_sums(options, saved, dy, BOTH_PARAMETERS)
        gradients = passes.grad_input(options, saved, others[2] if adds else dy, sums), *others
    else:
        gradients = passes.gradients(options, saved, dy, BOTH_PARAMETERS)
    case = x.shape, x.stride(), x.dtype, adds, in_stages
    assert_close([y, *gradients], expected, TOLERANCE[x.dtype], case)
    assert y.stride() == gradients[0].stride() == x.stride()
    assert torch.equal(passes.repeat(options, x, coefficients, residual), y)
    return coefficients
