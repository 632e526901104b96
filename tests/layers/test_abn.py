"""The in-place layers: right gradients whatever the weights and the model do, in less memory."""

import copy
import io
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from benchmarks.models import STACK_NORMS, stack
from mmcv.cnn import ConvModule, build_norm_layer
from mmengine.runner.checkpoint import get_state_dict, weights_to_cpu
from support import backends
from support.truth import (
    ACTIVATIONS,
    KERNEL_TYPES,
    assert_matches,
    channels_last,
    check_step,
    error,
    expected_step,
    joined,
    randomised,
    results,
    step,
    torch_twin,
)
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

import mmsyncnorm
from mmsyncnorm import ABN, InPlaceABN, InPlaceABNSync, functional
from mmsyncnorm.compat.tensors import lazy_clone
from mmsyncnorm.core import inversion
from mmsyncnorm.preview.measure import allocated


def saves_output(layer, x):
    y = layer(x.detach().requires_grad_())
    (saved,) = [t for t in y.grad_fn.saved_tensors if t is not None and t.shape == x.shape]
    assert torch.equal(saved, y) != torch.equal(saved, x)
    return torch.equal(saved, y)


@pytest.mark.parametrize('activation', ACTIVATIONS)
@pytest.mark.parametrize('dtype', KERNEL_TYPES)
def test_every_activation_and_rank(every_backend, activation, dtype):
    for shape in [(90, 16), (5, 8, 33), (3, 8, 8, 6), (2, 5, 3, 4, 5)]:
        for arrange, training in ((torch.clone, True), (channels_last, True), (torch.clone, False)):
            x = arrange(torch.randn(shape) + training).to(every_backend, dtype)
            layer = randomised(InPlaceABN(shape[1], activation=activation)).to(every_backend)
            check_step(layer.train(training), x)
            invertible = bool(lazy_clone and training and activation in ('none', 'leaky_relu'))
            assert saves_output(layer, x) == invertible


@pytest.mark.parametrize('dtype', KERNEL_TYPES)
@pytest.mark.parametrize(
    'weight, bias', [(-1, 1), (0, 1), (0, 0), (1e-6, 1), (1e-6, 0), (1, 1.9), (1, 30), (1, -1e3)]
)
def test_any_weight_and_bias(device, dtype, weight, bias):
    layer = InPlaceABN(32, activation='leaky_relu' if bias else 'none').to(device)
    with torch.no_grad():
        layer.weight[1:], layer.bias[1:] = weight, bias
    check_step(layer, torch.randn(4, 32, 8, 8).to(device, dtype))


@backends.needs_copy_on_write
@pytest.mark.parametrize('dtype', [torch.float16, torch.bfloat16])
def test_the_weights_gradient_errs_only_by_the_outputs_rounding(device, dtype):
    """Equal inputs round alike, so with a mean in dy their errors add up and do not cancel."""
    layer = randomised(InPlaceABN(32, activation='identity')).to(device)
    x, dy = ((torch.randn(4, 32, 128, 128) + mean).to(device, dtype) for mean in (10, 0.5))
    expected, found = expected_step(layer, x, dy), step(layer, x, dy)
    xhat = (found['y'].double() - layer.bias[:, None, None]) / layer.weight[:, None, None]
    assert error(found['dweight'], (dy * xhat).sum((0, 2, 3))) <= 1e-4
    stray = found['dweight'].cpu() - expected['dweight']
    assert stray.norm() <= 3e-4 * expected['dbias'].norm()


def test_an_input_that_hardly_varies_is_kept(device):
    layer = randomised(InPlaceABN(16)).to(device)
    check_step(layer, (torch.randn(4, 16, 8, 8) * 1e-5).to(device, torch.bfloat16))


@backends.needs_copy_on_write
def test_the_weights_are_checked_at_every_step_and_the_log_says_so_once(caplog):
    layer, x = InPlaceABN(4), torch.randn(20, 4)
    assert saves_output(layer, x) and not caplog.text
    layer.weight.data[2] = 0
    assert not saves_output(layer, x) and not saves_output(layer, x)
    assert caplog.text.count('keeps its input') == 1
    layer.weight.data[2] = -1
    assert saves_output(layer, x)


@pytest.fixture
def as_on_a_gpu():
    """Counts the waits that a GPU would have."""
    real = inversion._judge_all
    with (
        mock.patch.object(inversion, 'reading_is_free', lambda _: False),
        mock.patch.object(inversion, '_judge_all', wraps=real) as waits,
    ):
        yield waits


