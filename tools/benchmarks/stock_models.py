"""What the one config line does to stock models. Needs mmseg, mmdet, timm and torchvision."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from mmengine import Config
from torch import nn

from mmsyncnorm import FuseNormHook
from mmsyncnorm.preview.models import build_model
from mmsyncnorm.preview.report import MIB
from mmsyncnorm.preview.trial import run_trial

from .measure import Case, Row, Settings


def configured(package: str, pattern: str, changes: dict[str, Any] | None = None) -> nn.Module:
    (path,) = Path(import_module(package).__path__[0], '.mim/configs').glob(pattern)
    config = Config.fromfile(path)
    config.merge_from_dict(changes or {})
    return build_model(config)


def mmseg(pattern: str, changes: dict[str, Any] | None = None) -> Callable[[], nn.Module]:
    return partial(configured, 'mmseg', pattern, changes)


def mmdet(pattern: str) -> Callable[[], nn.Module]:
    return partial(configured, 'mmdet', pattern)


def timm(name: str) -> Callable[[], nn.Module]:
    return lambda: import_module('timm').create_model(name)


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


def model_case(name: str, settings: Settings) -> list[Row]:
    shape = (2, 3, 64, 64) if settings.quick else OTHER_SHAPES.get(name, SHAPE)
    trial = run_trial(MODELS[name](), FuseNormHook(), shape, settings.device)
    stock, ours = trial.stock, trial.ours
    row = Row('stock models', name, 'x'.join(map(str, shape)))
    row.bytes = {'ours': ours.held, 'stock': stock.held}
    row.cells = {
        'norms': str(len(trial.outcomes)),
        'converted': str(trial.converted),
        'fused': str(trial.fused),
        'held, MiB': f'{stock.held / MIB:.0f} → {ours.held / MIB:.0f}',
        'held, saved': f'{1 - ours.held / stock.held:.0%}',
        'peak, MiB': f'{stock.peak / MIB:.0f} → {ours.peak / MIB:.0f}',
        'peak, saved': f'{1 - ours.peak / stock.peak:.0%}',
        'in the first steps': f'{1 - ours.first_peak / stock.first_peak:.0%}',
        'agree': {True: 'yes', False: 'NO', None: 'undecided'}[trial.agrees],
    }
    return [row]


def stock_models(settings: Settings) -> Iterator[Case]:
    for name in ['RTMDet-tiny'] if settings.quick else MODELS:
        yield partial(model_case, name, settings)
