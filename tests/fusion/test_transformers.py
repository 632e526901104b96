"""The outputs of layer norms and GELUs are made again, with the same bits."""

import copy
from unittest import mock

import pytest
import torch
from support.backends import needs_gpu
from torch import nn

from mmsyncnorm import fuse
from mmsyncnorm.preview.measure import allocated

WIDTH, BLOCKS = 32, 3


class ForImages(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.transpose(1, 2).contiguous().transpose(1, 2)).transpose(0, 1)


class Mlp(nn.Module):
    def __init__(self, norm, activation):
        super().__init__()
        layers = norm, nn.Linear(WIDTH, 4 * WIDTH), activation, nn.Linear(4 * WIDTH, WIDTH)
        self.body = nn.Sequential(*layers)

    def forward(self, x):
        return x + self.body(x).view_as(x)


def mlps(norm=nn.LayerNorm, activation=nn.GELU):
    model = nn.Sequential(*(Mlp(norm(WIDTH), activation()) for _ in range(BLOCKS)))
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.2)
    return model


def steps_of(model, x, dtype):
    """Return each step's gradients, and how many tensors like x its forward held."""
    gradients, held = [], []
    for _ in range(3):
        losses = []

        def forward(losses=losses):
            with torch.autocast(x.device.type, dtype or torch.bfloat16, dtype is not None):
                losses.append(model(x).sum())

        held.append(allocated(forward, x.device)[0] / x.nbytes)
        gradients.append(torch.autograd.grad(losses[0], [x, *model.parameters()]))
    return gradients, max(held)


def saving(model, device='cpu', dtype=None):
    model, x = model.to(device), torch.randn(8, 64, WIDTH, device=device, requires_grad=True)
    expected, stock = steps_of(model, x, dtype)
    found, ours = steps_of(fuse(copy.deepcopy(model)), x, dtype)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    return round((stock - ours) / BLOCKS, 1)


@pytest.mark.parametrize(
    'device, dtype',
    [
        ('cpu', None),
        ('cpu', torch.bfloat16),
        pytest.param('cuda', None, marks=needs_gpu),
        pytest.param('cuda', torch.float16, marks=needs_gpu),
    ],
)
def test_a_block_holds_neither_output(device, dtype):
    assert saving(mlps(), device, dtype) == (5 if dtype is None else 2.5)


@pytest.mark.parametrize(
    'norm',
    [
        lambda width: nn.LayerNorm(width, eps=0.1),
        lambda width: nn.LayerNorm(width, elementwise_affine=False),
        lambda width: nn.LayerNorm(width, bias=False),
    ],
)
@pytest.mark.parametrize('activation', [lambda: nn.GELU('tanh'), nn.SiLU, nn.Mish, nn.ELU])
def test_other_settings_and_activations(norm, activation):
    assert saving(mlps(norm, activation)) == 5


def test_a_layer_norm_with_its_own_forward():
    assert saving(mlps(ForImages)) >= 4


@needs_gpu
@pytest.mark.skipif(torch.__version__ < '2.9', reason='no node for RMS norm in this torch')
def test_rms_norm():
    assert saving(mlps(nn.RMSNorm), 'cuda') == 5


def test_a_layer_norm_that_ignores_its_eps_is_found_out():
    class Other(nn.LayerNorm):
        def forward(self, x):
            return nn.functional.layer_norm(x, [WIDTH], self.weight, self.bias, 0.5)

    assert saving(mlps(Other)) < 5


def test_parameters_that_are_away_until_their_own_backward():
    """As FSDP frees them."""
    model, x = mlps(), torch.randn(2, 3, WIDTH)
    expected = torch.autograd.grad(model(x).sum(), model[0].body[1].weight)
    fuse(model)(x).sum().backward()
    loss = model(x).sum()
    model[0].body[0].weight.data.zero_()
    torch.testing.assert_close(torch.autograd.grad(loss, model[0].body[1].weight), expected)


@pytest.mark.parametrize('is_bare', [True, False])
def test_torchs_encoder_keeps_its_bits_and_its_fast_path(is_bare):
    model = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0, 'gelu', batch_first=True)
    model = model if is_bare else nn.TransformerEncoder(model, BLOCKS)
    assert saving(model) > 1
    name = '_transformer_encoder_layer_fwd'
    with torch.no_grad(), mock.patch.object(torch, name, wraps=getattr(torch, name)) as fast_path:
        fuse(model).eval()(torch.randn(2, 3, WIDTH))
    assert fast_path.called


def test_second_derivatives_and_a_second_backward():
    model, x = mlps().double(), torch.randn(2, 3, WIDTH).double().requires_grad_()

    def gradients(model):
        (slope,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
        for _ in range(2):
            slope.square().sum().backward(retain_graph=True)
        return [parameter.grad for parameter in model.parameters()]

    torch.testing.assert_close(gradients(fuse(copy.deepcopy(model))), gradients(model))
