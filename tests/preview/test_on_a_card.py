"""The preview's figures of a GPU's memory, and its rows with graphs."""

import sys
from unittest import mock

import pytest
import torch
from support.backends import needs_gpu
from support.commands import run
from torch import nn

import mmsyncnorm
from mmsyncnorm.preview import contenders, trial
from mmsyncnorm.preview.any_model import workload_of_model
from mmsyncnorm.replay.graphed import GraphedCall

pytestmark = needs_gpu
CARD = torch.device('cuda', 0)


def stages(count=2):
    layers = [(nn.Conv2d(4, 4, 3, 1, 1), nn.BatchNorm2d(4), nn.ReLU()) for _ in range(count)]
    return nn.Sequential(*(layer for stage in layers for layer in stage))


def test_a_total_holds_its_peak_whatever_was_reserved_before():
    """A tensor that lasts keeps its segment, in which a row finds room without reserving any."""
    workload = workload_of_model(stages(), torch.randn(8, 4, 128, 128, device=CARD), CARD)
    results = [trial.Result(contenders.stock(CARD, False)) for _ in range(3)]
    trial.measure(workload, results, 0)
    weights = sum(4 * parameter.numel() for parameter in workload.model.parameters())
    assert all(result.cost.total >= result.cost.peak + weights for result in results)
    assert len({result.cost.total for result in results}) == 1


IN_LITTLE_MEMORY = """
import torch, mmsyncnorm
from torch import nn
torch.cuda.set_per_process_memory_fraction(30 * 2**20 / torch.cuda.mem_get_info()[1])
torch.backends.cudnn.enabled = False
model = nn.Sequential(nn.BatchNorm1d(4), nn.ReLU()).cuda()
mmsyncnorm.preview_model(model, torch.randn(8, 4, 64).cuda(), steps=1)
"""


def test_where_the_first_use_check_does_not_fit_it_says_so_and_counts_the_norms():
    output = run(sys.executable, '-c', IN_LITTLE_MEMORY, CUDA_VISIBLE_DEVICES='0')
    assert trial.CHECK_DOES_NOT_FIT in output and 'Norms: 1 found, 1 converted' in output
    assert 'Nothing was compared' in output and 'no line to paste' in output


def test_it_tries_graphs_and_finds_the_largest_batch():
    with mock.patch.object(trial, 'LARGEST_BATCH', 8):
        result = mmsyncnorm.preview_model(stages().cuda(), torch.randn(4, 4, 8, 8).cuda(), steps=1)
    assert result.agrees and len(result.trial.others) == 8 and result.trial.stock.largest_batch == 8
    assert all(row.cost.total >= row.cost.peak for row in result.trial.others)


@pytest.mark.parametrize('sync', [False, True])
def test_a_row_with_graphs_is_timed_and_compared_while_it_replays(sync):
    workload = workload_of_model(stages(4), torch.randn(4, 4, 8, 8, device=CARD), CARD)
    contender, real = contenders.ours(graphs=True, channels_last=True, sync=sync), GraphedCall.apply
    spy = mock.patch.object(GraphedCall, 'apply', autospec=True, side_effect=real)
    with contenders.in_a_group_of_one(CARD), spy as serve:
        assert trial.run_trial(workload, contenders.stock(CARD, False), [contender], 7).agrees
    # The last of the first steps replays too, both when it is measured and when it is compared.
    assert serve.call_count == (1 + 1 + 7) + (1 + 1)
