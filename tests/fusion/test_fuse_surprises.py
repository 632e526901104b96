"""A fused model computes what the unfused one does, also when it stops doing what it did."""

import collections
import copy
import io
import random
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from benchmarks.resnet import Block
from support.models import fused_calls, fused_copy
from support.truth import error, randomised
from torch import nn
from torch.utils.checkpoint import checkpoint

from mmsyncnorm import NaiveSyncBatchNorm2d, SyncND, fuse
from mmsyncnorm.conversion.outcomes import outcomes
from mmsyncnorm.functional import AllReduce


class Case(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, 1, bias=False), NaiveSyncBatchNorm2d(4)
        self.act, self.head = nn.ReLU(), nn.Conv2d(4, 4, 1)
        self.step, self.helper, self.memory = (
            0,
            types.SimpleNamespace(calls=0),
            collections.deque(maxlen=2),
        )

    def before_step(self, number):
        self.step = number


class ModeSwitchedAroundTheCall(Case):
    def forward(self, x):
        y = self.norm.eval()(self.conv(x))
        self.norm.train()
        return self.head(self.act(y))


class BorrowedWeight(Case):
    def forward(self, x):
        return self.act(
            torch.func.functional_call(self.norm, {'weight': self.head.bias}, (self.conv(x),))
        )


class BuffersReadBeforeTheActivation(Case):
    def forward(self, x):
        y = self.norm(self.conv(x))
        return self.head(self.act(y + x * self.norm.running_var.clone().view(4, 1, 1)))


class OutputDropped(Case):
    def forward(self, x):
        y = self.norm(self.conv(x))
        return self.head(x if random.random() < 0.5 else self.act(y + x))


class OutputUsedTwiceFromStepTwo(Case):
    def forward(self, x):
        y = self.norm(self.conv(x))
        return self.head(self.act(y) + y if self.step >= 2 else self.act(y))


class Binarised(Case):
    def forward(self, x):
        y = self.norm(self.conv(x))
        y.data = y.data.sign()
        return self.head(y)


class ClampedThroughData(Case):
    def forward(self, x):
        y = self.act(self.norm(self.conv(x)))
        y.data.clamp_(max=1)
        return self.head(y)


class SideEffects(Case):
    def forward(self, x):
        self.helper.calls += 1
        return (
            self.head(self.act(self.norm(self.conv(x))))
            * self.helper.calls
            * float(np.random.rand())
        )


class KeepsFeatures(Case):
    def forward(self, x):
        y = self.act(self.norm(self.conv(x)))
        self.memory.append(y.detach())
        return self.head(y + sum(self.memory))


class ChoosesByClass(Case):
    def __init__(self):
        super().__init__()
        self.stage = nn.Sequential(self.conv, self.norm, self.act)

    def forward(self, x):
        return self.stage(x) + x if type(self.stage) is nn.Sequential else self.stage(x)


class ResidualInAnotherLayout(Case):
    def forward(self, x):
        y = self.norm(self.conv(x).contiguous(memory_format=torch.channels_last))
        return self.act(x + y).view(x.size(0), -1)


class MaskedThroughData(Case):
    def forward(self, x):
        y = self.act(self.norm(self.conv(x)))
        y.data[:, 0] = 0
        return self.head(y)


class TakesAGradientInside(Case):
    def forward(self, x):
        y = self.head(self.act(self.norm(self.conv(x))))
        return y + torch.func.grad(lambda t: t.sin().sum())(x.detach())


class InsideACheckpoint(Case):
    def forward(self, x):
        def inner(t):
            return F.gelu(self.head(self.act(self.norm(self.conv(t)))))

        return checkpoint(inner, x, use_reentrant=False)


class ConsumerInsideACheckpoint(Case):
    def forward(self, x):
        y = self.act(self.norm(self.conv(x)))
        return self.act(self.norm(checkpoint(self.counted, y, use_reentrant=False)))

    def counted(self, y):
        self.helper.calls += 1
        return self.head(y)

    def extra(self):
        return torch.tensor(self.helper.calls)


class AsksForAGradient(Case):
    def forward(self, x):
        y = self.norm(self.conv(x))
        z = self.act(y)
        return z + torch.autograd.grad(z.sum(), y, retain_graph=True)[0] if self.step else z


