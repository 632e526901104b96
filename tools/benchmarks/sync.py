"""Synchronised layers on two real ranks, two samples each."""

import os
import pickle
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn

import mmsyncnorm
from mmsyncnorm.functional import AllReduce

from .layers import TorchSyncBatchNorm, draw, row_for
from .measure import Case, Row, Settings, check_agreement, training_step, wall_us

RANKS = 2


class AutogradSyncBatchNorm(nn.BatchNorm2d):
    """Float32 E[x] and E[x^2] through autograd: the usual sync layer where torch's cannot run."""

    def forward(self, input: Tensor) -> Tensor:
        assert self.running_mean is not None and self.running_var is not None
        moments = torch.stack([input.mean((0, 2, 3)), input.square().mean((0, 2, 3))])
        mean, square = AllReduce.apply(moments) / RANKS
        variance = square - mean.square()
        self.running_mean.lerp_(mean.detach(), 0.1)
        self.running_var.lerp_(variance.detach(), 0.1)
        scale = self.weight * (variance + self.eps).rsqrt()
        return input * scale[:, None, None] + (self.bias - mean * scale)[:, None, None]


def chain(length: int, shape: tuple[int, ...], settings: Settings) -> Row:
    channels = shape[1]
    alone = [dist.new_group([rank]) for rank in range(RANKS)][dist.get_rank()]
    peer = TorchSyncBatchNorm if settings.on_gpu else AutogradSyncBatchNorm
    ours = mmsyncnorm.NaiveSyncBatchNorm2d
    links: dict[str, Callable[[], list[nn.Module]]] = {
        'ours': lambda: [ours(channels, activation='relu')],
        'SyncBatchNorm' if settings.on_gpu else 'autograd sync': lambda: [
            peer(channels),
            nn.ReLU(),
        ],
        'ours, local': lambda: [ours(channels, activation='relu', process_group=alone)],
    }
    variant = shape, torch.float32, 'channels-first'
    inputs = [(draw(*variant, settings).requires_grad_(), draw(*variant, settings))]
    steps = {}
    for name, link in links.items():
        model = nn.Sequential(*(layer for _ in range(length) for layer in link()))
        steps[name] = training_step(model.to(settings.device), inputs)
    check_agreement({name: steps[name] for name in list(steps)[:2]}, torch.float32)
    row = row_for(
        f'a chain of {length} on two ranks' if length > 1 else 'one layer on two ranks', *variant
    )
    row.wall_us = wall_us(steps, settings)
    return row


def rank_main(rank: int, folder: str, settings: Settings) -> None:
    os.environ.update(GLOO_SOCKET_IFNAME='lo', NCCL_SOCKET_IFNAME='lo')
    if settings.on_gpu:
        torch.cuda.set_device(rank % torch.cuda.device_count())
        if torch.cuda.device_count() < RANKS:  # NCCL refuses two ranks of one host on one device.
            os.environ.update(NCCL_HOSTID=f'rank{rank}', NCCL_IB_DISABLE='1')
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    backend = 'nccl' if settings.on_gpu else 'gloo'
    dist.init_process_group(backend, f'file://{folder}/store', world_size=RANKS, rank=rank)
    shapes = [(2, 16, 8, 8), (2, 64, 16, 16), (2, 256, 25, 42)][: settings.quick or None]
    rows = [chain(length, shape, settings) for length in (1, 10) for shape in shapes]
    if rank == 0:
        Path(folder, 'rows').write_bytes(pickle.dumps(rows))
    dist.barrier()
    dist.destroy_process_group()


def sync(settings: Settings) -> Iterator[Case]:
    def case() -> list[Row]:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(rank_main, (folder, settings), RANKS)
            return pickle.loads(Path(folder, 'rows').read_bytes())

    yield case
