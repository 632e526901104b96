"""The models in tests/data/format1. Run on commit 3ff1578 with torch 2.1, it writes those files."""

import copy
from pathlib import Path

import torch
from mmcv.cnn import ConvModule
from torch import nn
from truth import randomised

import mmsyncnorm

FOLDER = Path(__file__).parent / 'data' / 'format1'


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = ConvModule(4, 4, 1, norm_cfg={'type': 'BN'})
        self.conv, self.norm, self.relu = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU(True)

    def forward(self, x):
        out = self.norm(self.conv(self.inner(x)))
        out += x
        return self.relu(out)


def every_layer():
    layers = [
        mmsyncnorm.NaiveSyncBatchNorm2d(4, momentum=None, activation='elu', activation_param=0.5),
        mmsyncnorm.NaiveSyncBatchNorm2d(4, stats_mode='rank', affine=False),
        mmsyncnorm.convert(nn.SyncBatchNorm(4), {'type': 'naiveSyncBN2d'}),
        mmsyncnorm.InPlaceABN(4, slope=0.2),
        mmsyncnorm.InPlaceABNSync(4),
        mmsyncnorm.EncodingSyncBatchNorm(4, activation='leaky_relu'),
        mmsyncnorm.FusedInstanceNorm2d(4, affine=True, track_running_stats=True, activation='relu'),
        mmsyncnorm.SyncND(4, block=2, n_iter=2),
        mmsyncnorm.SyncNDConv2d(4, 4, 3, padding=1, n_iter=2, sampling_stride=2),
    ]
    return nn.Sequential(*(each for layer in layers for each in (nn.Conv2d(4, 4, 1), layer)))


def from_a_config(**options):
    return ConvModule(4, 4, 1, norm_cfg={'type': 'inplaceABNSync', **options}, act_cfg=None)


def fused(recompute):
    model = mmsyncnorm.convert(nn.Sequential(Residual(), Residual()), {'type': 'naiveSyncBN2d'})
    return mmsyncnorm.fuse(model, recompute)


def one_step(model):
    """Return the output and gradients of a training step, then the buffers and the eval output."""
    model = copy.deepcopy(model).train()
    x = torch.arange(3 * 4 * 6 * 6.0).square().sin().view(3, 4, 6, 6).requires_grad_()
    y = model(x)
    gradients = torch.autograd.grad(y.sin().sum(), [x, *model.parameters()])
    parts = [y], gradients, model.buffers(), [model.eval()(x)]
    return [torch.cat([t.detach().flatten().float() for t in part]) for part in parts]


if __name__ == '__main__':
    import format1_models as named  # So that the pickles do not name __main__.

    torch.manual_seed(0)
    models = {
        'layers': named.every_layer(),
        'config': named.from_a_config(),
        'fused': named.fused(recompute=False),
        'recomputing': named.fused(recompute=True),
    }
    for name, model in models.items():
        randomised(model)(torch.randn(3, 4, 6, 6))
        torch.save(model, FOLDER / f'{name}.model.pt')
        stored = {'state_dict': model.state_dict(), 'results': one_step(model)}
        torch.save(stored, FOLDER / f'{name}.state.pt')
