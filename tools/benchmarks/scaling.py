"""Cost at ten times the size, and memory over many steps of changing shapes."""

import random
import resource
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import nn

import mmsyncnorm
from mmsyncnorm.preview.measure import allocated

from .measure import Case, Row, Settings, training_step, wall_us

FAMILIES: dict[str, Callable[[int], nn.Module]] = {
    'naiveSyncBN2d': partial(mmsyncnorm.NaiveSyncBatchNorm2d, activation='relu'),
    'inplaceABN': mmsyncnorm.InPlaceABN,
    'fusedIN2d': partial(mmsyncnorm.FusedInstanceNorm2d, affine=True),
    'SyncND': mmsyncnorm.SyncND,
    'SyncNDConv2d': lambda channels: mmsyncnorm.SyncNDConv2d(channels, channels, 3, 1, 1, block=4),
}


def tenfold(family: str, settings: Settings) -> list[Row]:
    layer, side = FAMILIES[family](64).to(settings.device), 8 if settings.quick else 128
    steps = {}
    for name, samples in (('usual size', 2), ('ten times', 20)):
        x, dy = torch.randn(2, samples, 64, side, side, device=settings.device)
        steps[name] = training_step(layer, [(x.requires_grad_(), dy)])
    row = Row('ten times the size', f'2x64x{side}x{side}', family, wall_us(steps, settings))
    row.bytes = {name: allocated(step, settings.device)[1] for name, step in steps.items()}
    return [row]


def memory_in_use(settings: Settings) -> int:
    resident = int(Path('/proc/self/statm').read_text().split()[1]) * resource.getpagesize()
    return resident + (torch.cuda.memory_allocated() if settings.on_gpu else 0)


def changing_shapes(settings: Settings) -> list[Row]:
    # Without the convolution, whose own cache of shapes is torch's.
    model = nn.Sequential(*(make(4) for make in list(FAMILIES.values())[:-1])).to(settings.device)
    draw, total = random.Random(0), 20 if settings.quick else 10_000
    row = Row('changing shapes, process memory', 'Nx4xHxW', 'four families in a row')
    for step in range(1, total + 1):
        shape = draw.randint(1, 8), 4, draw.randint(2, 48), draw.randint(2, 48)
        model(torch.randn(shape, device=settings.device)).sum().backward()
        if step in (total // 10, total // 2, total):
            row.bytes[f'step {step}'] = memory_in_use(settings)
    return [row]


def scaling(settings: Settings) -> Iterator[Case]:
    yield partial(changing_shapes, settings)
    for family in FAMILIES:
        yield partial(tenfold, family, settings)
