"""Checkpointing, exporters, torch.func, meta tensors, CUDA graphs and streams."""

import copy
import os

import pytest
import torch
from support import backends
from support.families import FAMILIES, SYNCHRONISED, make, one_of_each
from support.models import Checkpointed, assert_same_training, flat, onnx_output
from support.synchronised import (
    replay_a_graph,
)
from support.truth import channels_last, error
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from mmsyncnorm import (
    FusedBatchNorm2d,
    FusedInstanceNorm2d,
    InPlaceABN,
    NaiveSyncBatchNorm1d,
    NaiveSyncBatchNorm2d,
    convert,
    fuse,
)

X = torch.randn(3, 4, 6, 7, generator=torch.Generator().manual_seed(1))
LAYOUTS = {'channels-first': X, 'channels-last': channels_last(X)}


def compare_checkpointed(rank, families, reentrant):
    torch.manual_seed(0)
    model = one_of_each(families)
    ours = Checkpointed(copy.deepcopy(model), reentrant)
    assert_same_training(ours, model, X[rank:].clone().requires_grad_())


@pytest.mark.parametrize('reentrant', [True, False])
def test_checkpointing_moves_the_buffers_once(ranks, reentrant):
    compare_checkpointed(0, list(FAMILIES), reentrant)
    ranks(2).run(compare_checkpointed, list(SYNCHRONISED), reentrant)


def test_offloading_saved_tensors():
    model = one_of_each()
    ours, x = copy.deepcopy(model), X.contiguous(memory_format=torch.channels_last)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().contiguous(), lambda t: t):
        ours(x).sum().backward()
    model(x).sum().backward()
    assert error(*(flat(p.grad for p in each.parameters()) for each in (ours, model))) < 1e-5


@pytest.mark.parametrize('dynamic', [False, True])
def test_compiling_with_graph_breaks_allowed(dynamic):
    """Unlike test_compile.py, this runs on every torch."""
    torch._dynamo.reset()
    model = one_of_each()
    eager, compiled = (
        copy.deepcopy(model),
        torch.compile(model, backend='aot_eager', dynamic=dynamic),
    )
    for x in (X, X[1:, :, 1:]):
        assert_same_training(compiled, eager, x.clone().requires_grad_())


@pytest.mark.parametrize('change', [convert, lambda model: fuse(convert(model))])
def test_local_layers_give_one_graph_on_every_torch(change):
    torch._dynamo.reset()
    norms = nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.InstanceNorm2d(4, affine=True)
    stock = nn.Sequential(*(layer for norm in norms for layer in (norm, nn.SiLU())))
    ours = torch.compile(change(copy.deepcopy(stock)), fullgraph=True, backend='aot_eager')
    assert_same_training(ours, stock, X.clone().requires_grad_())


def compiled_with_other_ranks(rank):
    torch._dynamo.reset()
    torch.manual_seed(0)
    model = one_of_each(['naive', 'in-place']).append(convert(OwnBatchNorm(4), sync=True))
    eager, compiled = copy.deepcopy(model), torch.compile(model, backend='aot_eager')
    assert_same_training(compiled, eager, X[rank:].clone().requires_grad_())


class OwnBatchNorm(FusedBatchNorm2d):
    pass


def test_compiling_synchronised_layers_on_every_torch(ranks):
    ranks(2).run(compiled_with_other_ranks)


def step_with_a_compiled_backward(rank, families):
    torch._dynamo.reset()
    torch.manual_seed(0)
    block = nn.Sequential(NaiveSyncBatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 1))
    model, graphs = one_of_each(families).append(fuse(block)), []
    eager = copy.deepcopy(model)

    @torch.compile(backend=lambda graph, inputs: graphs.append(graph.code) or graph)
    def differentiate(loss):
        loss.backward()

    for _ in range(2):  # The second step takes the shorter way.
        differentiate(model(X[rank:]).sin().sum())
        eager(X[rank:]).sin().sum().backward()
    assert not graphs
    assert error(*(flat(p.grad for p in each.parameters()) for each in (model, eager))) < 1e-6


