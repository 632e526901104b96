"""Network deconvolution: a convolution and a linear layer over whitened input, and a norm."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from mmengine.utils import to_2tuple
from torch import Tensor, nn

from ..core.checks import check_input
from ..core.custom_operators import entry_point
from ..exchange.groups import Group
from ..ops.passes import memory_format_of
from ..whitening import working_type
from ..whitening.custom_operators import is_first_pass
from ..whitening.newton_schulz import MOST_ITERATIONS_IN_FLOAT32
from ..whitening.sampling import Sampling
from .whitening import Device, Whitening, is_in_a_graph, positive_int, without_autocast

Pair = int | tuple[int, int]
NORM_TYPES = 'none', 'l1norm', 'layernorm', 'groupnorm'
MOST_SCALING_GROUPS = 16  # The original's, which its checkpoints depend on.


class PerSampleScaling(nn.Module):
    """What a layer's ``norm_type`` does first, for the folded layer to keep."""

    block, sample_dims = 1, 3

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.norm_type, self.eps = layer.norm_type, layer.eps
        self.block, self.sample_dims = layer.block, layer.sample_dims

    def forward(self, x: Tensor) -> Tensor:
        return scale_samples(x, self).to(x.dtype)


def scale_samples(x: Tensor, layer: Any) -> Tensor:
    """A sample is the last ``layer.sample_dims`` axes."""
    if layer.norm_type == 'none' or x.numel() == 0:
        return x
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    shape, axes = x.shape, tuple(range(-layer.sample_dims, 0))
    if layer.norm_type == 'l1norm':
        return x / (x.abs().mean(axes, keepdim=True) + layer.eps)
    if layer.norm_type == 'groupnorm':
        x, groups = x.flatten(-layer.sample_dims), min(layer.block, MOST_SCALING_GROUPS)
        if x.size(-1) % groups or x.size(-1) == groups:
            raise ValueError(
                f"norm_type='groupnorm' cannot cut a sample of {x.size(-1)} values into {groups} "
                "equal groups of 2 or more. Use a smaller block, or norm_type='layernorm'."
            )
        x, axes = torch.unflatten(x, -1, (groups, -1)), (-1,)
    x = (x - x.mean(axes, keepdim=True)) / (x.std(axes, keepdim=True) + layer.eps)
    return x.reshape(shape)


def _checked_norm_type(norm_type: str) -> str:
    if str(norm_type).lower() not in NORM_TYPES:
        raise ValueError(f'Unknown norm_type {norm_type!r}. Use one of {NORM_TYPES}.')
    return str(norm_type).lower()


def _shared_block(block: int, channels: int) -> int:
    return channels if positive_int('block', block) > channels else math.gcd(block, channels)


def _per_axis(name: str, given: Pair | tuple[int, ...], least: int) -> tuple[int, ...]:
    values = tuple(to_2tuple(given))
    if len(values) not in (1, 2) or any(isinstance(n, float) or n < least for n in values):
        raise ValueError(
            f'{name} must be a whole number of at least {least}, or a pair of them. Got {given!r}.'
        )
    return values[0], values[-1]


def _folded(layer: Whitening, plain: nn.Module, weight: Tensor, bias: Tensor) -> nn.Module:
    """Give the plain layer its parameters, and put the whitening layer's scaling before it."""
    dtype = (layer.running_mean if layer.weight is None else layer.weight).dtype
    plain.weight = nn.Parameter(weight.reshape(plain.weight.shape).to(dtype))  # type: ignore[arg-type]
    plain.bias = nn.Parameter(bias.to(dtype))
    if getattr(layer, 'norm_type', 'none') == 'none':
        return plain.eval()
    return nn.Sequential(PerSampleScaling(layer), plain).eval()


