"""Classifying the 8x8 handwritten digits that scikit-learn ships (E. Alpaydin and C. Kaynak)."""

from typing import Any

import torch
import torch.nn.functional as F
from mmcv.cnn import ConvModule
from mmengine.model import BaseModel
from mmengine.registry import DATASETS, MODELS
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import Dataset


@DATASETS.register_module()
class Digits(Dataset):
    """1,400 digits to train on, and the other 397 to test on."""

    def __init__(self, train: bool) -> None:
        data = load_digits()
        order = torch.randperm(len(data.target), generator=torch.Generator().manual_seed(0))
        chosen = order[:1400] if train else order[1400:]
        self.images = torch.from_numpy(data.images)[chosen, None].float() / 16
        self.labels = torch.from_numpy(data.target)[chosen]

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return {'images': self.images[index], 'labels': self.labels[index]}


@MODELS.register_module()
class DigitsNet(BaseModel):
    """Three stages of convolution, norm and activation, then pooling and a linear layer.

    Args:
        act_cfg: Leave it out where the norm has an activation of its own.
    """

    def __init__(self, norm_cfg: dict, act_cfg: dict | None = None) -> None:
        super().__init__()
        options: dict[str, Any] = {'padding': 1, 'norm_cfg': norm_cfg, 'act_cfg': act_cfg}
        self.stages = nn.Sequential(
            ConvModule(1, 16, 3, **options),
            ConvModule(16, 32, 3, stride=2, **options),
            ConvModule(32, 64, 3, stride=2, **options),
        )
        self.classifier = nn.Linear(64, 10)

    def forward(self, images: Tensor, labels: Tensor, mode: str = 'tensor') -> Any:  # type: ignore[override]
        scores = self.classifier(self.stages(images).mean((2, 3)))
        if mode == 'loss':
            return {'loss': F.cross_entropy(scores, labels)}
        if mode == 'predict':
            return [
                {'accuracy': 100 * correct} for correct in (scores.argmax(1) == labels).tolist()
            ]
        return scores
