"""What a fused model holds for backward, from its first step on."""

import copy
import gc
import sys

import pytest
import torch
from benchmarks.resnet import Block, resnet
from mmcv.cnn import Swish
from support import backends
from support.models import assert_same_training, fused_copy
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from mmsyncnorm import FusedBatchNorm2d
from mmsyncnorm.fusion import recompute
from mmsyncnorm.preview.measure import allocated

X = torch.randn(4, 8, 32, 32, generator=torch.Generator().manual_seed(0))


def tensors_held(model, steps=3):
    """Return, for each step, how many tensors like X are alive after the loss is made."""
    counts = []
    for _ in range(steps):
        losses = []
        held, _ = allocated(lambda losses=losses: losses.append(model(X).sum()), X.device)
        losses[0].backward()
        counts.append(round(held / X.nbytes))
    return counts


class Untraceable(nn.Sequential):
    def forward(self, x):
        return super().forward(x)


def convolution():
    return nn.Conv2d(8, 8, 1, bias=False)


@pytest.mark.parametrize(
    'activation, for_each_norm',
    [
        *((act, 1) for act in (nn.ReLU(), nn.ReLU6(True), nn.SiLU(True), nn.GELU(), Swish())),
        *((act, 1) for act in (nn.Identity(), nn.Mish(), nn.Mish(True), nn.Hardtanh(inplace=True))),
        (nn.PReLU(), 2),  # It is not made again, so the next convolution keeps its result.
    ],
    ids=str,
)
@pytest.mark.parametrize('is_traced', [True, False])
def test_a_norms_output_is_not_held(activation, for_each_norm, is_traced):
    if isinstance(activation, Swish) and not is_traced:
        for_each_norm = 3  # Nor are its sigmoid and its product.
    stages = [(nn.BatchNorm2d(8), copy.deepcopy(activation), convolution()) for _ in range(3)]
    kind = nn.Sequential if is_traced else Untraceable
    model = kind(convolution(), *(layer for stage in stages for layer in stage))
    fused = fused_copy(model)
    assert set(tensors_held(fused)) == {3 * for_each_norm}
    model.load_state_dict(fused.state_dict())
    assert_same_training(fused, model, X)


def test_pooling_and_convolutions_that_no_norm_follows():
    stem = convolution(), nn.BatchNorm2d(8), nn.ReLU(), nn.AvgPool2d(3, 1, 1), nn.Flatten()
    assert set(tensors_held(fused_copy(nn.Sequential(*stem)))) == {1}


@pytest.mark.parametrize('activation', ['none', 'relu'])
def test_a_frozen_norm_keeps_no_input_and_runs_no_reduction(activation):
    layer = FusedBatchNorm2d(8, activation=activation).eval().requires_grad_(False)
    x = X.clone().requires_grad_() * 1
    y, memory = layer(x), StorageWeakRef(x.untyped_storage())
    del x
    assert memory.expired()
    with backends.spy_on('gradients') as both, backends.spy_on('grad_sums') as reduction:
        y.mul_(2).sum().backward()
    assert not both.called and not reduction.called


def test_a_frozen_stage_holds_nothing_but_its_output():
    blocks = [Block([(8, 8, 1, 1)] * 2, nn.Conv2d, nn.BatchNorm2d) for _ in range(3)]
    for block in blocks[:2]:
        block.eval().requires_grad_(False)
    # The last block's input, its two norms' inputs, and the output, which the loss does not save.
    assert set(tensors_held(fused_copy(nn.Sequential(*blocks)))) <= {3, 4}


def test_the_graph_holds_nothing_after_its_backward():
    fused, losses = fused_copy(resnet(18)[:7]), []
    x = torch.randn(2, 3, 64, 64)
    for parameter in fused.parameters():
        parameter.grad = torch.zeros_like(parameter)

    def step():
        losses.append(fused(x).sum())
        losses[-1].backward()

    assert all(allocated(step, x.device)[0] < x.nbytes for _ in range(3))


def test_a_long_chain_is_remade_once_and_nothing_outlives_its_graph():
    blocks = 3 * recompute.LONGEST_CHAIN
    model = nn.Sequential(
        *(Block([(64, 64, 1, 1)] * 2, nn.Conv2d, nn.BatchNorm2d) for _ in range(blocks))
    )
    fused, x = fused_copy(model), torch.randn(2, 64, 3, 3)
    fused(x).sum().backward()
    loss = fused(x).sum()
    with backends.spy_on('repeat') as spy:
        loss.backward()
    assert 2 * blocks - 3 <= spy.call_count < 2 * blocks
    inputs = []
    fused[5].convs[0].register_forward_hook(
        lambda *args: inputs.append(StorageWeakRef(args[2].untyped_storage()))
    )
    gc.disable()
    try:
        fused(x)
        assert inputs[0].expired()
    finally:
        gc.enable()


@pytest.mark.slow
@pytest.mark.parametrize('frozen_layers, most_peak', [(0, 0.64), (7, 0.7)])
def test_resnet50_holds_less_and_peaks_lower_from_the_first_step(frozen_layers, most_peak):
    model, x = resnet(50), torch.randn(8, 3, 224, 224)
    model[:frozen_layers].eval().requires_grad_(False)
    held, peaks = [], []
    for each in (model, *[fused_copy(model)] * 2):
        for parameter in each.parameters():
            parameter.grad = torch.zeros_like(parameter)
        peaks.append(allocated(lambda each=each: each(x).sum().backward(), x.device)[1])
        held.append(allocated(lambda each=each: each(x), x.device)[0])
    assert max(held[1:]) <= 0.6 * held[0] and max(peaks[1:]) <= most_peak * peaks[0]


def test_a_recurrence_of_adds_is_remade_in_short_chains():
    class Recurs(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = convolution(), nn.BatchNorm2d(8)

        def forward(self, x):
            kept = x * self.conv.weight.mean()
            state, total = self.norm(self.conv(kept)), 0
            for _ in range(sys.getrecursionlimit() // 2):
                state = (state + kept).relu()
                total = total + self.norm(self.conv(state)).sin().mean()
            return total

    model = Recurs().double()
    assert_same_training(fused_copy(model), model, X[:2, :, :2, :2].double())
