"""Seeded random forwards, with graphs and without. PROPERTY_CASES sets how many."""

import random

import pytest
import torch
from support.backends import needs_gpu
from support.graphs import compare
from support.random_forward import RandomForward
from support.truth import CASES, randomised


def step(model, number, device='cuda'):
    y = model(x := torch.randn(2, 3, 4, 4).to(device).requires_grad_())
    y.sin().mean().backward()
    return y if x.grad is None else y + x.grad


@needs_gpu
@pytest.mark.filterwarnings('ignore:To copy construct')
def test_random_forwards():
    replayed = 0
    for seed in range(CASES // 4):
        draw = random.Random(seed)
        torch.manual_seed(seed)
        model = randomised(RandomForward(draw), seed)
        model.step = 9  # All its lines run from the start.
        for norm in model.norms:
            norm.train(draw.random() < 0.7).requires_grad_(draw.random() < 0.7)
        try:
            step(model, 0, 'cpu')
        except RuntimeError as refusal:
            assert 'inplace' in str(refusal)
            continue
        try:
            replayed += compare(model, step, 7, 1e-4)[-1] == ['']
        except (AssertionError, RuntimeError) as failure:
            pytest.fail(f'Seed {seed}: {failure}')
    assert replayed > CASES / 10
