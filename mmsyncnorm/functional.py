"""The functional forms, with the signatures of the packages that they replace."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .exchange.ranks import connection_to

__all__ = ['AllReduce']


class AllReduce(torch.autograd.Function):
    """``AllReduce.apply(tensor)`` is the differentiable sum over all ranks."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        connection = connection_to(None)
        if connection is not None:
            dist.all_reduce(total, group=connection.group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return AllReduce.apply(gradient)
