"""SyncNDConv2d on ResNet-18's layers, beside the obvious way to write it and beside batch norm."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmsyncnorm import SyncNDConv2d
from mmsyncnorm.preview.measure import allocated

from .measure import Case, Row, Settings, check_agreement, training_step, wall_us
from .resnet import resnet

# Channels in and out, kernel size, stride, and the input's side.
LAYERS = [
    (3, 64, 7, 2, 224), (64, 64, 3, 1, 56), (64, 128, 3, 2, 56), (64, 128, 1, 2, 56),
    (128, 128, 3, 1, 28), (128, 256, 3, 2, 28), (128, 256, 1, 2, 28), (256, 256, 3, 1, 14),
    (256, 512, 3, 2, 14), (256, 512, 1, 2, 14), (512, 512, 3, 1, 7),
]  # fmt: skip


class UnfoldAndAutograd(SyncNDConv2d):
    """The definition, step by step. It too unfolds only the sampled patches."""

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        groups, size = self.groups, self.running_cov_isqrt.size(-1)

        def rows_of(flat: Tensor, is_filter: bool = False) -> Tensor:
            if groups == 1:
                return flat.view(len(flat), size, -1).mT.reshape(1, -1, size)
            if is_filter:
                return flat.view(groups, -1, size)
            return flat.view(-1, groups, size).transpose(0, 1)

        step = [self.sampling_stride * stride for stride in self.stride]
        patches = F.unfold(input, self.kernel_size, self.dilation, self.padding, step)  # type: ignore[arg-type]
        rows = rows_of(patches.mT.flatten(0, 1).contiguous())
        mean = rows.mean(1, keepdim=True)
        centred, eye = rows - mean, torch.eye(size, dtype=input.dtype, device=input.device)
        covariance = centred.mT @ centred / rows.size(1) + self.eps * eye
        norm = covariance.square().sum((1, 2), keepdim=True).sqrt()
        y, z = covariance / norm, eye
        for _ in range(self.n_iter):
            t = (3 * eye - y) / 2
            y, z = t @ t @ y, z @ t
        matrix = z / norm.sqrt()
        self.running_mean.lerp_(mean.detach().flatten(), self.momentum)
        self.running_cov_isqrt.lerp_(matrix.detach().view_as(self.running_cov_isqrt), self.momentum)

        folded = rows_of(weight.flatten(1), is_filter=True) @ matrix
        offset = (folded * mean).reshape(len(weight), -1).sum(1)
        weight = folded.view(len(weight), -1, size).mT.reshape(weight.shape)
        bias = -offset if bias is None else bias - offset
        return F.conv2d(input, weight, bias, self.stride, self.padding, self.dilation, groups)


def compare(row: Row, models: dict[str, nn.Module], x: Tensor, settings: Settings) -> list[Row]:
    ours, straightforward, _ = (model.to(settings.device) for model in models.values())
    straightforward.load_state_dict(ours.state_dict())
    inputs = [(x.requires_grad_(), torch.randn_like(ours.eval()(x)))]
    steps = {name: training_step(model.train(), inputs) for name, model in models.items()}
    check_agreement(dict(list(steps.items())[:2]), x.dtype)
    row.wall_us = wall_us(steps, settings)
    row.bytes = {name: allocated(step, settings.device)[1] for name, step in steps.items()}
    return [row]


def layer_case(layer: tuple[int, ...], batch: int, settings: Settings) -> list[Row]:
    channels, filters, kernel, stride, side = layer
    geometry = channels, filters, kernel, stride, kernel // 2
    models: dict[str, nn.Module] = {
        'ours': SyncNDConv2d(*geometry),
        'unfold and autograd': UnfoldAndAutograd(*geometry),
        'Conv2d + BN': nn.Sequential(nn.Conv2d(*geometry, bias=False), nn.BatchNorm2d(filters)),
    }
    case = f'{batch}x{channels}x{side}x{side} to {filters}'
    row = Row('SyncNDConv2d', case, f'{kernel}x{kernel}, stride {stride}')
    x = torch.randn(batch, channels, side, side, device=settings.device)
    return compare(row, models, x, settings)


def network_case(batch: int, settings: Settings) -> list[Row]:
    models = {
        'ours': resnet(18, SyncNDConv2d, nn.Identity),
        'unfold and autograd': resnet(18, UnfoldAndAutograd, nn.Identity),
        'Conv2d + BN': resnet(18),
    }
    x = torch.randn(batch, 3, 224, 224, device=settings.device)
    return compare(
        Row('ResNet-18 of SyncNDConv2d', f'{batch}x3x224x224', 'float32'), models, x, settings
    )


def layers(settings: Settings) -> Iterator[Case]:
    batch = 128 if settings.on_gpu else 8
    for layer in [(8, 8, 3, 1, 8)] if settings.quick else LAYERS:
        yield partial(layer_case, layer, batch, settings)
    if not settings.quick:
        yield partial(network_case, batch, settings)
