"""Stacks of layers and whole networks: time and activation memory."""

import copy
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import nn

import mmsyncnorm
from mmsyncnorm.preview.measure import allocated

from .layers import LAYOUTS, Shape, TorchSyncBatchNorm, draw, row_for, variants
from .measure import Case, Row, Settings, Step, check_agreement, training_step, wall_us
from .resnet import resnet

Norm = Callable[[int], nn.Module]


def with_leaky_relu(norm: Norm) -> Norm:
    return lambda channels: nn.Sequential(norm(channels), nn.LeakyReLU(inplace=True))


STACK_NORMS: dict[str, tuple[Norm, Norm]] = {
    'inplaceABN': (mmsyncnorm.InPlaceABN, with_leaky_relu(nn.BatchNorm2d)),
    'encodingSyncBN': (
        partial(mmsyncnorm.EncodingSyncBatchNorm, activation='leaky_relu'),
        with_leaky_relu(nn.BatchNorm2d),
    ),
    'fusedIN2d': (
        partial(mmsyncnorm.FusedInstanceNorm2d, affine=True, activation='leaky_relu'),
        with_leaky_relu(partial(nn.InstanceNorm2d, affine=True)),
    ),
}


def stack(norm: Norm, channels: int, depth: int = 8) -> nn.Module:
    torch.manual_seed(0)
    convolution = partial(nn.Conv2d, channels, channels, 3, padding=1, bias=False)
    return nn.Sequential(
        *(layer for _ in range(depth) for layer in (convolution(), norm(channels)))
    )


def stack_case(
    family: str, variant: tuple[Shape, torch.dtype, str], settings: Settings
) -> list[Row]:
    x, dy = draw(*variant, settings).requires_grad_(), draw(*variant, settings)
    models = {
        name: stack(norm, x.size(1)).to(settings.device)
        for name, norm in zip(('ours', 'torch'), STACK_NORMS[family])
    }
    steps = {name: training_step(model, [(x, dy)]) for name, model in models.items()}
    check_agreement(steps, x.dtype)
    row = row_for(f'8 x (conv, {family}, leaky ReLU)', *variant)
    row.wall_us = wall_us(steps, settings)
    row.bytes = {name: allocated(partial(m, x), settings.device)[0] for name, m in models.items()}
    return [row]


def stacks(settings: Settings) -> Iterator[Case]:
    for family in STACK_NORMS:
        for variant in variants([(64, 32, 56, 56)], settings):
            if variant[1] == torch.float32:
                yield partial(stack_case, family, variant, settings)


def resnet_case(
    shape: tuple[int, ...], dtype: torch.dtype, layout: str, settings: Settings
) -> list[Row]:
    stock = resnet(50).to(settings.device)
    if layout == 'channels-last':
        stock.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    for name, parameter in stock.named_parameters():
        if name.endswith('norms.2.weight'):  # As in training; at 1, rounding errors explode.
            nn.init.constant_(parameter, 0.1)
    models = {
        f'fused, recompute={recompute}': mmsyncnorm.fuse(
            mmsyncnorm.convert(copy.deepcopy(stock), {'type': 'naiveSyncBN2d'}), recompute
        )
        for recompute in (True, False)
    }
    models['BN + ReLU'] = stock
    if settings.on_gpu:
        models['SyncBN + ReLU'] = resnet(50, norm=TorchSyncBatchNorm).to(settings.device)
        models['SyncBN + ReLU'].load_state_dict(stock.state_dict())
    x = draw(shape, torch.float32, layout, settings)

    def step(model: nn.Module) -> tuple[torch.Tensor]:
        # Gradients accumulate into memory that they already have, so the peak is of activations.
        with torch.autocast(settings.device.type, dtype, enabled=dtype != torch.float32):
            scores = model(x)
        scores.float().square().mean().backward()
        return (scores,)

    steps: dict[str, Step] = {name: partial(step, model) for name, model in models.items()}
    check_agreement(steps, dtype)
    row = row_for('ResNet-50 training step', shape, dtype, layout)
    row.wall_us = wall_us(steps, settings)
    row.bytes = {name: allocated(each, settings.device)[1] for name, each in steps.items()}
    return [row]


def resnets(settings: Settings) -> Iterator[Case]:
    if settings.on_gpu:
        for shape in ((128, 3, 224, 224), (2, 3, 800, 1344)):
            yield partial(resnet_case, shape, torch.bfloat16, 'channels-last', settings)
        return
    for layout in LAYOUTS[: settings.quick or None]:
        shape = (2, 3, 64, 64) if settings.quick else (8, 3, 224, 224)
        yield partial(resnet_case, shape, torch.float32, layout, settings)