class WritesWithoutGradientsFromStepTwo(Case):
    def forward(self, x):
        y = self.norm(self.conv(x))
        with torch.no_grad():
            y.mul_(2) if self.step == 2 else None
            z = y.sin()
        y = F.leaky_relu(y, inplace=self.step % 2 == 1)
        with torch.no_grad():
            y.add_(z) if self.step == 4 else None
        return self.head(y)


class WritesBeforeAnActivationInPlace(Case):
    def forward(self, x):
        y = self.norm(self.conv(x))
        with torch.no_grad():
            y.mul_(2) if self.step >= 2 else None
        return self.head(F.silu(y, inplace=True))


class CompiledActivation(Case):
    def forward(self, x):
        y = self.norm(self.conv(x))
        return self.head(compiled_relu(y) if self.step % 4 in (0, 3) else self.act(y))


def compiled_relu(y):
    return torch.compile(lambda y: y.relu() * 2, backend='aot_eager')(y)


def history(make, recompute=None, steps=6):
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    model, seen = make(), []
    if recompute is not None:
        fuse(model, recompute)
    for number in range(steps):
        model.before_step(number)
        model.zero_grad()
        generator = torch.Generator().manual_seed(number)
        x = torch.randn(3, 4, 5, 5, generator=generator, requires_grad=True)
        y = model(x * 1)
        assert type(y) is torch.Tensor
        y.backward(torch.randn(y.shape, generator=generator))
        seen += [y.detach(), x.grad, *(p.grad for p in model.parameters())]
        seen += [buffer.clone() for buffer in model.buffers()]
        if hasattr(model, 'extra'):
            seen.append(model.extra().detach())
    return seen


