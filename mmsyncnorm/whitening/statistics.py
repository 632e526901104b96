"""From an input to its message, and from the summed message to the mean and the whitening matrix.

A message is float64 ``[sum x | sum x x^T | count]``. Each step is a differentiable function, for
compilers and second derivatives, and an autograd function with a backward written by hand.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .newton_schulz import ByProducts, method_for
from .sampling import Sampling


def _parts(message: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor, Tensor]:
    populations, size = sampling[:2]
    first, second, count = message.split([populations * size, populations * size * size, 1])
    return first.view(populations, size, 1), second.view(populations, size, size), count


def moments(x: Tensor, sampling: Sampling, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the message, and the local mean that the products were taken about."""
    rows = sampling.gather(x, dtype)
    count = rows.size(2)
    centre = rows.detach().mean(2, keepdim=True).nan_to_num()  # An empty batch has no mean.
    rows = rows.sub_(centre)
    pivot, rest = centre.double(), rows.sum(2, keepdim=True).double()
    first = pivot * count + rest
    left, right = torch.cat([pivot, rest], 2), torch.cat([first, pivot], 2)
    second = torch.baddbmm((rows @ rows.mT).double(), left, right.mT)
    return torch.cat([first.flatten(), second.flatten(), first.new_ones(1) * count]), centre


def _scaled_covariance(
    total: Tensor, sampling: Sampling, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    first, second, count = _parts(total, sampling)
    count = count.detach().clamp(min=1)
    mean = first / count
    covariance = torch.baddbmm(second, first, mean.mT, alpha=-1) / count
    covariance.diagonal(dim1=1, dim2=2).add_(eps)
    norm = torch.linalg.vector_norm(covariance, dim=(1, 2), keepdim=True)
    return mean, (covariance / norm).to(dtype), norm


def whiten(
    total: Tensor, sampling: Sampling, eps: float, steps: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    mean, y, norm = _scaled_covariance(total, sampling, eps, dtype)
    return mean.to(dtype), ByProducts.forward(y, steps)[0] * norm.rsqrt().to(dtype)


def _by_autograd(function: Callable[[], tuple], argument: Tensor, gradients: tuple) -> Tensor:
    is_differentiated = torch.is_grad_enabled()
    with torch.enable_grad():
        return torch.autograd.grad(function(), argument, gradients, create_graph=is_differentiated)[
            0
        ]


def _needs_autograd(gradient: Tensor) -> bool:
    return torch.is_grad_enabled() or not torch._C._has_storage(gradient)


class Moments(torch.autograd.Function):
    """Saves the input, which the convolution saves anyway, and gathers the rows again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sampling: Sampling, dtype: torch.dtype) -> Tensor:
        message, centre = moments(x, sampling, dtype)
        ctx.sampling = sampling
        ctx.save_for_backward(x, centre)
        return message

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (x, centre), sampling = ctx.saved_tensors, ctx.sampling
        dtype = centre.dtype
        with torch.autocast(x.device.type, enabled=False):
            if _needs_autograd(gradient):
                dx = _by_autograd(lambda: moments(x, sampling, dtype)[:1], x, (gradient,))
                return dx, None, None
            first, second, _ = _parts(gradient, sampling)
            second = second + second.mT
            # A large mean cancels here, in float64, before the rows are multiplied.
            constant = torch.baddbmm(first, second, centre.double()).to(dtype)
            rows = torch.baddbmm(constant, second.to(dtype), sampling.gather(x, dtype).sub_(centre))
            return sampling.scatter(rows, x), None, None


class Whiten(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, total: Tensor, sampling: Sampling, eps: float, steps: int, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        ctx.arguments = sampling, eps, steps, dtype
        mean, y, norm = _scaled_covariance(total, sampling, eps, dtype)
        z, saved = method_for(y).forward(y, steps)
        matrix = z * norm.rsqrt().to(dtype)
        ctx.save_for_backward(total, mean, y, norm, matrix, *saved)
        return mean.to(dtype, copy=True), matrix

    @staticmethod
    def backward(ctx: Any, grad_mean: Tensor, grad_matrix: Tensor) -> tuple[Tensor | None, ...]:
        total, mean, y, norm, matrix, *saved = ctx.saved_tensors
        with torch.autocast(total.device.type, enabled=False):
            if _needs_autograd(grad_matrix):
                gradients = grad_mean, grad_matrix
                result = _by_autograd(lambda: whiten(total, *ctx.arguments), total, gradients)
                return result, None, None, None, None
            direction = (grad_matrix + grad_matrix.mT).mul_(0.5)
            grad_y = method_for(y).derivative(saved, ctx.arguments[2], direction)
            # The norm divides both the covariance and, by its root, the result.
            along = (grad_y * y).sum((1, 2), keepdim=True)
            along += (direction * matrix).sum((1, 2), keepdim=True) * norm.sqrt() / 2
            count = total[-1:].clamp(min=1)
            second = grad_y.addcmul_(y, along, value=-1) * (norm**-1.5 / count)
            first = torch.baddbmm(grad_mean / count, second + second.mT, mean, alpha=-1)
            result = torch.cat([first.flatten(), second.flatten(), torch.zeros_like(count)])
            return result, None, None, None, None
