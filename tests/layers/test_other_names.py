"""detectron2's and PyTorch-Encoding's synchronised layers, by their names and arguments."""

import torch
import torch.distributed as dist
from support.truth import error
from torch import nn

from mmsyncnorm import DistSyncBatchNorm, NaiveSyncBatchNorm, revert


def detectron2s_on_a_rank(rank, xs):
    layer = NaiveSyncBatchNorm(3, momentum=1.0, stats_mode='')
    return layer(xs[rank]).detach(), layer.running_var


def test_an_empty_stats_mode_counts_every_rank_once(ranks):
    xs = torch.randn(1, 3, 4, 4) + 2, torch.randn(3, 3, 2, 5)
    mean, square = (sum(x.double().pow(n).mean((0, 2, 3)) for x in xs) / 2 for n in (1, 2))
    variance = square - mean**2
    for x, (y, running_var) in zip(xs, ranks(2).run(detectron2s_on_a_rank, xs)):
        expected = (x - mean.view(3, 1, 1)) / (variance.view(3, 1, 1) + 1e-5).sqrt()
        assert error(y, expected) < 1e-5 and error(running_var, variance) < 1e-5


def encodings_on_a_rank(rank, xs):
    own = [dist.new_group([member]) for member in range(2)][rank]
    return [DistSyncBatchNorm(3, 0.1, 0.5, group)(xs[rank]).detach() for group in (None, own)]


def test_the_fourth_argument_of_encodings_layer_is_its_group(ranks):
    xs, truth = torch.randn(5, 3, 4).split([1, 4]), nn.BatchNorm1d(3, 0.1).double()
    together, alone = zip(*ranks(2).run(encodings_on_a_rank, xs))
    assert error(torch.cat(together), truth(torch.cat(xs).double())) < 1e-5
    assert error(torch.cat(alone), torch.cat([truth(x.double()) for x in xs])) < 1e-5
    assert type(revert(DistSyncBatchNorm(3))) is nn.BatchNorm2d
