"""GPU ranks of one machine sum through each other's memory: the kernel, and then the transport."""

import os
import signal
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import backends, emulation
from support.families import SYNCHRONISED, make
from support.ranks import Ranks, shared_files
from support.synchronised import (
    TwoLayers,
    batch,
    check_ranks,
    replay_a_graph,
    step_without_host_reads,
    sums_of_ranks,
)
from support.truth import randomised

from mmsyncnorm import NaiveSyncBatchNorm2d
from mmsyncnorm.exchange import peer_memory
from mmsyncnorm.exchange import ranks as exchange
from mmsyncnorm.exchange.groups import gather
from mmsyncnorm.exchange.transport import CAPACITY
from mmsyncnorm.ops import _C

ON = {'MMSYNCNORM_PEER_MEMORY': '1'}


class EmulatedPeers:
    def __init__(self, rank, seconds):
        self.report = torch.zeros(3, dtype=torch.int64)
        self.peers = _C.open_peers(emulation.open_gpu(), rank, 3, seconds, self.report.data_ptr())
        tickets = gather(dist.group.WORLD, _C.peer_ticket(self.peers))
        _C.connect_peers(self.peers, b''.join(tickets))
        dist.barrier()

    def sum(self, sums, tag=7):
        _C.peer_sum(self.peers, 0, tag, sums.data_ptr(), len(sums))
        return sums


def sum_in_emulation(rank):
    peers = EmulatedPeers(rank, 60)
    for size in (0, 1, 255, 256, 257, CAPACITY, *range(2, 20)):
        parts = sums_of_ranks(size)
        assert torch.equal(peers.sum(parts[rank].clone()), parts[0] + parts[1] + parts[2])
    with pytest.raises(RuntimeError, match='too long'):
        peers.sum(torch.zeros(CAPACITY + 1).double())
    return peers.report.tolist()


def test_the_kernel_adds_in_rank_order(ranks):
    assert ranks(3).run(sum_in_emulation) == [[0, 0, 0]] * 3


def fail_in_emulation(rank, fault):
    peers = EmulatedPeers(rank, 0.3 if fault == 'absent' else 60)
    if rank != 1 or fault != 'absent':
        assert peers.sum(torch.ones(5).double(), tag=9 if rank == 1 else 7).isnan().all()
        assert peers.sum(torch.ones(5).double()).isnan().all()
    dist.barrier()
    return peers.report.tolist()


def test_the_kernel_reports_the_first_fault_and_gives_nan_from_then_on(ranks):
    assert ranks(3).run(fail_in_emulation, 'elsewhere') == [[1, 1, 7], [1, 0, 9], [1, 1, 7]]
    assert ranks(3).run(fail_in_emulation, 'absent') == [[2, 1, 7], [0, 0, 0], [2, 1, 7]]


def use_the_transport_in_emulation(rank):
    cpu, group, zeros = torch.device('cpu'), dist.new_group(), torch.zeros
    with (
        mock.patch.object(peer_memory, 'open_gpu', lambda _: emulation.open_gpu()),
        mock.patch.object(peer_memory, 'StreamOrder', lambda _: mock.Mock(current_handle=int)),
        mock.patch('torch.zeros', lambda *size, pin_memory=0, **options: zeros(*size, **options)),
    ):
        transport, _ = peer_memory.agree_on_transport(cpu, group, timedelta(minutes=1), True, True)
    exchange.group_exchange(group).transports[cpu] = transport
    head, neck = (exchange.SyncGroup(group).exchange() for _ in range(2))
    for layer, size in ((head, 5), (neck, 5), (head, CAPACITY + 1)):
        parts = sums_of_ranks(size)
        torch.testing.assert_close(layer.sum(parts[rank], 'forward'), parts.sum(0))
    exchange.confirm_order()
    assert (head if rank else neck).sum(torch.ones(5).double(), 'forward').isnan().all()
    with pytest.raises(RuntimeError, match='different order'):
        exchange.confirm_order()
    with pytest.raises(RuntimeError, match='different order'):
        head.sum(torch.ones(5).double(), 'forward')
    return exchange.group_exchange(group).transports.pop(cpu).name  # Later tests must not see it.


