"""What a replay could not repeat stays eager, and the log says why."""

import itertools
import random
import types
from unittest import mock

import numpy as np
import pytest
import torch
from support.backends import needs_gpu
from support.graphs import FIRST_REPLAY, Net, compare, images, one_step, replayed_parts, stage
from support.models import Checkpointed
from torch import nn

from mmsyncnorm import SyncNDConv2d, convert, fuse
from mmsyncnorm.replay import graphed

STRAY = {}


class Head(nn.Module):
    def __init__(self, oddity):
        super().__init__()
        self.body, self.oddity, self.calls = stage(), oddity, 0
        self.helper, self.rng = types.SimpleNamespace(calls=0), random.Random(0)
        self.register_buffer('mean', torch.zeros(()))
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return ODDITIES[self.oddity][0](self, x, self.body(x))


def counts(holder, y):
    holder.calls += 1
    return y * (1 + (holder.calls > 6))


def rebinds_a_buffer(head, x, y):
    head.mean = 0.5 * head.mean + y.detach().mean()
    return y + head.mean


def hooks_a_tensor(head, x, y):
    y.register_hook(lambda dy: dy * random.random())
    return y


def counts_elsewhere(head, x, y):
    STRAY[id(head)] = STRAY.get(id(head), 0) + 1
    return y.roll(STRAY[id(head)], 1)


def clips_its_weight(head, x, y):
    head.scale.data.clamp_(max=0.9)
    return y * head.scale


ODDITIES = {
    'counts': (lambda head, x, y: counts(head, y), 'the attribute calls of head changes'),
    'helper counts': (lambda head, x, y: counts(head.helper, y), 'the attribute helper of head'),
    'rebinds a buffer': (rebinds_a_buffer, 'the attribute _buffers of head changes'),
    'counts elsewhere': (counts_elsewhere, 'its operators or their scalars change'),
    'random': (lambda head, x, y: y * (1 + (random.random() < 0.1)), "it draws from Python's"),
    'numpy': (lambda head, x, y: y * (1 + (np.random.rand() < 0.1)), "it draws from Python's"),
    'own generator': (lambda head, x, y: y * (head.rng.random() < 2), 'the attribute rng of head'),
    'item': (lambda head, x, y: y * 2 if y.sum() > 0 else y, 'the host reads a value'),
    'tolist': (lambda head, x, y: y * (y.sum().tolist() > 0), 'it calls tolist'),
    'mask': (lambda head, x, y: y * y[y > 0].mean(), 'it indexes with a mask'),
    'from the host': (lambda head, x, y: y * y.new_tensor([2.0]), 'from values on the host'),
    'global tensor': (lambda head, x, y: y * STRAY['scale'], 'neither its argument nor its own'),
    'hooks a tensor': (hooks_a_tensor, 'it calls register_hook'),
    'overwrites': (lambda head, x, y: y + x.data.mul_(1), 'it overwrites an argument'),
    'returns its input': (lambda head, x, y: x, 'share memory'),
    'clips its weight': (clips_its_weight, 'it writes a parameter'),
}


@pytest.fixture
def log():
    with mock.patch('mmsyncnorm.replay.replayer.print_log') as spy:
        yield lambda: spy.call_args.args[0]


@needs_gpu
@pytest.mark.parametrize('oddity', ODDITIES)
def test_a_part_that_python_steers_gives_way_to_its_child(oddity, log):
    def step(model, number):
        STRAY['scale'] = torch.full((), float(number), device='cuda')
        return one_step(model, number)

    STRAY.clear()
    assert compare(Net(head=Head(oddity)), step)[-1] == ['backbone', 'head.body']
    assert 'replayed backbone' in log() and 'left the model: ' in log()
    (line,) = [line for line in log().splitlines() if line.startswith('  left head:')]
    assert ODDITIES[oddity][1] in line


class Collects(Net):
    """Its head leaves an auxiliary loss in a list, which is empty between two steps."""

    def forward(self, x, samples):
        y, losses = super().forward(x), self.head.losses or STRAY['losses']
        return y + losses.pop()


