"""Parts of a fused model, its inputs, and the wrappers around it."""

import copy
import gc
import inspect
import weakref
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from benchmarks.resnet import Block, resnet
from support.backends import needs_torchscript, needs_two_gpus
from support.models import Checkpointed, assert_same_training, fused_calls, fused_copy, onnx_output
from support.replicas import data_parallel
from support.truth import error, randomised
from torch import nn

from mmsyncnorm import convert, fuse
from mmsyncnorm.conversion.outcomes import outcomes
from mmsyncnorm.preview.measure import allocated


def blocks(count):
    return randomised(
        nn.Sequential(*(Block([(8, 8, 1, 1)] * 2, nn.Conv2d, nn.BatchNorm2d) for _ in range(count)))
    )


def held_by(function, x):
    outputs = []
    return allocated(lambda: outputs.append(function(x)), x.device)[0]


def fused_norms(model):
    return sum(outcome.fused is not None for outcome in outcomes(model).values())


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone, self.neck = blocks(2), blocks(1)

    def extract_feat(self, x):
        return self.neck(self.backbone(x))

    def forward(self, x):
        return self.extract_feat(x)


@pytest.mark.parametrize('whole_steps', [0, 2])
def test_a_part_that_is_called_by_itself_saves_as_much(whole_steps):
    model, x = Detector(), torch.randn(2, 8, 32, 32)
    fused = fused_copy(model)
    for _ in range(whole_steps):
        assert_same_training(fused, model, x)
    whole = held_by(fused_copy(model), x)
    held = [held_by(fused.extract_feat, x) for _ in range(3)]
    assert max(held) <= whole + 1.1 * x.nbytes < held_by(model, x)
    assert fused_norms(fused) == 6


