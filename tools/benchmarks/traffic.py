"""Counts the messages of a ResNet-50 step, for the estimate of many GPUs."""

from collections.abc import Iterator
from types import SimpleNamespace
from unittest import mock

import torch

from mmsyncnorm import NaiveSyncBatchNorm2d
from mmsyncnorm.exchange.all_reduce import CAPACITY
from mmsyncnorm.exchange.ranks import SyncGroup

from .measure import Case, Row, Settings
from .resnet import resnet


def traffic(settings: Settings) -> Iterator[Case]:
    def case() -> list[Row]:
        sizes = []

        def record(message: torch.Tensor, phase: str) -> torch.Tensor:
            sizes.append(message.numel())
            return message

        model = resnet(50, norm=NaiveSyncBatchNorm2d).to(settings.device)
        with mock.patch.object(SyncGroup, 'exchange', return_value=SimpleNamespace(sum=record)):
            model(torch.randn(2, 3, 64, 64, device=settings.device)).sum().backward()
        padded = sum(CAPACITY + 2 if size <= CAPACITY else size for size in sizes)
        messages = {'count': len(sizes), 'payload': 8 * sum(sizes), 'padded': 8 * padded}
        return [Row('ResNet-50 on many GPUs', '', '', messages=messages)]

    yield case