def assert_same_history(make):
    expected = history(make)
    for recompute in (False, True):
        torch.testing.assert_close(history(make, recompute), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize('case', Case.__subclasses__(), ids=lambda case: case.__name__)
def test_unusual_models(case):
    assert_same_history(case)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


def saved_and_loaded(y):
    file = io.BytesIO()
    torch.save(y, file)
    file.seek(0)
    return torch.load(file, weights_only=True).detach()


def without_gradients(y):
    with torch.no_grad():
        return y * 1


SURPRISES = {
    'arithmetic': lambda y: y.exp(),
    'in a list': lambda y: torch.stack([y, y]).sum(0),
    'by keyword': lambda y: torch.mul(input=y, other=2),
    'numpy': lambda y: torch.from_numpy(y.detach().numpy().copy()),
    'printed': lambda y: torch.tensor(len(repr(y).split('grad_fn')[0]) > 99),
    'saved': saved_and_loaded,
    'overwritten': lambda y: y.mul_(2) * 1,
    'no gradients': without_gradients,
    'checkpointed': lambda y: checkpoint(torch.sin, y * 1, use_reentrant=False),
    'another norm': lambda y: NaiveSyncBatchNorm2d(4)(y * 1),
    'a custom function': Doubled.apply,
}
ACTIVATIONS = {
    'relu': F.relu,
    'relu_': torch.relu_,
    'silu': F.silu,
    'swish': lambda z: z * z.sigmoid(),
}


class Surprising(nn.Module):
    """From step 2 on, it also uses one of the tensors on the way to the activation."""

    def __init__(self, surprise, activation, place):
        super().__init__()
        self.conv, self.head = nn.Conv2d(4, 4, 1, bias=False), nn.Conv2d(4, 4, 1)
        self.norm = randomised(NaiveSyncBatchNorm2d(4))
        self.surprise, self.activation = SURPRISES[surprise], ACTIVATIONS[activation]
        self.place, self.step = place, 0

    def before_step(self, number):
        self.step = number

    def forward(self, x):
        found = []

        def look(place, tensor):
            if self.step >= 2 and self.place == place:
                found.append(self.surprise(tensor))

        z = plain = self.norm(self.conv(x))
        look('plain', plain), look('before the add', plain)
        if 'plain' not in self.place:
            z = plain + x
            look('after the add', plain), look('the sum', z)
        y = self.activation(z)
        look('plain, at last', plain), look('at last', plain), look('the sum, at last', z)
        return self.head(y) + sum(found)


@pytest.mark.parametrize(
    'place',
    [
        'plain',
        'before the add',
        'after the add',
        'the sum',
        'plain, at last',
        'at last',
        'the sum, at last',
    ],
)
@pytest.mark.parametrize('surprise', SURPRISES)
def test_a_use_that_begins_later(surprise, place):
    for activation in ACTIVATIONS:
        if surprise == 'overwritten' and 'at last' in place and activation != 'relu':
            continue  # torch's own backward refuses that.
        assert_same_history(lambda a=activation: Surprising(surprise, a, place))


@pytest.mark.parametrize('victim', ['input', 'residual', 'its data'])
@pytest.mark.parametrize('start', [0, 2])
def test_an_operand_overwritten_before_the_activation(victim, start):
    class Overwrites(Surprising):
        def forward(self, x):
            h, x = self.conv(x).detach(), x * 1
            z = self.norm.eval().requires_grad_(False)(h) + x
            if self.step >= start:
                {'input': h, 'residual': x, 'its data': x.data}[victim].mul_(2)
            return F.relu(z)

    assert_same_history(lambda: Overwrites('numpy', 'relu', ''))


def test_a_hook_removed_between_a_checkpoints_forward_and_its_backward():
    model = randomised(Block([(4, 4, 1, 1)] * 2, nn.Conv2d, nn.BatchNorm2d))
    x, found = torch.randn(3, 4, 5, 5, requires_grad=True), []
    for each in (model, fused_copy(model)):
        each(x).sum().backward()
        hook = each.norms[0].register_forward_hook(lambda *_: None)
        y = checkpoint(each, x, use_reentrant=False)
        hook.remove()
        found.append(torch.autograd.grad(y.sin().sum(), x)[0])
    assert error(*found) < 1e-5


def test_inference_mode_fuses():
    model = nn.Sequential(nn.BatchNorm2d(4), nn.ReLU()).eval()
    fused, x = fused_copy(model), torch.randn(3, 4, 5, 5)
    with torch.inference_mode():
        assert fused_calls(fused, x) == ['relu'] and error(fused(x), model(x)) < 1e-6


class TwoBranches(nn.Module):
    """A block with a downsample, in which one rank may do something of its own."""

    def __init__(self, between):
        super().__init__()
        self.block = Block([(4, 4, 1, 1), (4, 8, 1, 1)], nn.Conv2d, NaiveSyncBatchNorm2d)
        self.tail, self.spare = NaiveSyncBatchNorm2d(8), NaiveSyncBatchNorm2d(8)
        self.whitening, self.between, self.oddity = SyncND(8, block=2, n_iter=2), between, None

    def forward(self, x):
        y = self.block(x)
        spare = self.spare(y)
        if self.oddity != 'drops an output':
            F.relu(spare + y)
        out = self.tail(y)
        other = self.whitening(y) if self.between == 'whitening' else y * 1
        other = AllReduce.apply(other.sum(0)) + other if self.between == 'sum' else other
        z = F.relu(out + other)
        return z + (0 * out if self.oddity == 'uses an output twice' else 0)


def train_with_an_odd_rank(rank, model, xs, oddity, start):
    found = []
    for fuses in (False, True):
        own = copy.deepcopy(model)
        if fuses and not (rank and oddity == 'is not fused'):
            fuse(own)
        for step in range(4):
            if rank and step == start:
                own.oddity = oddity
                if oddity.startswith('hooks'):
                    hooked = own.get_submodule(oddity.split()[1])
                    hooked.register_forward_hook(lambda _, __, y: y.sum() is None or None)
            x = xs[rank].clone().requires_grad_()
            own(x).sin().sum().backward()
        found.append(torch.cat([x.grad.flatten(), *(b.flatten() for b in own.buffers())]))
    return error(*found), outcomes(own)['block.downsample.1'].fused


@pytest.mark.parametrize('between', [None, 'whitening', 'sum'])
@pytest.mark.parametrize('start', [0, 2])
def test_ranks_exchange_in_the_unfused_order_whatever_one_of_them_does(ranks, between, start):
    model, xs = randomised(TwoBranches(between)), torch.randn(5, 4, 5, 5).split([2, 3])
    names = 'block.norms.1', 'block.downsample.1', 'block.downsample', 'block.relu', 'tail'
    hooks = [f'hooks {name}' for name in names]
    for oddity in ('is not fused', 'drops an output', 'uses an output twice', *hooks):
        (first, fused), (second, _) = ranks(2).run(train_with_an_odd_rank, model, xs, oddity, start)
        assert max(first, second) < 1e-4 and fused == 'add + relu', oddity