class SyncNDConv2d(Whitening, nn.Conv2d):
    """A convolution whose weight acts on whitened patches. It is for training from scratch.

    The first eight arguments, ``device`` and ``dtype`` are those of ``nn.Conv2d``.

    Args:
        eps: Added to the covariance's diagonal.
        n_iter: Newton-Schulz iterations, at most 20. More whiten more completely, but above 5
            the layer trains in float64.
        momentum: The weight of the new statistics in the buffers.
        block: How many channels are whitened together. With groups, each group is.
        sampling_stride: The statistics use one window in this many, on each axis.
        freeze: Measure statistics in only ``freeze_iter`` of every ``10 * freeze_iter`` calls.
        norm_type: Scales each sample first: ``'l1norm'``, ``'layernorm'`` or ``'groupnorm'``.
        process_group: The ranks that share statistics. Defaults to all.
        sync: Without it, each rank and replica uses its own statistics.
    """

    sample_dims = 3

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair = 0,
        dilation: Pair = 1,
        groups: int = 1,
        bias: bool = True,
        eps: float = 1e-5,
        n_iter: int = 5,
        momentum: float = 0.1,
        block: int = 64,
        sampling_stride: int = 3,
        freeze: bool = False,
        freeze_iter: int = 100,
        norm_type: str = 'none',
        process_group: Group = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        sync: bool = True,
    ) -> None:
        if isinstance(padding, str):
            raise ValueError(
                f'padding={padding!r} is not supported. Give it as a number or a pair.'
            )
        self.norm_type = _checked_norm_type(norm_type)
        geometry = kernel_size, stride, padding, dilation
        super().__init__(
            in_channels, out_channels, *geometry, groups, bias, device=device, dtype=dtype
        )
        self.block = _shared_block(block, in_channels) if groups == 1 else in_channels // groups
        size = self.block * math.prod(self.kernel_size)
        shape = (size, size) if groups == 1 else (groups, size, size)
        settings = eps, n_iter, momentum, sampling_stride, sync, process_group
        self._set_up(shape, *settings, device, dtype)
        self.freeze, self.freeze_iter = freeze, positive_int('freeze_iter', freeze_iter)
        # Not a buffer: it is not saved, and stays on the host.
        self.counter = torch.zeros((), dtype=torch.int64, device='cpu')

    def _sampling(self, x: Tensor) -> Sampling:
        """Also checks the geometry, since the convolution runs after the buffers have moved."""
        sizes = self.in_channels, self.out_channels, *self.kernel_size
        if len(sizes) != 4 or min(sizes) < 1:
            raise ValueError(
                'in_channels, out_channels and the two sides of kernel_size must be at least 1. '
                f'Got {self.in_channels}, {self.out_channels} and {self.kernel_size}.'
            )
        dilation = _per_axis('dilation', self.dilation, 1)
        padding = _per_axis('padding', self.padding, 0)  # type: ignore[arg-type]
        stride = tuple(self.sampling_stride * n for n in _per_axis('stride', self.stride, 1))
        geometry = self.kernel_size, dilation, padding, stride
        sampling = Sampling(self.groups, self.running_cov_isqrt.size(-1), *geometry)
        if x.dim() != 4 or any(count < 1 for count in sampling.positions(x)):
            raise ValueError(
                f'SyncNDConv2d expected (N, C, H, W) or (C, H, W) input that, once padded, covers '
                f'its kernel of {sampling.spans()}. Got {tuple(x.shape)}; reshape or pad it.'
            )
        return sampling

    def _statistics(self, x: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
        if not self.training:
            return self._running(working_type(x))
        if not self.freeze:  # A layer that counts its calls cannot be replayed as a CUDA graph.
            return self._measure(x, sampling)
        call = self.counter + is_first_pass(self.counter)
        is_frozen = call % (10 * self.freeze_iter) > self.freeze_iter
        if is_in_a_graph(x):
            statistics = self._measure_in_a_graph(x, sampling, is_frozen)
        elif is_frozen:
            statistics = self._running(working_type(x))
        else:
            statistics = self._measure(x, sampling)
        self.counter = call
        if self.original is not None:
            self.original[0].counter = call
        return statistics

    def _fold(
        self, weight: Tensor, bias: Tensor | None, mean: Tensor, matrix: Tensor
    ) -> tuple[Tensor, Tensor]:
        groups, size, _ = matrix.shape
        filters = self.out_channels // groups
        rows = weight.to(matrix.dtype).reshape(groups, filters, size, -1).transpose(2, 3)
        folded = rows.reshape(groups, -1, size) @ matrix
        offset = (folded @ mean).view(self.out_channels, -1).sum(1)
        folded = folded.view(rows.shape).transpose(2, 3).reshape(weight.shape)
        return folded, -offset if bias is None else bias - offset

    def _centred(
        self, x: Tensor, weight: Tensor, bias: Tensor, padding: tuple[int, ...]
    ) -> tuple[Tensor, Tensor]:
        """Return the padded input less its channels' means, and the bias that makes up for them.

        Otherwise the mean would magnify the weight's rounding, in a half type or in TF32.
        """
        # Any shift gives the same function, so it needs no gradient and no other rank.
        shift = x.detach().mean((0, 2, 3), dtype=weight.dtype).nan_to_num(0, 0, 0).to(x.dtype)
        taps = weight.sum((2, 3)).view(self.groups, -1, weight.size(1))
        bias = bias + (taps * shift.view(self.groups, 1, -1)).sum(2).flatten()
        padded = F.pad(x, (padding[1], padding[1], padding[0], padding[0])) if any(padding) else x
        return padded - shift.view(-1, 1, 1), bias

    @entry_point
    def forward(self, input: Tensor) -> Tensor:
        # Were it inherited, the compiler of torch 2.4 and before would take it for a plain one.
        return self._conv_forward(input, self.weight, self.bias)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        check_input(input)
        if input.dim() == 3:
            return self._conv_forward(input.unsqueeze(0), weight, bias).squeeze(0)
        sampling = self._sampling(input)
        self._check(input, self.in_channels)
        with without_autocast(input):
            wide = self._widened(input)
            x = scale_samples(wide, self)
            weight, bias = self._fold(weight, bias, *self._statistics(x, sampling))
            x, bias = self._centred(x, weight, bias, sampling.padding)
            arguments: list = [tensor.to(wide.dtype) for tensor in (x, weight, bias)]
            arguments += self.stride, 0, self.dilation, self.groups
            if self.n_iter > MOST_ITERATIONS_IN_FLOAT32:
                return F.conv2d(*arguments).to(input.dtype)
        return F.conv2d(*arguments)

    @torch.no_grad()
    def fold(self) -> nn.Module:
        """Return an ``nn.Conv2d`` equal to this layer in eval, behind its scaling if it has one."""
        weight, bias = self._fold(self.weight, self.bias, *self._running(torch.float64))
        geometry = self.kernel_size, self.stride, self.padding, self.dilation, self.groups
        plain = nn.Conv2d(self.in_channels, self.out_channels, *geometry, device='meta')  # type: ignore[arg-type]
        return _folded(self, plain, weight, bias)

    def extra_repr(self) -> str:
        return f'{super().extra_repr()}, block={self.block}, n_iter={self.n_iter}'


class SyncNDLinear(Whitening, nn.Linear):
    """A linear layer whose weight acts on whitened features. It is for training from scratch.

    Each run of ``block`` adjacent features is one sample of the statistics. The other arguments
    are those of ``nn.Linear`` and :class:`SyncNDConv2d`.
    """

    sample_dims = 1

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        eps: float = 1e-5,
        n_iter: int = 5,
        momentum: float = 0.1,
        block: int = 512,
        norm_type: str = 'none',
        sync: bool = True,
        process_group: Group = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.norm_type = _checked_norm_type(norm_type)
        self.block = size = _shared_block(block, positive_int('in_features', in_features))
        self._set_up((size, size), eps, n_iter, momentum, 1, sync, process_group, device, dtype)

    def _whitening_weight(self, matrix: Tensor) -> Tensor:
        return self.weight.to(matrix.dtype).reshape(-1, self.block) @ matrix[0]

    @entry_point
    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, Tensor) and input.dim() == 1:
            return self.forward(input.unsqueeze(0)).squeeze(0)
        check_input(input)
        self._check(input.movedim(-1, 1), self.in_features)
        with without_autocast(input):
            wide = self._widened(input)
            rows = scale_samples(wide, self).reshape(-1, self.block)
            if self.training:
                mean, matrix = self._measure(rows, Sampling(1, self.block, (), (), (), ()))
            else:
                mean, matrix = self._running(working_type(rows))
            centred = (rows - mean.flatten()).to(wide.dtype).reshape(input.shape)
            weight = self._whitening_weight(matrix).to(wide.dtype).view(self.weight.shape)
            bias = None if self.bias is None else self.bias.to(wide.dtype)
            if self.n_iter > MOST_ITERATIONS_IN_FLOAT32:
                return F.linear(centred, weight, bias).to(input.dtype)
        return F.linear(centred, weight, bias)

    @torch.no_grad()
    def fold(self) -> nn.Module:
        """Return an ``nn.Linear`` equal to this layer in eval, behind its scaling if it has one."""
        mean, matrix = self._running(torch.float64)
        weight = self._whitening_weight(matrix)
        offset = (weight @ mean[0]).view(self.out_features, -1).sum(1)
        plain = nn.Linear(self.in_features, self.out_features, device='meta')
        return _folded(self, plain, weight, -offset if self.bias is None else self.bias - offset)

    def extra_repr(self) -> str:
        return f'{super().extra_repr()}, block={self.block}, n_iter={self.n_iter}'


