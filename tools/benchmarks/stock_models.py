"""What the one config line does to stock models. Needs mmseg, mmdet, timm and torchvision."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from mmengine import Config
from torch import nn

from mmsyncnorm.preview import contenders
from mmsyncnorm.preview.any_model import workload_of_model
from mmsyncnorm.preview.models import build_model, randomise
from mmsyncnorm.preview.report import AGREES, MIB
from mmsyncnorm.preview.trial import Result, measure, run_trial
from mmsyncnorm.preview.workloads import by, without_labels, workload_of

from .measure import Case, Row, Settings


def config_of(package: str, pattern: str, changes: dict[str, Any] | None = None) -> Config:
    (path,) = Path(import_module(package).__path__[0], '.mim/configs').glob(pattern)
    config = Config.fromfile(path)
    config.merge_from_dict(changes or {})
    return config


def mmseg(pattern: str, changes: dict[str, Any] | None = None) -> Callable[[], nn.Module]:
    return lambda: build_model(config_of('mmseg', pattern, changes))


def mmdet(pattern: str) -> Callable[[], nn.Module]:
    return lambda: build_model(config_of('mmdet', pattern))


def timm(name: str) -> Callable[[], nn.Module]:
    return lambda: import_module('timm').create_model(name)


LOCAL = contenders.Contender('stock, local', contenders.make_local)
PSPNET = 'pspnet/pspnet_r50-d8_4xb2-40k_cityscapes-512x1024.py'
MODELS: dict[str, Callable[[], nn.Module]] = {
    'PSPNet-R50': mmseg(PSPNET),
    'PSPNet-R50, `with_cp=True`': mmseg(PSPNET, {'model.backbone.with_cp': True}),
    'DeepLabV3+-R50': mmseg('deeplabv3plus/*_r50-d8_4xb2-40k_cityscapes-512x1024.py'),
    'PSPNet-ResNeSt-101': mmseg('resnest/*_pspnet_*_cityscapes*.py'),
    'PSPNet-MobileNetV2': mmseg('mobilenet_v2/*_pspnet_*_cityscapes*.py'),
    'LR-ASPP-MobileNetV3': mmseg('mobilenet_v3/mobilenet-v3-d8_lraspp_*.py'),
    'HRNet-18s': mmseg('hrnet/fcn_hr18s_4xb2-40k_cityscapes*.py'),
    'U-Net': mmseg('unet/*_fcn_*_cityscapes*.py'),
    'PIDNet-S': mmseg('pidnet/pidnet-s_*.py'),
    'BiSeNetV2': mmseg('bisenetv2/bisenetv2_fcn_4xb4-160k_*.py'),
    'STDC1': mmseg('stdc/stdc1_4xb12-*.py'),
    'ERFNet': mmseg('erfnet/*.py'),
    'CGNet': mmseg('cgnet/*-512x1024.py'),
    'RTMDet-tiny': mmdet('rtmdet/rtmdet_tiny_8xb32-300e_coco.py'),
    'YOLOX-S': mmdet('yolox/yolox_s_8xb8-300e_coco.py'),
    'YOLOv3-MobileNetV2': mmdet('yolo/yolov3_mobilenetv2_8xb24-320-300e_coco.py'),
    'FCOS-R50': mmdet('fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py'),
    'RetinaNet-R50': mmdet('retinanet/retinanet_r50_fpn_1x_coco.py'),
    'Faster R-CNN-R50': mmdet('faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py'),
    'torchvision DenseNet-121': lambda: import_module('torchvision').models.densenet121(),
    'timm RegNetY-800MF': timm('regnety_008'),
    'timm EfficientNet-B0': timm('efficientnet_b0'),
    'timm MobileNetV3-L': timm('mobilenetv3_large_100'),
}
SHAPE = 2, 3, 256, 256
OTHER_SHAPES = {
    'LR-ASPP-MobileNetV3': (2, 3, 512, 512),  # Its head pools 49 by 49 features.
    'PSPNet-ResNeSt-101': (8, 3, 64, 64),  # 33 of its norms see one value of each image.
    # At a stride of 8 or less, these take minutes on a CPU.
    **dict.fromkeys(
        ('PSPNet-R50', 'PSPNet-R50, `with_cp=True`', 'DeepLabV3+-R50', 'U-Net'), (2, 3, 128, 128)
    ),
}


# Each runs its own training step, at its config's batch and image size.
CONFIGS = {
    'PSPNet-R50': ('mmseg', PSPNET),
    'DeepLabV3+-R50': ('mmseg', 'deeplabv3plus/*_r50-d8_4xb4-80k_ade20k-512x512.py'),
    'HRNet-18': ('mmseg', 'hrnet/fcn_hr18_4xb2-40k_cityscapes-512x1024.py'),
    'PIDNet-S': ('mmseg', 'pidnet/pidnet-s_*.py'),
    'RTMDet-S': ('mmdet', 'rtmdet/rtmdet_s_8xb32-300e_coco.py'),
    'YOLOX-S': ('mmdet', 'yolox/yolox_s_8xb8-300e_coco.py'),
    'RetinaNet-R50': ('mmdet', 'retinanet/retinanet_r50_fpn_1x_coco.py'),
    'SegFormer-B0': ('mmseg', 'segformer/segformer_mit-b0_8xb2-160k_ade20k-512x512.py'),
    'UPerNet-Swin-T': ('mmseg', 'swin/swin-tiny-patch4-window7-in1k-pre_upernet_8xb2-160k_*.py'),
    'DETR-R50': ('mmdet', 'detr/detr_r50_8xb2-150e_coco.py'),
}
FULL_SIZE = (
    *('PSPNet-R50', 'HRNet-18', 'PIDNet-S', 'YOLOX-S', 'RetinaNet-R50'),
    *('SegFormer-B0', 'UPerNet-Swin-T', 'DETR-R50'),
)
# These have no config here. They run on 16 images of 224 by 224, with SGD.
WITH_LAYER_NORM = {
    'timm ConvNeXt-T': 'convnext_tiny',
    'timm ViT-S': 'vit_small_patch16_224',
    'timm Swin-T': 'swin_tiny_patch4_window7_224',
}


def savings(stock: Result, ours: Result, *figures: str) -> dict[str, str]:
    cells = {}
    for figure in figures:
        if stock.cost is None or ours.cost is None:
            raise RuntimeError(f'The model failed: {stock.failure or ours.failure}')
        before, after = getattr(stock.cost, figure), getattr(ours.cost, figure)
        cells[f'{figure}, MiB'] = f'{before / MIB:.0f} → {after / MIB:.0f}'
        cells[f'{figure}, saved'] = f'{1 - after / before:.0%}'
    return cells


def model_case(name: str, settings: Settings) -> list[Row]:
    shape = (2, 3, 64, 64) if settings.quick else OTHER_SHAPES.get(name, SHAPE)
    randomise(model := MODELS[name]())
    workload = without_labels(model, [shape], settings.device).workload
    trial = run_trial(workload, LOCAL, [contenders.ours()])
    (ours,) = trial.others
    cells = {
        'norms': str(len(ours.outcomes)),
        'converted': str(ours.converted),
        'fused': str(ours.fused),
        **savings(trial.stock, ours, 'held', 'peak'),
        'in the first steps': savings(trial.stock, ours, 'first_peak')['first_peak, saved'],
        'agree': AGREES[trial.agrees],
    }
    return [Row('stock models', name, by(shape), cells=cells, failed=ours.is_broken)]


def full_size_case(name: str, settings: Settings) -> list[Row]:
    small = (2, 3, 64, 64) if settings.quick else None
    config = config_of(*CONFIGS[name])
    workload, shape, *_ = workload_of(config, settings.device, torch.float32, small, False)
    stock, ours = Result(LOCAL), Result(contenders.ours())
    measure(workload, [stock, ours], timed_steps=0)
    cells = savings(stock, ours, 'held', 'peak', 'total')
    return [Row('stock models at full size', name, by(shape), cells=cells)]


def full_size(settings: Settings) -> Iterator[Case]:
    for name in ['PIDNet-S'] if settings.quick else FULL_SIZE:
        yield partial(full_size_case, name, settings)


def layer_norm_case(name: str, settings: Settings) -> list[Row]:
    shape = 1 if settings.quick else 16, 3, 224, 224
    images = torch.randn(shape, device=settings.device)
    workload = workload_of_model(timm(WITH_LAYER_NORM[name])(), images, settings.device)
    stock, ours = Result(LOCAL), Result(contenders.ours())
    measure(workload, [stock, ours], timed_steps=1 if settings.quick else 7)
    cells = savings(stock, ours, 'held', 'peak', 'total')
    assert stock.cost is not None and ours.cost is not None
    cells['time'] = f'{ours.cost.seconds / stock.cost.seconds - 1:+.1%}'
    return [Row('models with layer norm', name, by(shape), cells=cells)]


def layer_norm(settings: Settings) -> Iterator[Case]:
    for name in list(WITH_LAYER_NORM)[: 1 if settings.quick else None]:
        yield partial(layer_norm_case, name, settings)


def stock_models(settings: Settings) -> Iterator[Case]:
    for name in ['RTMDet-tiny'] if settings.quick else MODELS:
        yield partial(model_case, name, settings)
