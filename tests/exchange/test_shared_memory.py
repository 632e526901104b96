"""CPU ranks of one machine sum through shared memory."""

import os
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.families import make
from support.ranks import Ranks, shared_files
from support.synchronised import (
    sums_of_ranks,
)

from mmsyncnorm.exchange import ranks as exchange
from mmsyncnorm.exchange import shared_memory


def transport_name():
    return exchange.group_exchange(None).transports[torch.device('cpu')].name


def sum_many(rank):
    layer = exchange.SyncGroup().exchange()
    for size in [1, 7, 16384, 16385, 50_000, *range(2, 300)]:
        parts = sums_of_ranks(size)
        total = layer.sum(parts[rank], 'forward')
        expected = parts[0] + parts[1] + parts[2]
        if transport_name() == 'shared memory':
            assert torch.equal(total, expected)
        torch.testing.assert_close(total, expected)
    return transport_name()


@pytest.mark.parametrize('wish, name', [('1', 'shared memory'), ('0', 'all-reduce')])
def test_both_transports_add_sums_of_any_length(ranks, wish, name):
    environment = {} if wish == '1' else {'MMSYNCNORM_SHARED_MEMORY': wish}
    assert ranks(3, **environment).run(sum_many) == [name] * 3


def first_step(rank, obstacle):
    if rank == 1 and obstacle == 'switched off':
        os.environ['MMSYNCNORM_SHARED_MEMORY'] = '0'
    # On another machine, rank 0's path leads to some other file.
    readlink = (lambda _: '/dev/null') if rank == 1 and obstacle == 'elsewhere' else os.readlink
    with mock.patch('os.readlink', readlink), mock.patch.object(shared_memory, 'warn_once') as warn:
        layer = make('naive')
        layer(torch.full((2, 4, 3, 3), float(rank)))
    return transport_name(), layer.running_mean.tolist(), warn.called


@pytest.mark.parametrize('obstacle', ['switched off', 'elsewhere'])
def test_all_ranks_take_the_all_reduce_if_one_must(obstacle):
    with Ranks(2) as group:
        found = group.run(first_step, obstacle)
    assert found == [('all-reduce', [0.5] * 4, obstacle == 'elsewhere')] * 2


def be_killed(rank):
    layer, x = make('naive'), torch.randn(2, 4, 3, 3)
    layer(x)
    assert 'memfd:mmsyncnorm' in Path('/proc/self/maps').read_text()
    dist.barrier()
    if rank == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError, match='rank 0 of the group has ended'):
        layer(x)
    layer(x)


def test_a_killed_rank_is_noticed_long_before_the_timeout_and_leaves_nothing():
    before = shared_files()
    with Ranks(2, timeout=1000) as group:
        killed, survivor = group.attempt(be_killed)
        assert shared_files() <= before
    assert killed is None and 'rank 0 of the group has ended' in survivor.message


def be_interrupted(rank):
    layer, x = make('naive'), torch.randn(2, 4, 3, 3)
    layer(x)
    if rank == 0:
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        with pytest.raises(KeyboardInterrupt):
            layer(x)
        layer(x)


def test_ctrl_c_ends_a_wait():
    with Ranks(2, timeout=1000) as group:
        assert 'was interrupted' in group.attempt(be_interrupted)[0].message