def test_a_compiled_step_leaves_an_eager_backward_alone(ranks):
    """mmengine compiles all of train_step, and past its limits the compiler leaves layers eager."""
    step_with_a_compiled_backward(0, list(FAMILIES))
    ranks(2).run(step_with_a_compiled_backward, list(SYNCHRONISED))


@pytest.fixture
def trained():
    model = one_of_each()
    model(X)
    return model.eval()


@backends.needs_torchscript
def test_jit_trace_records_standard_operators(trained):
    traced = torch.jit.trace(trained, X)
    assert 'mmsyncnorm::' not in str(traced.inlined_graph)
    assert error(traced(X + 1), trained(X + 1)) < 1e-5


def test_make_fx_records_standard_operators(trained):
    graph = make_fx(trained)(X)
    assert 'mmsyncnorm' not in graph.code and error(graph(X + 1), trained(X + 1)) < 1e-5


@pytest.mark.skipif(not hasattr(torch.compiler, 'is_exporting'), reason='needs torch 2.7')
@pytest.mark.parametrize('strict', [True, False])
def test_export_records_standard_operators(trained, strict):
    program = torch.export.export(trained, (X,), strict=strict)
    assert not [node for node in program.graph.nodes if 'mmsyncnorm' in str(node.target)]
    assert error(program.module()(X + 1), trained(X + 1)) < 1e-5


def test_onnx(trained, tmp_path):
    assert error(onnx_output(trained, X, tmp_path / 'model.onnx'), trained(X)) < 1e-5


@pytest.mark.parametrize('family', FAMILIES)
@pytest.mark.parametrize('training', [True, False])
def test_meta_tensors(family, training):
    with torch.device('meta'):
        layer, x = FAMILIES[family]().train(training), torch.empty(X.shape, requires_grad=True)
    layer(x).sum().backward()
    assert x.grad.is_meta and x.grad.shape == X.shape


def test_fake_tensors():
    model = one_of_each()
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True) as mode:
        assert model.eval()(mode.from_tensor(X)).shape == X.shape


# Where torch.func can run torch's own layer: when no buffer moves. Its group norm cannot be mapped
# in channels-last.
STATELESS = {
    **{name: lambda name=name: make(name).eval() for name in FAMILIES if name != 'group'},
    'untracked': lambda: NaiveSyncBatchNorm2d(4, track_running_stats=False, activation='elu'),
    'untracked in-place': lambda: InPlaceABN(4, track_running_stats=False),
    'untracked instance': lambda: FusedInstanceNorm2d(4, affine=True),
}


@pytest.mark.parametrize('name', STATELESS)
@pytest.mark.parametrize('layout', LAYOUTS)
def test_torch_func_and_forward_mode(name, layout):
    layer, x, tangent = STATELESS[name](), LAYOUTS[layout], torch.randn_like(X)

    def loss(x):
        return layer(x).sin().sum()

    leaf = x.clone().requires_grad_()
    (expected,) = torch.autograd.grad(loss(leaf), leaf)
    assert error(torch.func.grad(loss)(x), expected) < 1e-4
    pair = x.new_empty_strided((2, *x.shape), (x.numel(), *x.stride()))
    pair.copy_(torch.stack([tangent, x]))
    assert error(torch.func.vmap(layer)(pair)[1], layer(x)) < 1e-5
    assert error(torch.func.jvp(loss, (x,), (tangent,))[1], (expected * tangent).sum()) < 1e-3
    with forward_ad.dual_level():
        slope = forward_ad.unpack_dual(loss(forward_ad.make_dual(x, tangent))).tangent
    assert error(slope, (expected * tangent).sum()) < 1e-3


@pytest.mark.parametrize('family', FAMILIES)
@pytest.mark.parametrize('layout', LAYOUTS)
@pytest.mark.parametrize('training', [True, False])
def test_batched_gradients(family, layout, training):
    x, gradients = LAYOUTS[layout].clone().requires_grad_(), torch.randn(2, *X.shape)
    y = make(family).train(training)(x)

    def gradient(dy, **options):
        return torch.autograd.grad(y, x, dy, retain_graph=True, **options)[0]

    for both in (gradient(gradients, is_grads_batched=True), torch.vmap(gradient)(gradients)):
        assert error(both[1], gradient(gradients[1])) < 1e-5