JUMPS = {
    'a weight to 0': lambda layer: layer.weight.data[1].zero_(),
    'a bias to 100': lambda layer: layer.bias.data[2].fill_(100),
    'a new weight': lambda layer: setattr(layer, 'weight', nn.Parameter(torch.full([4], 1e-5))),
    'a checkpoint': lambda layer: layer.load_state_dict({'bias': torch.full([4], 99.0)}, False),
}


@backends.needs_copy_on_write
@pytest.mark.parametrize('jump', JUMPS)
@pytest.mark.parametrize('runs_backward', [True, False])
def test_a_gpu_judges_the_parameters_before_the_step_that_uses_them(
    as_on_a_gpu, jump, runs_backward
):
    layers, x = [randomised(InPlaceABN(4)) for _ in range(3)], torch.randn(8, 4, 6, 6).bfloat16()
    for _ in range(2):
        for layer in layers:
            assert saves_output(layer, x)
        if runs_backward:
            check_step(layers[0], x)
    JUMPS[jump](layers[1])
    assert [saves_output(layer, x) for layer in layers] == [True, False, True]
    check_step(layers[1], x)


@backends.needs_copy_on_write
def test_a_gpu_waits_once_a_step_for_all_layers(as_on_a_gpu):
    model, x = stack(InPlaceABN, 4), torch.randn(2, 4, 6, 6)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    for expected in (8, 1, 1):  # At first, each layer has to hear how much its input varies.
        as_on_a_gpu.reset_mock()
        model(x).sum().backward()
        optimizer.step()
        assert as_on_a_gpu.call_count == expected


@backends.needs_copy_on_write
def test_a_gpu_keeps_an_input_that_hardly_varies(as_on_a_gpu):
    layer = randomised(InPlaceABN(16))
    for _ in range(2):
        check_step(layer, (torch.randn(4, 16, 8, 8) * 1e-5).bfloat16())


def test_running_statistics_are_never_inverted(device):
    layer = InPlaceABN(16).to(device).eval()
    nn.init.ones_(layer.bias)
    check_step(layer, (torch.randn(8, 16, 8, 8) * 0.01).to(device, torch.bfloat16))


USES = {
    'in-place ReLU': lambda norm, x: norm(x).relu_(),
    'in-place add': lambda norm, x: norm(x).add_(x),
    'input read again': lambda norm, x: norm(x) * x,
    'output saved, then changed': lambda norm, x: (y := norm(x)).sum() + y.mul_(2).sin(),
}


@pytest.mark.parametrize('use', USES)
def test_whatever_the_model_does_afterwards(device, use):
    layer, x = randomised(InPlaceABN(4)).to(device), torch.randn(3, 4, 5, 5, device=device)
    twin, dy = torch_twin(layer, 4), torch.randn_like(x)
    wide = x.cpu().double().requires_grad_()
    y = USES[use](nn.Sequential(twin, nn.LeakyReLU()), wide * 1)
    expected = results(twin, y, {'dx': wide}, dy.cpu().double())
    x.requires_grad_()
    assert_matches(results(layer, USES[use](layer, x * 1), {'dx': x}, dy), expected, 1e-5)


@pytest.mark.parametrize('training', [True, False])
def test_second_derivatives_from_the_output(training):
    layer = randomised(InPlaceABN(2, slope=0.2)).double().train(training)
    inputs = torch.randn(3, 2, 4, dtype=torch.float64, requires_grad=True), layer.weight, layer.bias
    assert torch.autograd.gradgradcheck(lambda x, *_: layer(x), inputs)


@backends.needs_copy_on_write
@pytest.mark.parametrize('name', [backends.BEST_CPU, backends.GPU])
@pytest.mark.parametrize('arrange', [torch.clone, channels_last])
def test_a_stack_holds_at_least_45_percent_less(name, arrange):
    with backends.use(name) as device:
        x = arrange(torch.randn(4, 16, 32, 32, device=device))
        ours, theirs = (stack(norm, 16).to(device) for norm in STACK_NORMS['inplaceABN'])
        ours(x), theirs(x)
        assert (
            allocated(lambda: ours(x), device)[0] < 0.55 * allocated(lambda: theirs(x), device)[0]
        )


def test_arguments():
    assert InPlaceABN(4, slope=0.2).activation_param == InPlaceABN(4, activation_param=0.2).slope
    assert InPlaceABNSync(4, 1e-5, 0.1, True, True, 'elu', 0.5, None).group is None
    with pytest.raises(ValueError, match='name one thing'):
        InPlaceABN(4, slope=0.2, activation_param=0.1)
    block = ConvModule(3, 4, 1, norm_cfg={'type': 'inplaceABNSync'})
    assert 'bn.running_var' in block.state_dict() and block.conv.bias is None


