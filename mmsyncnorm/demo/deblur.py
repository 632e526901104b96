"""Removing a Gaussian blur from the photos that scikit-image ships."""

from collections.abc import Sequence
from typing import Any

import skimage
import torch
import torch.nn.functional as F
from mmcv.cnn import ConvModule
from mmengine.model import BaseModel
from mmengine.registry import DATASETS, MODELS
from torch import Tensor, nn
from torch.utils.data import Dataset


def _blurred_and_sharp(name: str) -> Tensor:
    photo = skimage.util.img_as_float(getattr(skimage.data, name)())
    sharp = skimage.color.rgb2gray(photo) if photo.ndim == 3 else photo
    pair = skimage.filters.gaussian(sharp, sigma=1.5), sharp
    return torch.stack([torch.from_numpy(image).float() for image in pair])[:, None]


@DATASETS.register_module()
class BlurredPhotos(Dataset):
    """Whole photos or, with ``crop``, 20,000 square crops that depend on their index alone."""

    def __init__(self, photos: Sequence[str], crop: int | None = None) -> None:
        self.pairs, self.crop = [_blurred_and_sharp(name) for name in photos], crop

    def __len__(self) -> int:
        return 20_000 if self.crop else len(self.pairs)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        pair = self.pairs[index % len(self.pairs)]
        if self.crop:
            generator = torch.Generator().manual_seed(index)
            for axis in (2, 3):
                start = torch.randint(pair.size(axis) - self.crop + 1, (), generator=generator)
                pair = pair.narrow(axis, int(start), self.crop)
        return {'blurred': pair[0], 'sharp': pair[1]}


@MODELS.register_module()
class DeblurNet(BaseModel):
    """The input plus four 3x3 convolutions of it, the last of which starts at zero."""

    def __init__(self, conv_cfg: dict | None = None, norm_cfg: dict | None = None) -> None:
        super().__init__()
        options: dict[str, Any] = {'padding': 1, 'bias': True, 'conv_cfg': conv_cfg}
        stages = [ConvModule(width, 16, 3, norm_cfg=norm_cfg, **options) for width in (1, 16, 16)]
        self.correction = nn.Sequential(*stages, ConvModule(16, 1, 3, act_cfg=None, **options))

    def init_weights(self) -> None:
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                module.reset_parameters()
        for parameter in self.correction[-1].parameters():
            nn.init.zeros_(parameter)

    def forward(self, blurred: Tensor, sharp: Tensor, mode: str = 'tensor') -> Any:  # type: ignore[override]
        restored = blurred + self.correction(blurred)
        if mode == 'loss':
            return {'loss': F.mse_loss(restored, sharp)}
        if mode == 'predict':
            errors = (restored - sharp)[..., 8:-8, 8:-8].square().mean((1, 2, 3))
            return [{'psnr': psnr} for psnr in (-10 * errors.log10()).tolist()]
        return restored
