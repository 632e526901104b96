"""torch.compile gives one graph of plain operators, holds no more than for stock, and is exact."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from benchmarks.compiled import compiled as compiled_suite
from benchmarks.measure import Settings
from benchmarks.resnet import Block
from support import backends
from support.families import FAMILIES, SYNCHRONISED, make, one_of_each
from support.models import Checkpointed, assert_same_training, fused_copy
from support.truth import channels_last, error, randomised
from torch import nn
from torch.utils.checkpoint import checkpoint

from mmsyncnorm import NaiveSyncBatchNorm2d, SyncNDConv2d, convert, functional

pytestmark = pytest.mark.skipif(torch.__version__ < '2.5', reason='one graph needs torch 2.5')
WHITENING = ['whitening', 'deconv']
ON_KERNELS = [name for name in FAMILIES if name not in WHITENING]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compare(model, inputs, **options):
    """Recompiling is an error, unless inductor meets a convolution, as it would a plain one."""
    convolves = any(isinstance(layer, torch.nn.Conv2d) for layer in model.modules())
    may_recompile = convolves and options.get('backend', 'inductor') == 'inductor'
    eager, compiled = copy.deepcopy(model), torch.compile(model, fullgraph=True, **options)
    for index, x in enumerate(inputs):
        with torch._dynamo.config.patch(error_on_recompile=index > 0 and not may_recompile):
            assert_same_training(compiled, eager, x.requires_grad_())


@pytest.mark.parametrize('training', [True, False])
@pytest.mark.parametrize('family', FAMILIES)
def test_each_family_in_one_graph(family, training):
    inputs = [channels_last(torch.randn(3, 4, 7, 9)) for _ in range(2)]
    compare(make(family).train(training), inputs, backend='aot_eager')


def test_layers_that_are_alone_give_only_torchs_operators():
    (graph,) = torch._dynamo.explain(one_of_each(ON_KERNELS))(torch.randn(3, 4, 7, 9)).graphs
    assert 'mmsyncnorm' not in graph.code


@pytest.mark.parametrize('dtype', [torch.float32, torch.bfloat16])
@pytest.mark.parametrize('family', ['naive', 'instance', 'group'])
def test_a_named_layer_keeps_the_inputs_type_and_layout(family, dtype):
    x = channels_last(torch.randn(3, 4, 7, 9, dtype=dtype))
    y = torch.compile(make(family), fullgraph=True, backend='aot_eager')(x)
    assert (y.dtype, y.stride()) == (dtype, x.stride())


@pytest.mark.parametrize('momentum', [0.1, None])
def test_an_overflow_and_an_empty_batch_leave_the_running_statistics(momentum):
    layer, x = NaiveSyncBatchNorm2d(2, momentum=momentum), torch.randn(3, 2, 4, 4)
    compiled = torch.compile(layer, fullgraph=True, backend='aot_eager')
    x[0, 0, 0, 0] = torch.inf
    compiled(x[:0]), compiled(x)
    assert (layer.running_mean[0], layer.running_var[0]) == (0, 1)
    assert error(layer.running_mean[1], x[:, 1].mean() * (momentum or 1 / 2)) < 1e-5


def held_and_reductions(model, x):
    """What inductor's partition keeps for backward, and how often it reduces a whole tensor."""
    from torch._inductor.compile_fx import compile_fx

    held, reductions = {}, []

    def without_code(graph, *_, **__):
        nodes = [n for n in graph.graph.nodes if str(n.target).startswith(('aten.sum', 'aten.var'))]
        reductions.extend(node for node in nodes if node.args[0].meta['val'].dim() == 4)
        return torch._functorch.aot_autograd.make_boxed_func(graph.forward)

    def hold(tensor):
        held[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    torch.compiler.reset()
    backend = partial(compile_fx, inner_compile=without_code)
    with (
        torch._inductor.config.patch(force_disable_caches=True),
        torch.autograd.graph.saved_tensors_hooks(hold, lambda tensor: tensor),
    ):
        torch.compile(model, fullgraph=True, backend=backend)(x).sum().backward()
    return sum(held.values()), len(reductions)


def stock_and_converted(rank, norm, sync):
    block = Block([(4, 8, 3, 1), (8, 8, 3, 1)], nn.Conv2d, norm)
    block.relu = nn.SiLU()  # Its input is what an opaque norm would make the compiler keep.
    stock, x = nn.Sequential(block, nn.Conv2d(8, 1, 1)), torch.randn(2, 4, 24, 24)
    ours = convert(copy.deepcopy(stock), sync=sync)
    return [held_and_reductions(model, x) for model in (stock, ours)]


@pytest.mark.slow
@pytest.mark.parametrize('norm', [nn.BatchNorm2d, partial(nn.GroupNorm, 2), nn.InstanceNorm2d])
def test_a_converted_model_holds_and_reduces_as_stock_does(norm):
    stock, ours = stock_and_converted(0, norm, sync=False)
    assert ours == stock and all(stock)


@pytest.mark.slow
def test_a_synchronised_model_holds_only_a_few_more_vectors(ranks):
    for stock, ours in ranks(2).run(stock_and_converted, nn.BatchNorm2d, True):
        assert ours[0] - stock[0] <= 3 * 3 * 8 * 4 and 0 < ours[1] <= stock[1]


RUNS_TRITON = [backends.needs_gpu, backends.needs_real_gpu("it runs Triton's machine code")]


@pytest.mark.slow
@pytest.mark.parametrize('device', ['cpu', pytest.param('cuda', marks=RUNS_TRITON)])
@pytest.mark.parametrize('families', [ON_KERNELS, WHITENING], ids=['kernels', 'whitening'])
def test_inductor_with_changing_shapes(families, device):
    inputs = [torch.randn(shape, device=device) for shape in [(3, 4, 7, 9), (5, 4, 11, 8)]]
    compare(one_of_each(families).to(device), inputs, dynamic=True)


@backends.needs_gpu
def test_one_graph_on_a_card_without_inductor():
    x = torch.randn(3, 4, 7, 9, device='cuda')
    compare(one_of_each(ON_KERNELS).cuda(), [x], backend='aot_eager')


def test_every_family_with_changing_shapes():
    inputs = [torch.randn(shape) for shape in [(3, 4, 7, 9), (5, 4, 11, 8)]]
    compare(one_of_each(), inputs, backend='aot_eager', dynamic=True)


@pytest.mark.parametrize('arrange', [torch.clone, channels_last])
def test_every_family_under_a_default_device(arrange):
    with torch.device('cpu'):
        compare(one_of_each(), [arrange(torch.randn(3, 4, 7, 9))], backend='aot_eager')


def test_a_compiled_torch_func_gradient():
    layer, x = make('naive').eval(), torch.randn(3, 4, 5, 5)
    gradient = torch.func.grad(lambda x: layer(x).sin().sum())
    assert error(torch.compile(gradient, backend='aot_eager')(x), gradient(x)) < 1e-5


def test_freezing_needs_no_second_graph():
    layer = SyncNDConv2d(4, 2, 1, freeze=True, freeze_iter=1, n_iter=2)
    compare(layer, torch.randn(11, 3, 4, 7, 7).unbind(), backend='aot_eager')
    assert layer.counter == 11


def test_a_fused_model():
    model = fused_copy(
        randomised(Block([(4, 8, 1, 1), (8, 8, 1, 1)], torch.nn.Conv2d, torch.nn.BatchNorm2d))
    )
    compare(model, [torch.randn(3, 4, 5, 5)], backend='aot_eager')


def test_the_functions():
    def flow(x, weight, mean, variance):
        x = functional.inplace_abn_sync(x, weight, None, mean, variance)[0]
        return functional.instance_norm(x, weight, weight, None, None, True, 0.1, 1e-5)

    x, weight = torch.randn(3, 4, 5), torch.randn(4)
    ours, theirs = torch.ones(2, 4), torch.ones(2, 4)
    compiled = torch.compile(flow, fullgraph=True, backend='aot_eager')
    buffers = [tensor.clone() for tensor in ours]
    assert error(compiled(x, weight, *buffers), flow(x, weight, *theirs)) < 1e-6
    assert error(torch.stack(buffers), theirs) < 1e-6 and not torch.equal(ours, theirs)


class PartlyCheckpointed(torch.nn.Sequential):
    def forward(self, x):
        return checkpoint(self[0], F.softplus(x), use_reentrant=False)


def compiled_on_a_rank(rank, families, backend):
    torch.compiler.reset()
    torch.manual_seed(0)
    model = one_of_each(families)
    torch.manual_seed(rank)
    inputs = [torch.randn(shape) for shape in [(2 + rank, 4, 7, 9), (5, 4, 8 + 2 * rank, 11)]]
    compare(model, inputs, dynamic=True, backend=backend)
    return [buffer.tolist() for buffer in model.buffers()]


@pytest.mark.slow
@pytest.mark.parametrize(
    'families',
    [[f for f in ON_KERNELS if f in SYNCHRONISED], WHITENING],
    ids=['kernels', 'whitening'],
)
def test_two_ranks_with_different_shapes(ranks, families):
    first, second = ranks(2).run(compiled_on_a_rank, families, 'inductor')
    assert first == second


def shard_on_a_rank(rank, layer, xs, dys, compiled_ranks, is_ordered):
    torch.compiler.reset()
    x, model = xs[rank], layer
    if rank in compiled_ranks:
        model = torch.compile(layer, fullgraph=True, backend='aot_eager')
    with mock.patch('mmsyncnorm.core.compiled.can_order_operators', lambda: is_ordered):
        y = model(x)
    y.backward(dys[rank])
    gradients = [x.grad, torch.stack([layer.weight.grad, layer.bias.grad])]
    return y.detach(), *gradients, torch.stack([layer.running_mean, layer.running_var])


@pytest.mark.parametrize(
    'sizes, dtype, mean, compiled_ranks, is_ordered',
    [
        ((1, 4), torch.float32, 10, (0, 1), True),
        ((5, 0), torch.float32, 0, (0, 1), True),
        ((5, 0), torch.float32, 0, (0, 1), False),
        ((2, 3), torch.float32, 0, (1,), True),
        ((2, 3), torch.bfloat16, 3, (0, 1), True),
        ((2, 3), torch.float64, 1000, (0, 1), False),
    ],
    ids=['uneven', 'empty', 'empty and unordered', 'one rank eager', 'bfloat16', 'float64'],
)
def test_ranks_equal_one_big_batch(ranks, sizes, dtype, mean, compiled_ranks, is_ordered):
    x, dy = torch.randn(2, 5, 4, 6, 7)
    x, dy = (x + mean + torch.arange(5).view(5, 1, 1, 1)).to(dtype), dy.to(dtype)
    layer = randomised(NaiveSyncBatchNorm2d(4)).to(torch.promote_types(dtype, torch.float32))
    truth, whole = nn.BatchNorm2d(4).double(), x.double().detach().requires_grad_()
    truth.load_state_dict(layer.state_dict())
    expected = shard_on_a_rank(0, truth, [whole], [dy.double()], (), False)
    xs = [shard.clone().requires_grad_() for shard in x.split(sizes)]
    found = ranks(2).run(shard_on_a_rank, layer, xs, dy.split(sizes), compiled_ranks, is_ordered)
    ys, dxs, gradients, buffers = zip(*found)
    most = {torch.float32: 1e-5, torch.bfloat16: 6e-3, torch.float64: 1e-9}[dtype]
    assert torch.equal(*buffers)
    for ours, theirs in zip((torch.cat(ys), torch.cat(dxs), sum(gradients), buffers[0]), expected):
        assert error(ours, theirs) < most


def test_a_rank_whose_input_needs_no_gradient_still_joins_backward(ranks):
    layer, (x, dy) = NaiveSyncBatchNorm2d(4), torch.randn(2, 4, 4, 3, 3)
    whole = x.double().requires_grad_()
    nn.BatchNorm2d(4).double()(whole).backward(dy.double())
    xs = x[:2].clone().requires_grad_(), x[2:].clone()
    first, _ = ranks(2).run(shard_on_a_rank, layer, xs, dy.split(2), (0, 1), False)
    assert error(first[1], whole.grad[:2]) < 1e-5


def in_other_groups(rank, x):
    torch.compiler.reset()
    layer, world = NaiveSyncBatchNorm2d(4), dist.group.WORLD
    compiled = torch.compile(layer, fullgraph=True, backend='aot_eager')
    dist.group.WORLD = None  # As before init_process_group.
    try:
        before = compiled(x[rank])
    finally:
        dist.group.WORLD = world
    shared = compiled(x[rank])
    layer.process_group = [dist.new_group([each]) for each in range(2)][rank]
    return before.detach(), shared.detach(), compiled(x[rank]).detach()


def test_a_graph_follows_the_process_group(ranks):
    x, truth = torch.randn(2, 3, 4, 5, 5), nn.BatchNorm2d(4).double()
    before, shared, alone = map(torch.cat, zip(*ranks(2).run(in_other_groups, x)))
    assert error(shared, truth(x.flatten(0, 1).double())) < 1e-5
    for found in (before, alone):
        assert error(found, torch.cat([truth(shard.double()) for shard in x])) < 1e-5


def split_by_ddp(rank, family):
    """DDP cuts the graph after each megabyte of parameters."""
    torch.compiler.reset()
    torch.manual_seed(0)
    model = one_of_each([family])
    for _ in range(2):
        model.extend([nn.Conv2d(4, 4, 131, padding=65), *one_of_each([family])])
    ours, eager = (
        nn.parallel.DistributedDataParallel(each, bucket_cap_mb=1)
        for each in (model, copy.deepcopy(model))
    )
    before = torch._dynamo.utils.counters['aot_autograd']['total']
    x = torch.randn(2 + rank, 4, 3, 3) + rank
    assert_same_training(torch.compile(ours, backend='aot_eager'), eager, x.requires_grad_())
    return torch._dynamo.utils.counters['aot_autograd']['total'] - before


@pytest.mark.parametrize('family', ['naive', 'whitening'])
def test_a_graph_that_ddp_splits(ranks, family):
    assert min(ranks(2).run(split_by_ddp, family)) > 1


def checkpointed_on_a_rank(rank, families):
    torch.compiler.reset()
    model = PartlyCheckpointed(one_of_each(families))
    compare(model, [torch.randn(2 + rank, 4, 5, 5)], backend='aot_eager')


def test_checkpointing_inside_a_graph(ranks):
    checkpointed_on_a_rank(0, ['whitening'])
    ranks(2).run(checkpointed_on_a_rank, ['in-place', 'whitening'])


@pytest.mark.parametrize('is_inside', [True, False])
def test_under_a_checkpoint_a_compiled_layer_that_is_alone_moves_its_buffers_as_torchs(is_inside):
    def compiled(layer):
        if is_inside:
            return torch.compile(PartlyCheckpointed(layer), fullgraph=True, backend='aot_eager')
        return Checkpointed(torch.compile(nn.Sequential(layer), backend='aot_eager'), True)

    stock, x = randomised(nn.BatchNorm2d(4)), torch.randn(3, 4, 5, 5, requires_grad=True)
    assert_same_training(compiled(convert(copy.deepcopy(stock))), compiled(stock), x)


@pytest.mark.parametrize('reentrant', [True, False])
def test_checkpointing_around_a_graph_moves_the_whitening_and_its_freezing_schedule_once(reentrant):
    model = one_of_each(['whitening'])
    model.append(SyncNDConv2d(4, 2, 1, freeze=True, freeze_iter=1, n_iter=2))
    eager, compiled = copy.deepcopy(model), torch.compile(model, backend='aot_eager')
    ours = Checkpointed(compiled, reentrant)
    for x in torch.randn(2, 3, 4, 7, 7):
        assert_same_training(ours, eager, x.requires_grad_())
    assert model[-1].counter == 2


@pytest.mark.parametrize('form', ['', 'ordered_'])
def test_opcheck_of_the_exchanges(form):
    sums = torch.tensor([1, 2, 30, 40, 5, 5], dtype=torch.float64)
    state = torch.ones(2), None, torch.zeros(2), torch.ones(2), torch.tensor(0)
    forward = getattr(torch.ops.mmsyncnorm, f'{form}exchange_moments')
    torch.library.opcheck(forward, (sums, *state, 0, torch.float16, 1e-5, 0.1, False))
    backward = getattr(torch.ops.mmsyncnorm, f'{form}exchange_grad_sums')
    torch.library.opcheck(backward, (sums, state[0], 0))


@pytest.mark.parametrize('name', ['whiten', 'ordered_whiten'])
def test_opcheck_of_the_whitening(name):
    x, anchor = torch.randn(3, 2, 6, 6, requires_grad=True), torch.randn(2, requires_grad=True)
    settings = 0, 1, 8, [2, 2], [1, 1], [1, 0], [1, 2], 1e-5, 3, torch.float32
    forward = getattr(torch.ops.mmsyncnorm, name)
    torch.library.opcheck(forward, (x, anchor, *settings))
    mean, matrix, *saved = (tensor.detach() for tensor in forward(x, anchor, *settings))
    backward = getattr(torch.ops.mmsyncnorm, f'{name}_backward')
    torch.library.opcheck(backward, (mean, matrix, x.detach(), None, *saved, *settings))


@pytest.mark.slow
def test_the_benchmark_finds_the_same_memory_for_compiled_stock_and_ours():
    (case,) = compiled_suite(Settings(torch.device('cpu'), 0, 1, quick=True))
    _, held = case()
    assert held.bytes['ours compiled'] == held.bytes['torch.compile'] > 0
