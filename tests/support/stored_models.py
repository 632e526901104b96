"""The models that releases stored in tests/data, whose pickles name the classes here.

``python -m support.stored_models format3`` wrote that folder, on its commit and with torch 2.1.
"""

import copy
import sys
from pathlib import Path

import torch
from mmcv.cnn import ConvModule
from torch import nn

import mmsyncnorm
from support.truth import randomised

DATA = Path(__file__).parents[1] / 'data'
sys.modules['format1_models'] = sys.modules[__name__]  # Its name in format 1.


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


class OwnNorm(nn.BatchNorm2d):
    pass


def converted():
    norms = [
        *(nn.BatchNorm2d(4), nn.SyncBatchNorm(4), OwnNorm(4), nn.GroupNorm(2, 4)),
        *(nn.InstanceNorm2d(4, affine=True), mmsyncnorm.FusedGroupNorm(2, 4)),
    ]
    stages = [(nn.Conv2d(4, 4, 1, bias=False), norm, nn.SiLU()) for norm in norms]
    return mmsyncnorm.convert(nn.Sequential(*(layer for stage in stages for layer in stage)))


def self_fusing():
    return mmsyncnorm.convert(nn.Sequential(Residual(), Residual()), {'type': 'inplaceABNSync'})


def hooked(**options):
    return mmsyncnorm.FuseNormHook(**options).prepare(nn.Sequential(Residual(), Residual()))


FORMAT1 = {
    'layers': every_layer,
    'config': lambda: from_a_config(activation='leaky_relu'),  # Format 1's default.
    'fused': lambda: fused(recompute=False),
    'recomputing': lambda: fused(recompute=True),
}
FORMAT2 = {
    **FORMAT1,
    'converted': converted,
    'converted_and_fused': lambda: mmsyncnorm.fuse(converted()),
    'self_fusing': self_fusing,
}
FORMAT3 = {
    **FORMAT2,
    'graphs': lambda: hooked(graphs=True),
    'channels_last': lambda: hooked(channels_last=True, sync=True),
    'not_yet_run': hooked,
}
BUILDERS = {'format1': FORMAT1, 'format2': FORMAT2, 'format3': FORMAT3}

if __name__ == '__main__':
    from support import stored_models  # So that the pickles do not name __main__.

    torch.manual_seed(0)
    folder = DATA / sys.argv[1]
    folder.mkdir()  # Stored files are never made again.
    for name, build in stored_models.BUILDERS[folder.name].items():
        model = randomised(build())
        for _ in range(0 if name == 'not_yet_run' else 2):
            model(torch.randn(3, 4, 6, 6))
        torch.save(model, folder / f'{name}.model.pt')
        stored = {'state_dict': model.state_dict(), 'results': one_step(model)}
        torch.save(stored, folder / f'{name}.state.pt')
