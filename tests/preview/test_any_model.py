"""``mmsyncnorm.preview_model``, and how the preview measures and chooses."""

import copy
import inspect
import itertools
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from mmcv.cnn import ConvModule
from mmengine.runner import turn_on_activation_checkpointing
from torch import nn

import mmsyncnorm
from mmsyncnorm.compat.sync_batch_norm import AlwaysSyncBatchNorm
from mmsyncnorm.preview import contenders
from mmsyncnorm.preview.agreement import Agreement
from mmsyncnorm.preview.any_model import workload_of_model
from mmsyncnorm.preview.choice import Preview, choose
from mmsyncnorm.preview.measure import allocated, largest_that_fits, median_and_spread
from mmsyncnorm.preview.report import config_line, describe, python_line
from mmsyncnorm.preview.table import row_of
from mmsyncnorm.preview.trial import Cost, Result, Trial, find_largest_batch, run_trial

CPU = torch.device('cpu')
preview = partial(mmsyncnorm.preview_model, steps=1)


def network():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 3))


def test_the_model_the_inputs_and_the_random_state_are_untouched():
    model, x = network().eval(), torch.randn(4, 3, 9, 9, requires_grad=True)
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with torch.no_grad():
        assert preview(model, x).agrees
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert type(model[1]) is nn.BatchNorm2d and not model.training
    assert x.grad is None and model[0].weight.grad is None
    assert torch.equal(torch.get_rng_state(), random_state)


def test_the_last_line_can_be_run(capsys):
    preview(model := network(), torch.randn(4, 3, 9, 9))
    exec(capsys.readouterr().out.splitlines()[-1].strip())
    assert type(model[1]).__module__.startswith('mmsyncnorm')


@pytest.mark.parametrize('values', list(itertools.product([False, True], repeat=4)))
def test_the_line_does_what_the_hook_does(values):
    options = dict(zip(contenders.HOOK_DEFAULTS, values, strict=True))
    pasted, hooked = network(), network()
    with (
        mock.patch('mmsyncnorm.fuse', autospec=True) as in_the_line,
        mock.patch('mmsyncnorm.openmmlab.hook.fuse', autospec=True) as in_the_hook,
    ):
        exec(python_line(options), {'mmsyncnorm': mmsyncnorm, 'model': pasted})
        mmsyncnorm.FuseNormHook(**options).prepare(hooked)
    found = []
    for model, fuse in ((pasted, in_the_line), (hooked, in_the_hook)):
        call = inspect.signature(fuse).bind(*fuse.call_args.args, **fuse.call_args.kwargs)
        call.apply_defaults()
        assert call.args[0] is model
        found.append((call.args[1:], type(model[1]), model[1].channels_last, model[1].keep_layout))
    assert found[0] == found[1]


def test_the_spread_is_of_the_middle_times():
    assert median_and_spread([2.0]) == (2.0, None)
    assert median_and_spread([1, 9, *[10] * 7, 11, 500]) == pytest.approx((10, 0.2))


def test_stock_in_channels_last_gives_that_layout():
    contenders.stock(CPU, False, channels_last=True).prepare(model := network())
    assert model(torch.randn(2, 3, 9, 9)).is_contiguous(memory_format=torch.channels_last)


def test_a_fused_model_is_compared_with_torchs_layers():
    x = torch.randn(4, 3, 40, 40)
    fused = mmsyncnorm.fuse(mmsyncnorm.convert(network()))
    fused(x).sum().backward()
    plain, again = (preview(model, x).trial for model in (network(), fused))
    assert again.agrees and again.others[0].cost.held < again.stock.cost.held
    assert again.stock.cost.held == plain.stock.cost.held


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.norm = nn.Embedding(9, 8), nn.Sequential(nn.BatchNorm1d(8), nn.ReLU())

    def forward(self, tokens, mask, scale=1.0):
        return {'scores': self.norm(self.words(tokens).mT) * mask * scale}


@pytest.mark.parametrize('as_keywords', [False, True])
def test_inputs_are_arguments_or_keywords_and_the_loss_gets_the_output(as_keywords):
    inputs = {'tokens': torch.randint(9, (4, 6)), 'mask': torch.ones(4, 1, 6), 'scale': 2.0}
    inputs = inputs if as_keywords else tuple(inputs.values())
    result = preview(TwoInputs(), inputs, loss=lambda output: output['scores'].square().mean())
    assert result.agrees and result.fastest.fused == 1


