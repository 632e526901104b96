"""What the whitening layers share: their buffers, and how the statistics are pooled."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ..compat.autograd import is_in_backward
from ..compat.compiler import is_compiling, is_exporting
from ..core import torch_operators
from ..core.checks import check_channels, check_device, check_input, number
from ..exchange.groups import Group
from ..exchange.ranks import is_distributed
from ..exchange.replicas import Replicated
from ..exchange.total import total_of
from ..log import warn_once
from ..ops.passes import check_size
from ..whitening import (
    custom_operators,
    statistics,
    warn_if_the_runner_lacks_the_hook,
    working_type,
)
from ..whitening.functions import Moments, Whiten
from ..whitening.newton_schulz import MOST_ITERATIONS, MOST_ITERATIONS_IN_FLOAT32
from ..whitening.sampling import Sampling
from ..whitening.statistics import Settings
from .base import Layer, process_group_property

Device = torch.device | str | int | None
MOST_BLOCK_SIZE = 8192  # A covariance takes its square in memory, and its cube in time.


def positive_int(name: str, value: int) -> int:
    if not isinstance(value, int) or value < 1:
        raise ValueError(f'{name} must be a whole number of at least 1, got {value!r}.')
    return value


def check_n_iter(n_iter: int) -> int:
    if positive_int('n_iter', n_iter) > MOST_ITERATIONS:
        raise ValueError(
            f'n_iter={n_iter} magnifies rounding so much that the gradients can be wrong. Set '
            f'n_iter to {MOST_ITERATIONS} or fewer.'
        )
    return n_iter


def without_autocast(x: Tensor) -> AbstractContextManager:
    return nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)


def is_in_a_graph(x: Tensor) -> bool:
    return is_compiling() or torch_operators.is_needed(x)


class Whitening(Layer, Replicated):
    process_group = process_group_property
    weight: Any
    running_mean: Tensor
    running_cov_isqrt: Tensor
    sync = True
    calls_averaged: Tensor | None = None  # While `recalibrate` runs, it replaces the momentum.

    def _set_up(
        self,
        matrix_shape: tuple[int, ...],
        eps: float,
        n_iter: int,
        momentum: float,
        sampling_stride: int,
        sync: bool,
        process_group: Group,
        device: Device,
        dtype: torch.dtype | None,
    ) -> None:
        if number('eps', eps) <= 0:
            raise ValueError(f'eps must be positive, got {eps}.')
        if not 0 <= number('momentum', momentum) <= 1:
            raise ValueError(f'momentum must be between 0 and 1, got {momentum}.')
        if check_n_iter(n_iter) > MOST_ITERATIONS_IN_FLOAT32:
            warn_once(
                f'A whitening layer with n_iter above {MOST_ITERATIONS_IN_FLOAT32} trains in '
                'float64, which is slower.'
            )
        size = matrix_shape[-1]
        if size > MOST_BLOCK_SIZE:
            raise ValueError(
                f'A block has {size} entries and the limit is {MOST_BLOCK_SIZE}. Use a smaller '
                'block or kernel, or more groups.'
            )
        self.eps, self.n_iter, self.momentum = eps, n_iter, momentum
        self.sampling_stride = positive_int('sampling_stride', sampling_stride)
        self.sync, self.process_group = sync, process_group
        matrix = torch.empty(matrix_shape, device=device, dtype=dtype)
        self.register_buffer('running_mean', matrix.new_empty(matrix.numel() // max(size, 1)))
        self.register_buffer('running_cov_isqrt', matrix)
        self.reset_running_stats()

    def reset_running_stats(self) -> None:
        self.running_mean.zero_()
        self.running_cov_isqrt.zero_().diagonal(dim1=-2, dim2=-1).fill_(1)

    def reset_parameters(self) -> None:
        super().reset_parameters()  # type: ignore[misc]
        if hasattr(self, 'running_mean'):  # torch's constructor calls this before there is one.
            self.reset_running_stats()

    def _widened(self, x: Tensor) -> Tensor:
        """Return the input in a type whose rounding the iterations do not magnify too much.

        In eval, float32 is as exact as the buffers.
        """
        if self.n_iter <= MOST_ITERATIONS_IN_FLOAT32:
            return x
        return x.to(torch.float64 if self.training else torch.promote_types(x.dtype, torch.float32))

    def _check(self, x: Tensor, channels: int) -> None:
        check_input(x)
        check_channels(x, channels)
        check_size(x.numel(), channels)
        check_device('the layer', self.running_mean, x)
        if self.training:  # It may have been set since, or come from an old pickle.
            check_n_iter(self.n_iter)
        if self.running_mean.dtype not in (torch.float32, x.dtype):
            raise TypeError(
                f'The input is {x.dtype} and the layer is {self.running_mean.dtype}. Keep the '
                "layer in float32, or in the input's type."
            )

    def _running(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Copies, since backward may need them after the next step has moved the buffers."""
        size = self.running_cov_isqrt.size(-1)
        mean = self.running_mean.to(dtype, copy=True).view(-1, size, 1)
        return mean, self.running_cov_isqrt.to(dtype, copy=True).reshape(-1, size, size)

    def _measure_in_a_graph(
        self, x: Tensor, sampling: Sampling, is_frozen: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """As ``_measure``, in operations that a compiler or ``torch.func`` can follow."""
        settings, sync_group = (
            Settings(sampling, self.eps, self.n_iter, working_type(x)),
            self.sync_group,
        )
        assert sync_group is not None
        if self.sync and is_compiling() and (is_distributed() or not is_exporting()):
            mean, matrix, total = custom_operators.whiten(x, self.weight, sync_group, settings)
        else:
            if self.sync and not x.is_meta and sync_group.exchange() is not None:
                raise torch_operators.across_ranks_error()
            if sampling.count(x) == 1:
                raise statistics.single_patch_error(x)
            total = statistics.moments(x, settings)[0]
            mean, matrix, _ = statistics.whiten(total, settings, differentiable=True)
        is_usable = (total[-1] > 1) & custom_operators.is_first_pass(total)
        if is_frozen is not None:  # A branch would need a graph for each side.
            old_mean, old_matrix = self._running(settings.dtype)
            is_frozen = is_frozen.to(x.device)
            is_usable = is_usable & ~is_frozen
            mean, matrix = old_mean.where(is_frozen, mean), old_matrix.where(is_frozen, matrix)
        return self._move_buffers(mean, matrix, is_usable)

    def _measure(self, x: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
        """Return the mean ``[populations, size, 1]`` and the matrix, and move the buffers."""
        if is_in_a_graph(x):
            return self._measure_in_a_graph(x, sampling)
        settings, sync_group = (
            Settings(sampling, self.eps, self.n_iter, working_type(x)),
            self.sync_group,
        )
        assert sync_group is not None

        warn_if_the_runner_lacks_the_hook()

        def offer() -> tuple[Tensor, int]:
            return Moments.apply(x, settings), sampling.count(x)

        def combine(offers: list[tuple[Tensor, int]], moves: bool) -> list[tuple[Tensor, Tensor]]:
            parts = [sums for sums, _ in offers]
            exchange = sync_group.exchange() if self.sync else None
            if exchange is None and sum(count for _, count in offers) == 1:
                raise statistics.single_patch_error(x)
            total = total_of(parts, exchange, 'forward', self.weight)[0]
            mean, matrix = Whiten.apply(total, settings)
            if moves and not is_in_backward():
                real = self if self.original is None else self.original[0]
                mean, matrix = real._move_buffers(mean, matrix, total[-1] > 1)
            return [(mean.to(part.device), matrix.to(part.device)) for part in parts]

        slot = self.replica_slot
        if slot is None or not self.sync:
            return combine([offer()], slot is None or slot.number == 0)[0]
        return slot.meet(offer, combine, x)

    def _move_buffers(
        self, mean: Tensor, matrix: Tensor, is_usable: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the statistics to whiten this call's input with."""
        buffers = self.running_mean, self.running_cov_isqrt
        calls = self.calls_averaged
        momentum = self.momentum if calls is None else 1 / (calls + 1).to(mean.dtype)
        moved = [
            old.to(new.dtype).lerp(new.detach().reshape(old.shape), momentum).to(old.dtype)
            for old, new in zip(buffers, (mean, matrix))
        ]
        is_usable = is_usable & sum(new.sum(dtype=torch.float64) for new in moved).isfinite()  # type: ignore[union-attr]
        for old, new in zip(buffers, moved):
            old.copy_(torch.where(is_usable, new, old))
        if calls is None:
            return mean, matrix
        calls += is_usable
        # Later layers must measure what they will see in eval. A small batch that is whitened by
        # its own statistics looks very different.
        return self._running(mean.dtype)