def test_a_config_names_the_activation_and_python_has_inplace_abns():
    for name, kind in (('inplaceABN', InPlaceABN), ('inplaceABNSync', InPlaceABNSync)):
        key, layer = build_norm_layer({'type': name}, 4)
        assert key == 'bn' and isinstance(layer, kind) and isinstance(layer, _BatchNorm)
        assert not layer.has_activation and kind(4).activation == 'leaky_relu'
        assert (
            not isinstance(kind(4), _BatchNorm) and build_norm_layer({'type': kind}, 4)[0] == 'bn'
        )
        with pytest.raises(ValueError, match="Add activation='leaky_relu'"):
            build_norm_layer({'type': name, 'slope': 0.2}, 4)


@pytest.mark.parametrize('kind', [InPlaceABN, InPlaceABNSync])
def test_the_order_of_arguments_before_inplace_abn_1_1_is_refused(kind):
    with pytest.raises(TypeError, match="got 'identity'. Pass activation"):
        kind(3, 1e-5, 0.1, True, 'identity')


def test_the_functions_parameter_by_position_and_by_either_name():
    x, nothing = torch.randn(6, 4), (None,) * 4
    expected = F.batch_norm(x.double(), None, None, training=True)
    for function in (functional.inplace_abn, functional.inplace_abn_sync):
        for alpha, arguments, keywords in [
            (0.5, [0.5], {}),
            (0.5, [], {'activation_param': 0.5}),
            (0.5, [], {'slope': 0.5}),
            (1.0, [], {}),
        ]:
            y = function(x, *nothing, True, 0.1, 1e-5, 'elu', *arguments, **keywords)[0]
            assert error(y, F.elu(expected, alpha)) < 1e-5


