"""A group of one rank exchanges only on request."""

import torch
import torch.distributed as dist
from torch import nn

from mmsyncnorm import NaiveSyncBatchNorm1d
from mmsyncnorm.exchange.ranks import count_exchanges, exchanging_alone


def exchanges_in_a_step(layer):
    x, before = torch.randn(5, 3, requires_grad=True), count_exchanges()[0]
    y = layer(x)
    y.sum().backward()
    torch.testing.assert_close(y, nn.BatchNorm1d(3)(x))
    return count_exchanges()[0] - before


def test_only_layers_that_start_inside_the_block_exchange(monkeypatch):
    monkeypatch.setenv('GLOO_SOCKET_IFNAME', 'lo')
    dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert exchanges_in_a_step(NaiveSyncBatchNorm1d(3)) == 0
        with exchanging_alone():
            assert exchanges_in_a_step(inside := NaiveSyncBatchNorm1d(3)) == 2
        assert exchanges_in_a_step(NaiveSyncBatchNorm1d(3)) == 0
        assert exchanges_in_a_step(inside) == 2
    finally:
        dist.destroy_process_group()