def test_the_transport_adds_and_reports_a_swap_at_the_next_exchange(ranks):
    assert ranks(3).run(use_the_transport_in_emulation) == ['peer memory'] * 3


def transport_name(rank=None):
    (transport,) = exchange.group_exchange(None).transports.values()
    return transport.name


def sum_on_changing_streams(rank):
    layer, streams = exchange.SyncGroup().exchange(), [torch.cuda.Stream() for _ in range(2)]
    for size in (1, 257, CAPACITY, CAPACITY + 1, 50_000, *range(2, 30)):
        parts = sums_of_ranks(size)
        with torch.cuda.stream(streams[size % 2]):
            total = layer.sum(parts[rank].cuda(), 'forward').cpu()
        if size <= CAPACITY and transport_name() == 'peer memory':
            assert torch.equal(total, parts[0] + parts[1] + parts[2])
        torch.testing.assert_close(total, parts.sum(0))
    return transport_name()


@backends.needs_gpu
def test_gpus_give_one_big_batch(ranks):
    assert ranks(3, 'gpu').run(sum_on_changing_streams) == ['all-reduce'] * 3
    group = ranks(3, 'gpu', **ON)
    assert group.run(sum_on_changing_streams) == ['peer memory'] * 3
    check_ranks(group, 'gpu', randomised(NaiveSyncBatchNorm2d(8)), *batch(4, 8, 9, 12), (3, 0, 1))


@backends.needs_gpu
def test_gpus_never_wait_for_the_host_and_replay_graphs(ranks):
    group = ranks(2, 'gpu', **ON)
    assert group.run(step_without_host_reads, 'gpu') == [200, 200]
    group.run(replay_a_graph, list(SYNCHRONISED))
    assert group.run(transport_name) == ['peer memory'] * 2


def first_step(rank, obstacle):
    if rank == 1 and obstacle == 'every rank':
        os.environ['MMSYNCNORM_PEER_MEMORY'] = '0'
    host = f'host {rank * (obstacle == "several machines")}'
    refusal = RuntimeError(obstacle) if rank == 1 else None
    with (
        mock.patch('socket.gethostname', return_value=host),
        mock.patch.object(_C, 'connect_peers', side_effect=refusal),
        mock.patch.object(peer_memory, 'warn_once') as warn,
    ):
        exchange.group_exchange(None).transports.clear()
        layer = make('naive').cuda()
        layer(torch.full((2, 4, 3, 3), float(rank), device='cuda'))
    return transport_name(), layer.running_mean.tolist(), obstacle in str(warn.call_args)


@backends.needs_gpu
def test_all_gpus_take_the_all_reduce_if_one_must():
    with Ranks(2, 'nccl', **ON) as group:
        for obstacle in ('several machines', 'no peer access', 'every rank'):
            first, second = group.run(first_step, obstacle)
            assert first == ('all-reduce', [0.5] * 4, True) and second[:2] == first[:2]


def swap(rank):
    model = TwoLayers(make('naive'), make('naive')).cuda()
    model(False)
    before = model.head.running_mean.clone()
    with pytest.raises(RuntimeError, match='different order') as caught:
        model(rank == 1)
        torch.cuda.synchronize()
        model(False)
    assert torch.equal(model.head.running_mean, before)
    return str(caught.value)


@backends.needs_gpu
def test_a_different_order_on_gpus_moves_no_statistic():
    with Ranks(2, 'nccl', **ON) as group:
        first, second = group.run(swap)
    assert "at 'head' (forward" in first and "at 'neck' (forward" in second


def be_killed(rank):
    layer, x = make('naive').cuda(), torch.randn(2, 4, 3, 3, device='cuda')
    layer(x)
    torch.cuda.synchronize()
    if rank == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(1)
    assert layer(x).isnan().all()
    layer(x)


@backends.needs_gpu
def test_a_killed_gpu_rank_ends_the_others_and_leaves_nothing():
    before = shared_files()
    with Ranks(2, 'nccl', timeout=15, **ON) as group:
        killed, survivor = group.attempt(be_killed)
    assert killed is None and 'rank 0 of the group did not come in 15 s' in survivor.message
    assert shared_files() <= before