def test_inputs_with_no_common_batch_size_are_used_whole():
    inputs = torch.randint(9, (4, 6)), torch.ones(6)
    assert preview(TwoInputs(), inputs, amp=torch.bfloat16).agrees


def test_the_total_counts_weights_gradients_and_the_optimisers_state():
    model, x = nn.Linear(1000, 1000, bias=False), torch.randn(2, 1000)

    def copies_of_the_weights(optimizer):
        return preview(model, x, optimizer=optimizer).trial.stock.cost.total / 4e6

    plain = partial(torch.optim.SGD, lr=1)
    assert copies_of_the_weights(plain) == pytest.approx(2, abs=0.05)
    assert copies_of_the_weights(partial(plain, momentum=0.9)) == pytest.approx(3, abs=0.05)


def test_every_norm_is_counted_with_its_reason(capsys):
    class FrozenBatchNorm2d(nn.Identity):
        pass

    class Frozen(ConvModule):
        def train(self, mode=True):
            return super().train(False)

    folded = Frozen(4, 4, 1, norm_cfg={'type': 'BN'}, efficient_conv_bn_eval=True)
    model = nn.Sequential(network(), nn.LayerNorm(5), FrozenBatchNorm2d(), folded)
    assert preview(model, torch.randn(4, 3, 9, 9)).agrees
    output = capsys.readouterr().out
    assert 'Norms: 4 found, 2 converted, 1 fused.' in output
    assert (
        "LayerNorm keeps torch's kernel" in output and 'FrozenBatchNorm2d is left alone' in output
    )
    assert 'efficient_conv_bn_eval' in output and 'has not run' not in output


def checkpointed():
    turn_on_activation_checkpointing(model := nn.Sequential(network()), '0')
    return model


@pytest.mark.parametrize(
    'change, error, message',
    [
        ({'model': network}, TypeError, 'takes an nn.Module'),
        ({'model': nn.ReLU()}, ValueError, 'on one device'),
        ({'model': network().requires_grad_(False)}, ValueError, 'frozen'),
        ({'inputs': torch.ones(2, 5, 9, 9)}, ValueError, 'fails on these inputs.*channels'),
        ({'amp': torch.float16}, ValueError, 'torch.bfloat16'),
        ({'model': checkpointed()}, ValueError, 'forward of 0 is replaced'),
        ({'steps': 0}, ValueError, 'above 0'),
        ({'sync': 'yes'}, ValueError, 'True or False'),
        ({'optimizer': torch.optim.SGD(network().parameters(), 1)}, TypeError, 'takes the param'),
    ],
)
def test_bad_input_gets_an_error(change, error, message):
    with pytest.raises(error, match=message):
        preview(**{'model': network(), 'inputs': torch.randn(2, 3, 9, 9), **change})


def test_a_loss_that_rounding_upsets_is_left_out_of_the_comparison():
    def workload(loss):
        return workload_of_model(network(), torch.randn(4, 3, 9, 9), CPU, loss)

    chaotic = workload(lambda y: (1e7 * y).sin().mean())
    for without_loss, verdict in ((None, None), (partial(workload, None), True)):
        each = replace(chaotic, without_loss=without_loss)
        trial = run_trial(each, contenders.stock(CPU, False), [contenders.ours()])
        assert trial.agrees is verdict and trial.is_compared_without_loss == bool(verdict)


def test_a_model_that_cannot_be_channels_last_keeps_its_other_rows(capsys):
    class Flatten(nn.Module):
        def forward(self, x):
            return x.view(len(x), -1)

    result = preview(nn.Sequential(network(), Flatten()), torch.randn(4, 3, 9, 9))
    assert result.agrees and not result.fastest.contender.options['channels_last']
    assert capsys.readouterr().out.count('the model calls view()') == 2


def test_a_model_with_nothing_to_gain_gets_no_line(capsys):
    preview(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)), torch.randn(3, 4))
    assert capsys.readouterr().out.endswith('keep the stock model.\n')


