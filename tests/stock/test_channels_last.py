"""The hook's ``channels_last`` in real mmseg and mmdet, and with mmcv's compiled operators."""

import copy
import sys
from unittest import mock

import pytest
import torch
from benchmarks.stock_models import config_of
from mmengine import Config
from mmengine.optim import OptimWrapper
from support.commands import run
from support.models import flat
from support.stock import NARROW, SMALL_RTMDET, append, start, stock_path
from support.truth import channels_last, error
from torch import nn

from mmsyncnorm import FuseNormHook
from mmsyncnorm.conversion.layout import give_mmcv_contiguous_tensors
from mmsyncnorm.launch.checkpoints import mmengine_objects_allowed
from mmsyncnorm.preview.models import build_model, randomise

ops = pytest.importorskip('mmcv.ops', exc_type=ImportError)
ROIS = torch.tensor([[0.0, 1, 1, 5, 4], [1, 0, 2, 4, 5]])


def gradients_in_a_run(rank, path, is_laid_out):
    """Return the weights' gradients, as the optimiser finds them in each step."""
    config, found = Config.fromfile(path), []
    config.default_hooks.fuse = {'type': 'mmsyncnorm.FuseNormHook', 'channels_last': is_laid_out}

    def note(wrapper, step=OptimWrapper.step):
        weights = [
            p for group in wrapper.optimizer.param_groups for p in group['params'] if p.dim() == 4
        ]
        found.append(flat(p.grad.cpu() for p in weights if p.grad is not None))
        step(wrapper)

    with mmengine_objects_allowed(), mock.patch.object(OptimWrapper, 'step', note):
        start(rank, config).train()
    torch.distributed.barrier()
    return found


PSPNET = (
    f'model.update({NARROW["pspnet"]})',
    'train_cfg = dict(max_iters=2, val_interval=9)',
    'train_dataloader = dict(train_dataloader, batch_size=2)',
    'find_unused_parameters = True',
)
RTMDET = *SMALL_RTMDET, 'train_cfg = dict(max_epochs=1, val_interval=9, dynamic_intervals=None)'


@pytest.mark.parametrize(
    'package, name, lines', [('mmseg', 'pspnet', PSPNET), ('mmdet', 'rtmdet', RTMDET)]
)
def test_a_runner_on_two_ranks_gets_the_same_gradients(ranks, small_config, package, name, lines):
    path = small_config(package, stock_path(name))
    append(path, *lines, "work_dir += '/run'", 'val_cfg = val_dataloader = val_evaluator = None')
    group = ranks(2, 'gpu' if torch.cuda.is_available() else 'gloo')  # The Runner chooses so.
    expected, found = (group.run(gradients_in_a_run, path, each)[0] for each in (False, True))
    # Rounding moves RTMDet's second step by 8e-4, and misplaced values move a gradient by 1.
    assert len(found) == 2 and max(map(error, found, expected)) < 1e-2


class Between(nn.Module):
    """The operator gets channels-last input from one stage, and gradients from the other."""

    def __init__(self, operator, *arguments, channels=9):
        super().__init__()
        self.operator, self.arguments = operator, arguments
        self.before = nn.Sequential(nn.Conv2d(3, 9, 3, padding=1), nn.BatchNorm2d(9), nn.SiLU())
        self.after = nn.Sequential(nn.BatchNorm2d(channels), nn.Conv2d(channels, 2, 1))

    def forward(self, x):
        return self.after(self.operator(self.before(x), *self.arguments))


class AsAFunction(nn.Module):
    """It holds the function as it was imported, before any hook ran."""

    deform_conv2d = staticmethod(ops.deform_conv2d)

    def __init__(self):
        super().__init__()
        self.offsets, self.conv = nn.Conv2d(9, 18, 3), nn.Conv2d(9, 9, 3, bias=False)

    def forward(self, x):
        return self.deform_conv2d(x, self.offsets(x), self.conv.weight)


def results_of(model, x):
    y = model(x := x.clone().requires_grad_())
    y.backward(channels_last(torch.arange(y.numel()).view_as(y).sin()))
    return y, x.grad, flat(p.grad for p in model.parameters())