def in_groups_of_ones_own(rank, xs):
    group = [dist.new_group(ranks) for ranks in ([0, 1], [2])][rank // 2]
    arguments = xs[rank], None, None, None, None, True, 0.1, 1e-5, 'identity', 0.01
    layer = InPlaceABNSync(4, activation='identity')
    layer.set_group(group)
    return [
        functional.inplace_abn_sync(*arguments, group)[0],
        functional.inplace_abn_sync(*arguments, group=group)[0],
        layer(xs[rank]).detach(),
    ]


def test_a_group_is_honoured_wherever_inplace_abn_has_it(ranks):
    x = torch.randn(9, 4) + torch.arange(9)[:, None]
    expected = torch.cat([F.batch_norm(part, None, None, training=True) for part in x.split(6)])
    for found in zip(*ranks(3).run(in_groups_of_ones_own, x.split(3))):
        assert error(torch.cat(found), expected) < 1e-5


def call_function(function, layer, x, dy, **options):
    x = x.clone().requires_grad_()
    before = x.detach().clone()
    state = layer.weight, layer.bias, layer.running_mean, layer.running_var
    y, mean, variance = function(x, *state, training=layer.training, **options)
    assert mean is layer.running_mean and variance is layer.running_var and torch.equal(x, before)
    layer.num_batches_tracked += layer.training
    return results(layer, y, {'dx': x}, dy)


@pytest.mark.parametrize('function', [functional.inplace_abn, functional.inplace_abn_sync])
@pytest.mark.parametrize('affine', [True, False])
@pytest.mark.parametrize('training', [True, False])
def test_the_functions(function, affine, training):
    x, dy = torch.randn(2, 5, 4, 6)
    for activation, param in ((functional.ACT_LEAKY_RELU, 0.3), (functional.ACT_ELU, 0.3)):
        layer = InPlaceABN(4, affine=affine, activation=activation, activation_param=param)
        expected = expected_step(randomised(layer).train(training), x, dy)
        found = call_function(function, layer, x, dy, activation=activation, slope=0.3)
        assert_matches(found, expected, 1e-5)


def functions_on_a_rank(rank, layer, xs, dys):
    local = copy.deepcopy(layer)(xs[rank])
    return local.detach(), call_function(functional.inplace_abn_sync, layer, xs[rank], dys[rank])


def test_only_the_sync_forms_pool_and_equal_batches_is_not_believed(ranks):
    x, dy = torch.randn(2, 7, 4, 6)
    layer = randomised(InPlaceABN(4))
    expected = expected_step(layer, x, dy)
    local, pooled = zip(
        *ranks(2).run(functions_on_a_rank, layer, x.split([2, 5]), dy.split([2, 5]))
    )
    assert_matches(joined(pooled), expected, 1e-5)
    assert error(local[0], F.leaky_relu(torch_twin(layer, 3)(x[:2].double()))) < 1e-5


@pytest.mark.parametrize('activation', ACTIVATIONS)
def test_the_base_class_keeps_its_input(activation, caplog):
    layer, x = randomised(ABN(4, activation=activation)), torch.randn(3, 4, 5)
    check_step(layer, x)
    assert not saves_output(layer, x) and not caplog.text
    assert issubclass(InPlaceABN, ABN) and issubclass(InPlaceABNSync, ABN)


def in_active_groups(rank, xs, steps):
    model, found, groups = nn.Sequential(InPlaceABNSync(4, activation='identity')), [], []
    for members in steps:
        groups.append(mmsyncnorm.active_group(rank in members))
        mmsyncnorm.set_active_group(model, groups[-1])
        if rank in members:
            found.append(step(model[0], xs[rank], xs[rank].sin())['dx'])
        else:
            found.append(torch.empty(0, 4))
    assert groups[0] == groups[-1] and groups[1] is dist.group.WORLD and groups[2] is None
    return found


def test_only_active_ranks_take_part(ranks):
    xs, steps = torch.randn(12, 4).split([3, 4, 5]), [(0, 2), (0, 1, 2), (), (1,), (1, 2), (0, 2)]
    for members, shards in zip(steps, zip(*ranks(3).run(in_active_groups, xs, steps))):
        if members:
            x = torch.cat([xs[rank] for rank in members])
            expected = expected_step(ABN(4, activation='identity'), x, x.sin())
            assert error(torch.cat(shards), expected['dx']) < 1e-5
    assert mmsyncnorm.active_group(True) is None


class BlockThatReadsItsNorms(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.first, self.last = norm(4, activation='elu', activation_param=0.3), norm(4)
        self.last.activation = 'identity'

    def forward(self, x):
        y = x + self.last(self.first(x)) * self.first.weight.view(self.first.num_features, 1)
        if self.last.activation == 'identity' and self.first.activation == 'elu':
            return F.elu(
                y, self.first.activation_param + self.last.activation_param + self.first.eps
            )


@pytest.mark.parametrize('norm', [ABN, InPlaceABN, InPlaceABNSync, mmsyncnorm.FusedBatchNorm1d])
def test_a_reverted_block_still_reads_its_norms(norm):
    block, x = randomised(BlockThatReadsItsNorms(norm)), torch.randn(3, 4, 5, dtype=torch.float64)
    expected, size = copy.deepcopy(block).double()(x), len(block.state_dict())
    stored = pickle.dumps(mmsyncnorm.revert(block))
    assert block.first.slope == 0.3 and block.last.slope == 0.01
    assert b'mmsyncnorm' not in stored and len(block.state_dict()) == size
    for same in (pickle.loads(stored), mmsyncnorm.convert(copy.deepcopy(block)), block):
        assert error(same.double()(x), expected) < 1e-10


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize('counts_batches', [False, True], ids=['inplace_abn 1.0', '1.1'])
@pytest.mark.parametrize(
    'make, is_warned',
    [
        (InPlaceABN, True),
        (InPlaceABNSync, True),
        (lambda n: build_norm_layer({'type': 'inplaceABN', 'activation': 'elu'}, n)[1], True),
        (lambda n: build_norm_layer({'type': 'inplaceABNSync'}, n)[1], False),
        (ABN, False),  # inplace_abn's keeps the sign too.
    ],
)
def test_negative_weights_that_may_be_inplace_abns(make, is_warned, counts_batches, caplog):
    model = nn.Sequential(make(8), make(8))
    state = randomised(nn.Sequential(nn.BatchNorm2d(8), nn.BatchNorm2d(8))).state_dict()
    if not counts_batches:
        del state['0.num_batches_tracked'], state['1.num_batches_tracked']
    model.load_state_dict({key: value.abs() for key, value in state.items()})
    assert not caplog.text
    model.load_state_dict(state)
    assert caplog.text.count('|weight| + eps') == is_warned
    assert caplog.text.count('tools/convert_checkpoint.py') == is_warned
    assert torch.equal(model[1].weight, state['1.weight'])


@pytest.mark.parametrize(
    'save', [nn.Module.state_dict, lambda m: weights_to_cpu(get_state_dict(m))]
)
@pytest.mark.parametrize(
    'name', ['InPlaceABNSync', 'FusedBatchNorm2d', 'NaiveSyncBatchNorm', 'EncodingSyncBatchNorm']
)
def test_our_own_negative_weights_load_quietly(name, save, caplog):
    ours = randomised(nn.Sequential(getattr(mmsyncnorm, name)(8)))
    for source, target in ((ours, nn.Sequential(InPlaceABN(8))), (ours[0], InPlaceABN(8))):
        target.load_state_dict(through_a_file(save(source)))
    nn.BatchNorm2d(8).load_state_dict(through_a_file(save(ours[0])))
    assert ours[0].weight.min() < 0 and not caplog.text