def advice(stock, *others):
    """From made-up figures: seconds, total, whether it agrees, and the hook's options."""

    def result(seconds, total, agrees=True, options=None):
        agreement = Agreement('outputs', torch.float32, 0, 1e-3, [] if agrees else ['y'])
        cost = Cost(1, 1, 1, total, seconds)
        return Result(contenders.ours(**options or {}), cost, None, [agreement], converted=1)

    trial = Trial(result(*stock), [result(*other) for other in others])
    text = describe(Preview(trial, *choose(trial), True, False), config_line)
    return text.rpartition('\n\n')[2].splitlines()


def test_the_advice_is_the_fastest_that_agrees_and_then_the_smallest():
    wrong, fast = (1, 1, False, {'graphs': True}), (5, 90, True, {'recompute': False})
    assert advice((10, 100), (8, 60), wrong, fast) == [
        "Our fastest, at 50% of stock's time and 90% of its total memory:",
        "    default_hooks = dict(fuse=dict(type='mmsyncnorm.FuseNormHook', recompute=False))",
        "Our smallest, at 80% of stock's time and 60% of its total memory:",
        "    default_hooks = dict(fuse=dict(type='mmsyncnorm.FuseNormHook'))",
    ]


def test_a_lead_within_the_noise_does_not_cost_memory():
    title, line = advice((10, 100), (8, 60), (7.9, 90, True, {'recompute': False}))
    assert title.startswith('Our fastest and smallest') and 'recompute' not in line


@pytest.mark.parametrize('total, rest', [(60, 'but ours saves memory'), (99, 'and about as small')])
def test_it_says_when_stock_is_faster(total, rest):
    assert advice((10, 100), (12, total))[0] == f'Stock is faster than every row of ours, {rest}.'


class FitsUpTo(nn.Module):
    """Runs out of memory as a card would, and later with our layer than with torch's."""

    def __init__(self, stock, ours):
        super().__init__()
        self.network, self.limits = network(), (stock, ours)

    def forward(self, x):
        if len(x) > self.limits[type(self.network[1]) is not nn.BatchNorm2d]:
            raise torch.cuda.OutOfMemoryError
        return self.network(x)


def test_a_batch_that_only_ours_fits_is_compared_on_fewer_samples():
    workload = workload_of_model(FitsUpTo(5, 11), torch.randn(8, 3, 9, 9), CPU)
    trial = run_trial(workload, contenders.stock(CPU, False), [contenders.ours()], 1)
    for result in (trial.stock, *trial.others):
        find_largest_batch(workload, result)
    output = describe(Preview(trial, *choose(trial), True, False), config_line)
    assert trial.agrees
    assert row_of(trial.stock, None, 5) == "stock  it does not fit in the GPU's memory"
    assert 'fits is 5 for stock and 11 for ours' in output and 'where stock does not' in output


@pytest.mark.parametrize('limit', [0, 1, 7, 8, 300, 4096, 9999])
def test_the_search_ends_within_3_percent_of_the_largest(limit):
    found = largest_that_fits(lambda size: size <= limit, 8, 4096)
    assert 0.96 * min(limit, 4096) <= found <= min(limit, 4096)


def test_graphs_are_tried_only_on_a_card_and_uncompiled():
    def graphs(device, compile):
        workload = replace(workload_of_model(network(), (), CPU), device=torch.device(device))
        return [each.graphs for each in contenders.hook_variants(workload, {}, False, compile)]

    assert graphs('cuda', None) == [False] * 4 + [True] * 4
    assert not any(graphs('cpu', None) + graphs('cuda', {}))


@pytest.mark.parametrize('sync', [False, True])
def test_on_a_card_stock_synchronises_the_norms_that_ours_does(sync):
    ours = mmsyncnorm.NaiveSyncBatchNorm2d(3, activation='relu')
    model = nn.Sequential(nn.BatchNorm2d(3), nn.SyncBatchNorm(3), ours, nn.InstanceNorm2d(3))
    contenders.stock(torch.device('cuda'), sync).prepare(model)
    found = [any(isinstance(m, AlwaysSyncBatchNorm) for m in part.modules()) for part in model]
    assert found == [sync, True, True, False]


def test_allocated_tells_what_stays_from_the_peak():
    assert allocated(lambda: torch.ones(3000)[:500].clone(), CPU) == (2000, 14000)
