"""Counts the exchanges of a ResNet-50 step, for the estimate of many GPUs."""

from collections.abc import Iterator
from types import SimpleNamespace
from unittest import mock

import torch

from mmsyncnorm import NaiveSyncBatchNorm2d
from mmsyncnorm.exchange.all_reduce import CheckedAllReduce
from mmsyncnorm.exchange.ranks import SyncGroup
from mmsyncnorm.exchange.transport import Label
from mmsyncnorm.ops.options import Envelope

from .measure import Case, Row, Settings
from .resnet import resnet


def traffic(settings: Settings) -> Iterator[Case]:
    def case() -> list[Row]:
        sizes: list[tuple[int, int]] = []
        transport = CheckedAllReduce(settings.device)

        def envelope(size: int, device: torch.device, phase: str) -> Envelope:
            return transport.envelope(Label(size, 0, [], phase))

        def send(envelope: Envelope, size: int, phase: str) -> torch.Tensor:
            sizes.append((size, envelope.buffer.numel()))
            return envelope.buffer

        recorder = SimpleNamespace(envelope=envelope, send=send)
        model = resnet(50, norm=NaiveSyncBatchNorm2d).to(settings.device)
        with mock.patch.object(SyncGroup, 'exchange', return_value=recorder):
            model(torch.randn(2, 3, 64, 64, device=settings.device)).sum().backward()
        payload, padded = (8 * sum(column) for column in zip(*sizes))
        messages = {'count': len(sizes), 'payload': payload, 'padded': padded}
        return [Row('ResNet-50 on many GPUs', '', '', messages=messages)]

    yield case