@pytest.mark.parametrize('family', [name for name in FAMILIES if name != 'deconv'])
@pytest.mark.parametrize('layout', LAYOUTS)
def test_the_output_and_a_differentiable_gradient_keep_the_layout(family, layout):
    x = LAYOUTS[layout].clone().requires_grad_()
    y = make(family)(x)
    (dx,) = torch.autograd.grad(y, x, torch.randn_like(x), create_graph=True)
    assert y.stride() == dx.stride() == x.stride() and dx.dtype == x.dtype


def differentiate_across_ranks(rank):
    return torch.func.grad(lambda x: NaiveSyncBatchNorm2d(4)(x).sum())(X)


def test_torch_func_across_ranks_is_refused_not_local(ranks):
    for outcome in ranks(2).attempt(differentiate_across_ranks):
        assert 'cannot follow statistics across ranks' in outcome.message


def test_a_tensor_subclass_with_memory_stays_on_the_kernels(caplog):
    class Image(torch.Tensor):
        pass

    y = make('naive')(X.as_subclass(Image))
    assert type(y) is Image and torch.equal(y, make('naive')(X)) and not caplog.text


def free_bytes(device):
    if device == 'cuda':
        return torch.cuda.mem_get_info()[0]
    return os.sysconf('SC_PHYS_PAGES') * os.sysconf('SC_PAGE_SIZE')


IS_HUGE = [backends.needs_gpu, backends.needs_real_gpu('this size takes minutes on a CPU')]


@pytest.mark.slow
@pytest.mark.parametrize('device', ['cpu', pytest.param('cuda', marks=IS_HUGE)])
def test_more_than_two_to_the_31_elements(device):
    if free_bytes(device) < 20e9:
        pytest.skip('needs 20 GB')
    block = torch.randn(2**12, 1, 16, dtype=torch.bfloat16, device=device)
    x = block.repeat(2**15 + 8, 1, 1)
    x[-len(block) :] += 8  # Past 2^31, where a 32-bit offset would wrap.
    parts, counts = torch.stack([block, x[-len(block) :]]).double(), [2**15 + 7, 1]
    weights = torch.tensor(counts, device=device).view(2, 1, 1, 1) / sum(counts) / block.numel()
    centred = parts - (parts * weights).sum()
    expected = centred / ((centred**2 * weights).sum() + 1e-5).sqrt()
    layer = NaiveSyncBatchNorm1d(1).to(device)
    y = layer(x.requires_grad_())
    assert (
        error(y[: len(block)], expected[0]) < 6e-3 and error(y[-len(block) :], expected[1]) < 6e-3
    )
    dy = y.detach().zero_()
    dy[-1] = 1
    dx, dweight = torch.autograd.grad(y, (x, layer.weight), dy)
    assert error(dweight, expected[1, -1].sum().view(1)) < 1e-5
    assert error(dx[-1], (expected / centred)[1, -1]) < 6e-3


@backends.needs_gpu
def test_a_cuda_graph_alone_and_with_an_empty_rank(ranks):
    replay_a_graph(0, list(FAMILIES))
    ranks(2, 'gpu').run(replay_a_graph, list(SYNCHRONISED))


@backends.needs_gpu
@pytest.mark.parametrize('index', [0, 1])
def test_a_side_stream_and_a_device_that_is_not_current(index):
    if index >= torch.cuda.device_count():
        pytest.skip('needs two CUDA devices')
    device, model = torch.device('cuda', index), one_of_each(['naive', 'in-place', 'instance'])
    ours = copy.deepcopy(model).to(device)
    torch.cuda.synchronize(device)
    with torch.cuda.stream(torch.cuda.Stream(device)), torch.cuda.device(0):
        x = torch.zeros(X.shape, device=device)
        source = X.to(device)
        with torch.cuda.device(device):
            torch.cuda._sleep(10**8)  # A kernel on another stream would read the zeros.
        y = ours(x.copy_(source))
        y.sum().backward()
        model(X).sum().backward()
        assert error(*(flat(p.grad for p in each.parameters()) for each in (ours, model))) < 1e-4