@pytest.mark.parametrize('failure', [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize('steps_before', [0, 2])
def test_a_forward_that_fails_between_a_norm_and_its_activation(failure, steps_before):
    class Fails(nn.Module):
        fails = False

        def forward(self, x):
            if self.fails:
                raise failure
            return x

    model, x = nn.Sequential(nn.BatchNorm2d(4), Fails(), nn.ReLU()), torch.randn(3, 4, 5, 5)
    fused = fused_copy(model)
    for each in (model, fused):
        for _ in range(steps_before):
            each(x)
        each[1].fails = True
        with pytest.raises(failure):
            each(x)
        each[1].fails = False
    for _ in range(2):
        assert_same_training(fused, model, x)


@pytest.mark.parametrize('whole', [False, True])
def test_every_norm_fuses_under_checkpoints_that_are_not_reentrant(whole):
    model, x = blocks(3), torch.randn(2, 8, 4, 4, requires_grad=True)
    if whole:
        stock, fused = Checkpointed(model, False), Checkpointed(fused_copy(model), False)
    else:
        stock = nn.Sequential(*(Checkpointed(block, False) for block in model))
        fused = fused_copy(stock)
    for _ in range(3):
        assert_same_training(fused, stock, x, compare_buffers=False)
    assert fused_norms(fused) == 6


class Labelled(torch.Tensor):
    """Hands its label on, as MONAI's ``MetaTensor`` does its metadata."""

    seen = set()  # MONAI keeps them too.

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        cls.seen.add(function)
        result = super().__torch_function__(function, types, args, kwargs)
        labels = [vars(a)['label'] for a in args if isinstance(a, cls) and 'label' in vars(a)]
        if labels and isinstance(result, cls):
            result.label = labels[0]
        return result


def test_a_tensor_subclass_saves_as_much_and_keeps_its_class_and_attributes():
    model, x = blocks(3), torch.randn(2, 8, 32, 32)
    labelled, fused = x.as_subclass(Labelled), fused_copy(model)
    labelled.label = 'scan 7'
    plain = held_by(fused_copy(model), x)
    for _ in range(3):
        assert held_by(copy.deepcopy(fused), labelled) <= 1.02 * plain
        assert_same_training(fused, model, labelled)
    y = fused(labelled)
    assert (type(y), y.label, fused_norms(fused)) == (Labelled, 'scan 7', 6)
    assert held_by(fused, labelled) <= 1.02 * plain


def test_monais_dynunet_saves_as_much_on_a_meta_tensor():
    monai = pytest.importorskip('monai')
    model = monai.networks.nets.DynUNet(2, 1, 2, [3] * 3, [1, 2, 2], [2, 2], filters=[8] * 3)
    x = torch.randn(2, 1, 64, 64)
    scan = monai.data.MetaTensor(x, affine=2 * torch.eye(4), meta={'patient': 7})
    on_plain, on_scans = (fused_copy(model, norm='fusedIN2d') for _ in range(2))
    for _ in range(3):
        assert held_by(on_scans, scan) <= 1.02 * held_by(on_plain, x) < 0.7 * held_by(model, x)
        assert_same_training(on_scans, model, scan)
    y, expected = on_scans(scan), model(scan)
    assert type(y) is type(expected) and y.meta['patient'] == 7 and y.affine.equal(expected.affine)


def test_replicas_fuse_and_are_not_kept():
    fused, x = fused_copy(blocks(1)), torch.randn(4, 8, 4, 4)
    replicas = []
    fused[0].register_forward_pre_hook(lambda replica, _: replicas.append(weakref.ref(replica)))
    for _ in range(3):
        data_parallel(fused, x.split(2))
    gc.collect()
    assert fused_norms(fused) == 2 and len(replicas) == 6 and not any(r() for r in replicas)


def test_a_fused_model_is_freed_without_the_garbage_collector():
    fused, x = fused_copy(resnet(18)[:6]), torch.randn(2, 3, 16, 16)
    for _ in range(2):
        fused(x).sum().backward()
    weight = weakref.ref(fused[0].weight)
    gc.disable()
    try:
        del fused
        assert weight() is None
    finally:
        gc.enable()


def test_a_compiled_part_stays_compiled():
    runs = []

    def backend(graph, _):
        return lambda *inputs: runs.append(1) or graph(*inputs)

    class Mixed(nn.Sequential):
        def forward(self, x):
            return wave(super().forward(x))

    wave = torch.compile(lambda x: x.sin() * 2, backend=backend)
    fused, x = fused_copy(Mixed(blocks(1))), torch.randn(2, 8, 4, 4)
    assert fused_calls(fused, x) == ['relu', 'add relu'] and len(runs) == 1


@pytest.mark.skipif(torch.__version__ < '2.7', reason='export needs torch 2.7')
@pytest.mark.parametrize('side', [1, 6])
@pytest.mark.parametrize('prepare', [convert, lambda model: fuse(convert(model))])
def test_an_export_has_nothing_between_a_convolution_and_its_norm(prepare, side):
    """Quantisers fold only that pattern."""
    model = prepare(nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU())).eval()
    graph = torch.export.export(model, (torch.randn(2, 4, side, side),)).graph
    (norm,) = [node for node in graph.nodes if 'batch_norm' in str(node.target)]
    assert 'conv' in str(norm.args[0].target)


@needs_two_gpus
def test_torchs_data_parallel_trains_each_replica_fused():
    model, x = blocks(2).cuda(), torch.randn(4, 8, 4, 4).cuda()
    fused = fused_copy(model)
    for _ in range(2):
        assert_same_training(nn.DataParallel(fused), nn.DataParallel(model), x)
    assert fused_norms(fused) == 4


def test_an_output_can_go_to_another_process():
    fused = fused_copy(blocks(2))
    fused[0].register_forward_hook(lambda _, __, y: ForkingPickler.dumps(y.detach()) and None)
    stock, x = blocks(2), torch.randn(2, 8, 4, 4)
    stock.load_state_dict(fused.state_dict())
    for _ in range(2):
        assert_same_training(fused, stock, x)


def test_norms_fuse_under_save_on_cpu():
    model, x = blocks(2), torch.randn(2, 8, 4, 4)
    fused = fused_copy(model)
    with torch.autograd.graph.save_on_cpu():
        assert_same_training(fused, model, x)
    assert fused_norms(fused) == 4


def exported(strict):
    if torch.__version__ < '2.7':
        pytest.skip('export needs torch 2.7')
    return lambda model, x: torch.export.export(model, (x,), strict=strict).module()


def traced_by_torchscript():
    if needs_torchscript.args[0]:
        pytest.skip('no TorchScript in this torch')
    return torch.jit.trace


TRACERS = {
    'export': lambda: exported(False),
    'strict export': lambda: exported(True),
    'fx': lambda: lambda model, _: torch.fx.symbolic_trace(model),
    'compile': lambda: lambda model, _: torch.compile(model, backend='eager', fullgraph=True),
    'jit': traced_by_torchscript,
}


@pytest.mark.parametrize('graphs', [False, True])
@pytest.mark.parametrize('tracer', TRACERS)
def test_a_fused_model_can_be_traced_and_stays_fused(tracer, graphs):
    model, x = nn.Sequential(blocks(1), nn.LayerNorm(4)).eval(), torch.randn(2, 8, 4, 4)
    fused = fuse(convert(copy.deepcopy(model)), graphs=graphs)
    torch.compiler.reset()
    assert error(TRACERS[tracer]()(fused, x)(x + 1), model(x + 1)) < 1e-5
    assert error(fused(x), model(x)) < 1e-5 and fused_norms(fused) == 2
    assert inspect.getfullargspec(fused.forward).args == ['input']


def test_a_fused_model_exports_to_onnx(tmp_path):
    model, x = blocks(1).eval(), torch.randn(2, 8, 4, 4)
    assert error(onnx_output(fused_copy(model), x, tmp_path / 'model.onnx'), model(x)) < 1e-5
