"""Host time of a ResNet-50-shaped step, which a CPU can measure for a GPU.

Tensors are tiny and each convolution is a multiplication, so what is left is the time that a GPU
would wait for the host. ``graphs=True`` is timed only on a GPU.
"""

import copy
import itertools
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

import mmsyncnorm
from mmsyncnorm.core import plan

from .measure import MANY_ROUNDS, Case, Row, Settings, Step, check_agreement, wall_us

BLOCKS, CHANNELS = 16, 8


class Scale(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(CHANNELS, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight


class Bottleneck(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.conv2, self.conv3 = Scale(), Scale(), Scale()
        self.bn1, self.bn2, self.bn3 = (nn.BatchNorm2d(CHANNELS) for _ in range(3))
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        out = self.relu(self.bn1(self.conv1(x)))
        out = self.relu(self.bn2(self.conv2(out)))
        out = self.bn3(self.conv3(out))
        out += x
        return self.relu(out)


class Untraceable(Bottleneck):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x)  # A trace does not follow super().


def models() -> dict[str, nn.Module]:
    stock = nn.Sequential(Scale(), *(Bottleneck() for _ in range(BLOCKS)))

    def converted() -> nn.Module:
        return mmsyncnorm.convert(copy.deepcopy(stock), sync=True)

    untraceable = converted()
    for block in list(untraceable.children())[1:]:
        block.__class__ = Untraceable
    return {
        'torch': stock,
        'convert': converted(),
        'fuse(recompute=False)': mmsyncnorm.fuse(converted(), recompute=False),
        'fuse()': mmsyncnorm.fuse(converted()),
        'fuse(), with no block traced': mmsyncnorm.fuse(untraceable),
    }


def step_of(model: nn.Module, inputs: list[Tensor], forgets_shapes: bool = False) -> Step:
    turns = itertools.cycle(inputs)

    def step() -> tuple[Tensor]:
        if forgets_shapes:  # Tiny tensors have few shapes, and a detector's seldom come twice.
            plan._plans.clear()
        y = model(next(turns))
        y.sum().backward()
        return (y,)

    return step


def case(changes_shapes: bool, settings: Settings) -> list[Row]:
    sides = [(4, 4), (3, 5), (4, 5), (5, 3)] if changes_shapes else [(4, 4)]
    inputs = [torch.randn(2, CHANNELS, *side, device=settings.device) for side in sides]
    steps = {
        name: step_of(model.to(settings.device), inputs, changes_shapes)
        for name, model in models().items()
    }
    for _ in range(2):
        check_agreement(steps, torch.float32)
    if settings.on_gpu and not changes_shapes:
        model = mmsyncnorm.fuse(models()['convert'].to(settings.device), graphs=True)
        replayed = steps['fuse(graphs=True)'] = step_of(model, inputs)
        for _ in range(5):
            replayed()
    times = wall_us(steps, settings, MANY_ROUNDS)
    shapes = 'a new shape at every step' if changes_shapes else 'one shape'
    return [
        Row(f'host time of a step, {name}', shapes, '', {'ours': time, 'torch': times['torch']})
        for name, time in times.items()
        if name != 'torch'
    ]


def steps(settings: Settings) -> Iterator[Case]:
    for changes_shapes in (False, True):
        yield partial(case, changes_shapes, settings)
