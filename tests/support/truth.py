"""The independent truth, float64 torch, and the comparison with it."""

import os

import torch
import torch.nn.functional as F
from torch import nn

from mmsyncnorm.core import function
from mmsyncnorm.core.plan import begin

TOLERANCE = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 6e-3, torch.float64: 1e-10}
KERNEL_TYPES = [torch.float32, torch.float16, torch.bfloat16]
ACTIVATIONS = ['none', 'relu', 'leaky_relu', 'elu']
MORE_ACTIVATIONS = ['silu', 'gelu', 'gelu_tanh', 'relu6', 'hardswish']
KINKS = {'relu6': (0, 6), 'hardswish': (-3, 3)}
BUFFERS = ('running_mean', 'running_var', 'num_batches_tracked', 'running_cov_isqrt')
CASES = int(os.environ.get('PROPERTY_CASES', '100'))


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def randomised(layer, seed=0):
    """Give a layer parameters of both signs, and buffers that are not the defaults."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, tensor in layer.state_dict(keep_vars=True).items():
            if tensor.dim() == 1:
                noise = torch.rand(len(tensor), generator=generator)
                signs = torch.randint(2, noise.shape, generator=generator) * 2 - 1
                if name.endswith('weight'):
                    tensor.copy_((noise + 0.5) * signs)
                else:
                    tensor.copy_(noise + 0.5 if name.endswith('var') else noise - 0.5)
    return layer


def activate(z, activation, param):
    if activation in ('none', 'identity'):
        return z
    if activation == 'gelu_tanh':
        return F.gelu(z, approximate='tanh')
    return getattr(F, activation)(z, *[param] * (activation in ('leaky_relu', 'elu')))


def torch_twin(layer, dims):
    """Return torch's float64 layer with the same settings and state."""
    if isinstance(layer, nn.GroupNorm):
        twin = nn.GroupNorm(layer.num_groups, layer.num_channels, layer.eps, layer.affine).double()
    else:
        kind = 'Instance' if isinstance(layer, nn.modules.instancenorm._InstanceNorm) else 'Batch'
        settings = layer.eps, layer.momentum, layer.affine, layer.track_running_stats
        twin = getattr(nn, f'{kind}Norm{max(dims - 2, 1)}d')(layer.num_features, *settings).double()
    if layer.bias is None:
        twin.bias = None
    twin.load_state_dict(layer.state_dict())
    return twin.train(layer.training)


def results(layer, y, inputs, dy):
    """Run backward, and collect everything that a step produces."""
    wanted = {**inputs, 'dweight': layer.weight, 'dbias': layer.bias}
    wanted = {name: t for name, t in wanted.items() if t is not None and t.requires_grad}
    found = {'y': y.detach().clone()}
    found.update(zip(wanted, torch.autograd.grad(y, list(wanted.values()), dy)))
    for name in BUFFERS:
        if getattr(layer, name, None) is not None:
            found[name] = getattr(layer, name).clone()
    return found


def with_residual(layer, x, residual):
    """Run the kernels as fusion does for an add, whatever the layouts are."""
    x, plan, state, exchange = begin(x, layer._state(), layer)
    return function.apply_plan(x, plan, state, exchange, None, plan.passes.conform(residual))


def step(layer, x, dy, residual=None):
    x = x.detach().requires_grad_()
    if residual is None:
        return results(layer, layer(x), {'dx': x}, dy)
    residual = residual.detach().requires_grad_()
    y = with_residual(layer, x, residual)
    return results(layer, y, {'dx': x, 'dresidual': residual}, dy)


def expected_step(layer, x, dy, residual=None):
    """Return the truth for ``step``. Zeroes ``dy`` where rounding decides the side of a kink."""
    twin = torch_twin(layer, x.dim())
    inputs = {'dx': x.detach().cpu().double().contiguous().requires_grad_()}
    z = twin(inputs['dx'])
    if residual is not None:
        inputs['dresidual'] = residual.detach().cpu().double().requires_grad_()
        z = z + inputs['dresidual']
    if layer.has_activation:
        for kink in KINKS.get(layer.activation, [0]):
            dy.masked_fill_(((z - kink).abs() < 1e-4).to(dy.device), 0)
    y = activate(z, layer.activation, layer.activation_param)
    return results(twin, y, inputs, dy.cpu().double().contiguous())


def error(actual, expected):
    expected = expected.detach().cpu().double()
    return float((actual.detach().cpu().double() - expected).norm() / expected.norm().clamp(1e-30))


def assert_matches(actual, expected, tolerance):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert actual[name].shape == value.shape, name
        assert error(actual[name], value) <= tolerance, (name, error(actual[name], value))


def check_step(layer, x, residual=None, tolerance=None):
    dy = torch.randn(x.shape).to(x)
    expected = expected_step(layer, x, dy, residual)
    actual = step(layer, x, dy, residual)
    assert_matches(actual, expected, tolerance or TOLERANCE[x.dtype])
    assert actual['y'].dtype == actual['dx'].dtype == x.dtype
    return actual


def snapshot(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


def assert_unchanged(module, before):
    torch.testing.assert_close(snapshot(module), before, rtol=0, atol=0)


def joined(per_rank):
    """Turn each rank's results into the big batch's. Buffers must be the same bits everywhere."""
    whole = {}
    for name, first in per_rank[0].items():
        parts = [rank[name].cpu() for rank in per_rank if name in rank]
        if name in ('y', 'dx', 'dresidual'):
            whole[name] = torch.cat(parts)
        elif name in ('dweight', 'dbias'):
            whole[name] = torch.stack(parts).double().sum(0)
        else:
            assert all(torch.equal(part, parts[0]) for part in parts), name
            whole[name] = first
    return whole


VIEWS = {
    'odd offset': lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    'even offset': lambda x: torch.cat([x.new_zeros(2), x.flatten()])[2:].view(x.shape),
    'crop': lambda x: x[:, :, 1:-2, 2:],
    'channel slice': lambda x: channels_last(x)[:, 2:7],
    'every other sample': lambda x: x[::2],
    'permutation': lambda x: x.permute(3, 1, 0, 2),
    'expanded': lambda x: x[:1].expand(3, -1, -1, -1),
    'negated view': lambda x: x._neg_view(),
}