def leaves_a_loss(head, x, y):
    (STRAY['losses'] if head.losses is None else head.losses).append(y.square().mean())
    return y


@needs_gpu
@pytest.mark.parametrize(
    'losses, reason',
    [([], 'it changes the attribute losses'), (None, 'it hands out a tensor that is not in its')],
)
def test_an_auxiliary_loss_that_the_parent_collects(monkeypatch, log, losses, reason):
    monkeypatch.setitem(ODDITIES, 'leaves', (leaves_a_loss, None))
    monkeypatch.setitem(STRAY, 'losses', [])
    head = Head('leaves')
    head.losses = losses
    assert compare(Collects(head=head))[-1] == ['backbone', 'head.body']
    assert f'left head: {reason}' in log()


class Attends(nn.Sequential):
    def forward(self, query, key):
        return super().forward(query if query is key else query + key.flip(2))


class AttendsToItself(Net):
    def forward(self, x, samples):
        y = self.backbone(x)
        return self.head(y, y) + self.head(y, y * 1)


@needs_gpu
def test_a_part_that_is_given_one_tensor_twice():
    assert compare(AttendsToItself(head=Attends(*stage())))[-1] == ['backbone', 'head', 'head']


class Jitters(torch.autograd.Function):
    """Its gradient differs from run to run, as that of a kernel with atomics does."""

    @staticmethod
    def forward(ctx, y):
        return y * 1

    @staticmethod
    def backward(ctx, dy):
        return dy * next(STRAY['factors'])


@needs_gpu
def test_the_check_allows_for_what_two_eager_runs_differ_by(monkeypatch):
    monkeypatch.setitem(ODDITIES, 'jitters', (lambda head, x, y: Jitters.apply(y), None))
    monkeypatch.setitem(STRAY, 'factors', itertools.cycle([1, 1.003, 1.006]))
    model = fuse(convert(Net(head=Head('jitters')).cuda()), graphs=True)
    with replayed_parts() as served:
        for number in range(FIRST_REPLAY + 1):
            one_step(model, number)
    assert served == ['backbone', 'head']


@needs_gpu
def test_a_draw_on_the_host_is_not_replayed(monkeypatch, log):
    monkeypatch.setitem(ODDITIES, 'host', (lambda head, x, y: y * torch.rand(()), None))
    assert compare(Net(head=Head('host')))[-1] == ['backbone', 'head.body']
    assert 'rand works on the host' in log()


class WaitsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y):
        return y * 1

    @staticmethod
    def backward(ctx, dy):
        return dy * (dy.sum().item() < 1e9)


@needs_gpu
@pytest.mark.filterwarnings('ignore:called a synchronizing')
def test_a_backward_that_waits_for_the_gpu_is_found_before_its_capture(monkeypatch, log):
    monkeypatch.setitem(ODDITIES, 'waits', (lambda head, x, y: WaitsInBackward.apply(y), None))
    assert compare(Net(head=Head('waits')), steps=10)[-1] == ['backbone', 'head.body']
    assert 'left head: one of its kernels waits for the GPU' in log()


@needs_gpu
@pytest.mark.parametrize('reentrant', [True, False])
def test_a_checkpoint_stays_eager(reentrant, log):
    assert compare(Net(head=Checkpointed(stage(), reentrant)))[-1] == ['backbone']
    assert 'left head: ' in log() and 'left head.inner: it is, or holds, a checkpoint' in log()


@needs_gpu
def test_a_whitening_layer_that_freezes_stays_eager(log):
    layer = SyncNDConv2d(4, 4, 1, freeze=True, freeze_iter=5)
    assert compare(Net(head=layer), tolerance=1e-4)[-1] == ['backbone']
    assert 'left head: the attribute counter of head changes' in log()


@needs_gpu
def test_a_parameter_that_is_read_from_a_list_keeps_its_gradient(monkeypatch, log):
    monkeypatch.setitem(ODDITIES, 'list', (lambda head, x, y: y * head.scales[0], None))
    head = Head('list')
    head.scales = [head.scale]
    assert compare(Net(head=head), steps=10)[-1] == ['backbone', 'head.body']
    assert 'left head: it trains a tensor that it does not read from its parameters' in log()