class SyncND(Whitening, nn.GroupNorm):
    """Whitens each run of adjacent channels of an ``(N, C, ...)`` input, then scales and shifts.

    It is a ``GroupNorm`` so that mmengine treats it as a norm and mmcv does not fold it as a batch
    norm. The arguments not listed are those of :class:`SyncNDConv2d`.

    Args:
        block: A run is the largest divisor of ``num_features`` up to this. 1 is batch norm.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        n_iter: int = 5,
        momentum: float = 0.1,
        block: int = 64,
        sampling_stride: int = 1,
        affine: bool = True,
        process_group: Group = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        sync: bool = True,
    ) -> None:
        most = min(positive_int('block', block), positive_int('num_features', num_features))
        size = next(size for size in range(most, 0, -1) if num_features % size == 0)
        super().__init__(num_features // size, num_features, eps, affine, device, dtype)
        self.num_features, self.block = num_features, size
        settings = eps, n_iter, momentum, sampling_stride, sync, process_group
        self._set_up((self.num_groups, size, size), *settings, device, dtype)

    def _scaled(self, matrix: Tensor) -> Tensor:
        return matrix if self.weight is None else matrix * self.weight.view(-1, self.block, 1)

    @entry_point
    def forward(self, input: Tensor) -> Tensor:
        self._check(input, self.num_features)
        with without_autocast(input):
            return self._whiten(self._widened(input)).to(input.dtype)

    def _whiten(self, x: Tensor) -> Tensor:
        axes, blocks = x.dim() - 2, (self.num_groups, self.block)
        per_channel = (-1, *[1] * axes)
        if self.training:
            ones, stride = (1,) * axes, (self.sampling_stride,) * axes
            mean, matrix = self._measure(x, Sampling(*blocks, ones, ones, (0,) * axes, stride))
        else:
            mean, matrix = self._running(working_type(x))
        centred = (x - mean.view(per_channel)).to(x.dtype)
        matrix = self._scaled(matrix).to(x.dtype)
        # Under a default device, torch.compile cannot trace unflatten as a method.
        if axes > 0 and memory_format_of(x) == torch.contiguous_format:
            y = (matrix @ torch.unflatten(centred.flatten(2), 1, blocks)).view(x.shape)
        else:
            rows = torch.unflatten(centred.movedim(1, -1), -1, blocks)
            y = torch.einsum('...pj,pij->...pi', rows, matrix).flatten(-2)
            y = y.contiguous().movedim(-1, 1)  # vmap refuses channels-last by name.
        return y if self.bias is None else y + self.bias.to(x.dtype).view(per_channel)

    @torch.no_grad()
    def fold(self, spatial_dims: int = 2) -> nn.Module:
        """Return a grouped convolution of kernel size 1 that equals this layer in eval."""
        if spatial_dims not in (1, 2, 3):
            raise ValueError(f'spatial_dims must be 1, 2 or 3, got {spatial_dims!r}.')
        mean, matrix = self._running(torch.float64)
        matrix, channels = self._scaled(matrix), self.num_features
        bias = (0 if self.bias is None else self.bias) - (matrix @ mean).flatten()
        kind = getattr(nn, f'Conv{spatial_dims}d')
        plain = kind(channels, channels, 1, groups=self.num_groups, device='meta')
        return _folded(self, plain, matrix, bias)

    def extra_repr(self) -> str:
        return f'{self.num_features}, eps={self.eps}, block={self.block}, n_iter={self.n_iter}'