OPERATORS = {
    'RoIAlign': lambda: Between(ops.RoIAlign(3), ROIS),
    'roi_align': lambda: Between(ops.roi_align, ROIS, 3),
    'SimpleRoIAlign': lambda: Between(ops.SimpleRoIAlign(3, 1.0), ROIS),
    'DCN': lambda: Between(ops.DeformConv2dPack(9, 9, 3)),
    'deform_conv2d': lambda: Between(AsAFunction()),
    'DCNv2': lambda: Between(ops.ModulatedDeformConv2dPack(9, 9, 3)),
    'SAC': lambda: Between(ops.SAConv2d(9, 9, 3, padding=1, bias=False, use_deform=True)),
    'PSAMask': lambda: Between(ops.PSAMask('collect', 3), channels=42),
    'CornerPool': lambda: Between(ops.CornerPool('top')),
    'CrissCrossAttention': lambda: Between(ops.CrissCrossAttention(9)),
}


@pytest.mark.parametrize('name', OPERATORS)
def test_an_operator_gives_stocks_output_and_gradients(name):
    randomise(stock := OPERATORS[name]())
    x = torch.randn(2, 3, 6, 7)
    ours = FuseNormHook(channels_last=True).prepare(copy.deepcopy(stock))
    assert max(map(error, results_of(copy.deepcopy(ours), x), results_of(stock, x))) < 1e-4


class KernelsThatOnlyLook:
    """In place of kernels that mmcv has for CUDA alone, all of which index raw pointers."""

    def __init__(self):
        self.calls = []

    def __getattr__(self, name):
        def kernel(*arguments, **_):
            self.calls.append(name)
            assert all(a.is_contiguous() for a in arguments if isinstance(a, torch.Tensor))

        return kernel


@pytest.mark.parametrize(
    'file, make, arguments',
    [
        ('roi_pool', lambda: ops.RoIPool(3), [ROIS]),
        ('deform_roi_pool', lambda: ops.DeformRoIPoolPack(3, 4, 8), [ROIS]),
        ('deform_roi_pool', lambda: ops.ModulatedDeformRoIPoolPack(3, 4, 8), [ROIS]),
        ('carafe', lambda: ops.CARAFEPack(4, 2), []),
        ('carafe', lambda: ops.CARAFE(3, 1, 1), [channels_last(torch.ones(2, 9, 6, 7))]),
    ],
)
def test_kernels_for_cuda_get_contiguous_tensors_in_both_directions(file, make, arguments):
    give_mmcv_contiguous_tensors()
    x = channels_last(torch.randn(2, 4, 6, 7)).requires_grad_()
    with mock.patch.object(sys.modules[f'mmcv.ops.{file}'], 'ext_module', KernelsThatOnlyLook()):
        y = make()(x, *arguments)
        y.backward(channels_last(torch.ones_like(y)))
        calls = sys.modules[f'mmcv.ops.{file}'].ext_module.calls
    assert set(calls) == {f'{file}_forward', f'{file}_backward'}


def test_a_pickled_model_is_right_in_a_new_process(tmp_path):
    stock = nn.Sequential(nn.BatchNorm2d(3), ops.ModulatedDeformConv2dPack(3, 4, 3))
    x = torch.randn(2, 3, 6, 7)
    ours = FuseNormHook(channels_last=True).prepare(copy.deepcopy(stock))
    torch.save((ours, x, stock(x).detach()), tmp_path / 'all.pt')
    check = (
        'import sys, torch; model, x, y = torch.load(sys.argv[1], weights_only=False);'
        'print(torch.allclose(model(x), y, atol=1e-5))'
    )
    assert run(sys.executable, '-c', check, tmp_path / 'all.pt').endswith('True\n')


def test_faster_rcnn_with_dcnv2_has_stocks_roi_features_and_gradients():
    config = config_of('mmdet', 'dcnv2/faster-rcnn_r50-mdconv-c3-c5_fpn_1x_coco.py')
    config.model.backbone.base_channels, config.model.neck.in_channels = 4, [16, 32, 64, 128]
    config.model.roi_head.bbox_head.fc_out_channels = 8
    randomise(stock := build_model(config))
    images, found = torch.randn(2, 3, 64, 64), []
    for model in (FuseNormHook(channels_last=True).prepare(copy.deepcopy(stock)), stock):
        features = model.extract_feat(images)
        assert features[0].is_contiguous() == (model is stock)
        pooled = model.roi_head.bbox_roi_extractor(features[:4], ROIS * torch.tensor([1, *[9] * 4]))
        model.roi_head.bbox_head(pooled)[0].sin().sum().backward()
        found.append([pooled, flat(p.grad for p in model.backbone.parameters() if p.requires_grad)])
    assert max(map(error, *found)) < 1e-4
