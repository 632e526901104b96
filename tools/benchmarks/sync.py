"""Synchronised layers, two samples a rank: on two real ranks, and on a GPU in a group of one.

A group of one makes every call and has no traffic. It shows what one card cannot show with two
ranks, which there take turns in slices of milliseconds. torch's no-op process group leaves out
the back end as well, and shows our own share of the host's time.
"""

import os
import pickle
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.testing._internal.distributed.fake_pg import FakeStore

import mmsyncnorm
from mmsyncnorm.compat.sync_batch_norm import AlwaysSyncBatchNorm
from mmsyncnorm.exchange import groups, ranks
from mmsyncnorm.exchange.deferred_check import DeferredAllReduce
from mmsyncnorm.functional import AllReduce

from .layers import draw, row_for
from .measure import MANY_ROUNDS, Case, Row, Settings, check_agreement, training_step, wall_us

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


def exchanging(model: nn.Module, x: Tensor, peer_memory: bool = False) -> nn.Module:
    """Make the layers exchange even in a group of one. A group keeps its first transport."""
    with (
        ranks.exchanging_alone(),
        mock.patch.dict(os.environ, MMSYNCNORM_PEER_MEMORY=str(int(peer_memory))),
    ):
        model(x)
    return model


def chain(length: int, shape: tuple[int, ...], settings: Settings) -> Row:
    channels, size = shape[1], dist.get_world_size()
    local = [dist.new_group([rank]) for rank in range(size)][dist.get_rank()]
    variant = shape, torch.float32, 'channels-first'
    x, dy = draw(*variant, settings).requires_grad_(), draw(*variant, settings)

    def build(*makers: Callable[[], nn.Module]) -> nn.Module:
        return nn.Sequential(*(make() for _ in range(length) for make in makers)).to(x.device)

    ours = partial(mmsyncnorm.NaiveSyncBatchNorm2d, channels, activation='relu')
    if settings.on_gpu:
        in_another_group = partial(ours, process_group=dist.new_group())
        models = {
            'ours': exchanging(build(ours), x),
            'SyncBatchNorm': build(partial(AlwaysSyncBatchNorm, channels), nn.ReLU),
            'ours, peer memory': exchanging(build(in_another_group), x, peer_memory=True),
        }
    else:
        peer = partial(AutogradSyncBatchNorm, channels)
        models = {'ours': build(ours), 'autograd sync': build(peer, nn.ReLU)}
    steps = {name: training_step(model, [(x, dy)]) for name, model in models.items()}
    check_agreement(steps, torch.float32)
    on_its_own = partial(ours, process_group=local)
    steps['ours, local'] = training_step(build(on_its_own), [(x, dy)])
    if size > 1:
        steps['ours, no waiting'] = training_step(exchanging(build(on_its_own), x), [(x, dy)])
    what = f'a chain of {length}' if length > 1 else 'one layer'
    row = row_for(f'{what} {"on two ranks" if size > 1 else "in a group of one"}', *variant)
    row.wall_us = wall_us(steps, settings, MANY_ROUNDS)
    return row


def chains(settings: Settings) -> list[Row]:
    shapes = [(2, 16, 8, 8), (2, 64, 16, 16), (2, 256, 25, 42)][: settings.quick or None]
    return [chain(length, shape, settings) for length in (1, 10) for shape in shapes]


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
    rows = chains(settings)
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


def without_back_end(settings: Settings) -> list[Row]:
    """The GPUs' all-reduce with its deferred check, on tensors that take next to no time."""
    variant = (2, 16, 8, 8), torch.float32, 'channels-first'
    x, dy = draw(*variant, settings).requires_grad_(), draw(*variant, settings)
    norm = partial(mmsyncnorm.NaiveSyncBatchNorm2d, 16, activation='relu', device=x.device)
    with ExitStack() as stack:
        if not dist.is_initialized():
            dist.init_process_group('fake', store=FakeStore(), rank=0, world_size=1)
            stack.callback(dist.destroy_process_group)
        group = groups.checked(dist.new_group(backend='fake'))
        ours, local = (
            nn.Sequential(*(norm(process_group=each) for _ in range(10))) for each in (group, None)
        )
        with ranks.exchanging_alone():
            shared = ranks.group_exchange(group)
        assert shared is not None
        shared.transports[x.device] = DeferredAllReduce(x.device)
        models = {'ours': exchanging(ours, x), 'ours, local': local}
        steps = {name: training_step(model, [(x, dy)]) for name, model in models.items()}
        check_agreement(steps, torch.float32)
        row = row_for('a chain of 10 in a no-op group', *variant)
        row.wall_us = wall_us(steps, settings, MANY_ROUNDS)
    return [row]


def alone(settings: Settings) -> Iterator[Case]:
    yield partial(without_back_end, settings)
    if settings.on_gpu:
        yield partial(chains, settings)
