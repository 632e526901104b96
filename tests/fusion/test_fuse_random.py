"""Seeded random forwards, fused, against torch's own layers. PROPERTY_CASES sets how many."""

import copy
import random

import pytest
import torch
from support.models import flat, fused_calls, fused_copy
from support.random_forward import LATE_CHANGES, RandomForward
from support.truth import CASES, randomised

from mmsyncnorm.fusion import recipes


def history(model, x):
    """Ends where torch refuses a backward, as it does for some writes in place."""
    model.take_a_class_of_its_own()
    for step in range(6):
        torch.manual_seed(step)
        model.step = step
        for start, change in model.changes:
            if start == step:
                LATE_CHANGES[change](model)
        model.zero_grad()
        y = model(x.detach().requires_grad_())
        y.sin().sum().backward()
        gradients = [p.grad for p in model.parameters() if p.grad is not None]
        with torch.no_grad():
            again = model(x)
        yield [y, flat(gradients), flat(model.buffers()), again, torch.rand(1)]


@pytest.mark.filterwarnings('ignore:To copy construct', 'ignore:Using a non-full backward hook')
def test_random_forwards(monkeypatch):
    compared = fused_norms = 0
    for seed in range(CASES * 2):
        draw = random.Random(seed)
        torch.manual_seed(seed)
        model, x = randomised(RandomForward(draw), seed).double(), torch.randn(2, 3, 4, 4).double()
        for norm in model.norms:
            norm.train(draw.random() < 0.7).requires_grad_(draw.random() < 0.7)
        # A write through `.data` that begins later is found only by a comparison.
        period = 1 if '.data' in model.source else 100
        monkeypatch.setattr(recipes, 'STEPS_BETWEEN_COMPARISONS', period)
        fused = fused_copy(model, draw.random() < 0.7)
        try:
            expected = list(history(copy.deepcopy(model), x))
        except RuntimeError as refusal:
            assert 'inplace' in str(refusal) or 'backward hooks' in str(refusal)
            continue
        try:
            torch.testing.assert_close(list(history(fused, x)), expected, rtol=1e-8, atol=1e-8)
        except (AssertionError, RuntimeError) as mismatch:
            pytest.fail(f'Seed {seed}: {mismatch}\n{model.source}\n{model.changes}')
        compared += 1
        fused_norms += len(fused_calls(fused_copy(model), x))
    assert compared > CASES and fused_norms > CASES / 2