@needs_gpu
def test_an_attribute_that_the_caller_sets_for_each_call(monkeypatch):
    class Toggles(Net):
        def forward(self, x, samples):
            self.head.calls = 2
            y = super().forward(x)
            self.head.calls = 0
            return y

    monkeypatch.setitem(ODDITIES, 'scaled', (lambda head, x, y: y * head.calls, None))
    assert compare(Toggles(head=Head('scaled')), steps=10)[-1] == ['backbone', 'head.body']


@needs_gpu
@pytest.mark.parametrize('is_read', [False, True])
def test_an_attribute_that_changes_between_a_parts_calls(monkeypatch, is_read):
    class Counts(Net):
        def forward(self, x, samples):
            self.head.helper.calls += 1
            return super().forward(x)

    flow = lambda head, x, y: y * (1 + (head.helper.calls > 6)) if is_read else y  # noqa: E731
    monkeypatch.setitem(ODDITIES, 'flow', (flow, None))
    assert compare(Counts(head=Head('flow')))[-1][1] == ('head.body' if is_read else 'head')
    assert 'helper' not in vars(Head)


@needs_gpu
@pytest.mark.parametrize('method', ['replay_forward', 'replay_backward'])
def test_a_graph_that_differs_from_eager_code_never_serves(method, log):
    real = getattr(graphed.GraphedCall, method)

    def spoilt(self, tensors):
        factor = 1.01 if self.part.path == 'head' else 1
        return [None if each is None else each * factor for each in real(self, tensors)]

    with mock.patch.object(graphed.GraphedCall, method, spoilt):
        served = compare(Net(), steps=10)
    assert 'backbone' in served[-1] and not any('head' in each for each in served)
    assert 'left head: its replay differs from eager code' in log()


@needs_gpu
def test_a_failed_capture_names_the_part_and_the_cure(monkeypatch):
    def fails_in_a_capture(head, x, y):
        return y.view(7) if torch.cuda.is_current_stream_capturing() else y

    monkeypatch.setitem(ODDITIES, 'late', (fails_in_a_capture, None))
    with pytest.raises(RuntimeError, match="'head' could not be captured.*graphs=False"):
        compare(Net(head=Head('late')))
    assert not torch.cuda.is_current_stream_capturing()


@needs_gpu
def test_a_hook_on_all_modules_sees_every_call():
    def step(model, number):
        if number < 6:
            return one_step(model, number)
        with nn.modules.module.register_module_forward_hook(lambda _, __, y: y * 1.1):
            return one_step(model, number)

    assert compare(Net(), step)[5:] == [['backbone', 'head'], [], []]


def test_with_no_card_it_says_so_once_and_runs_eagerly(caplog):
    model = fuse(convert(Net()), graphs=True)
    for _ in range(6):
        model(torch.randn(2, 4, 6, 6)).sum().backward()
    assert caplog.text.count('graphs=True runs eagerly, since the model is not on a CUDA') == 1


@needs_gpu
@pytest.mark.parametrize('compiled', ['', 'head'])
def test_a_compiled_model_is_left_to_the_compiler(compiled, caplog):
    with replayed_parts() as served:
        model, x = fuse(Net().cuda(), graphs=True), images()
        expected = model(x)
        if compiled:
            model = fuse(model, graphs=True)
            model.head = torch.compile(model.head, backend='eager')
        else:
            model = torch.compile(model, backend='eager')
        for _ in range(6):
            torch.testing.assert_close(y := model(x), expected)
            y.sum().backward()
    assert not served and 'compiled' in caplog.text


def test_a_compiled_model_keeps_a_forward_that_was_put_on_the_instance():
    model, x = stage(), torch.randn(2, 4, 6, 6)
    usual = model.forward
    model.forward = lambda x: usual(x) + 1
    expected = model(x)
    compiled = torch.compile(fuse(convert(model), graphs=True), backend='eager')
    torch.testing.assert_close(compiled(x), expected)
