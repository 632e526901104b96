"""fuse() changes neither results nor keys nor hooks, and fuses what a block's forward allows."""

import copy
import logging
import pickle
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from benchmarks.resnet import resnet
from mmcv.cnn import ConvModule, HSwish, Swish
from mmengine.registry import MODELS
from support.models import assert_same_training, fused_calls, fused_copy
from support.replicas import data_parallel
from support.truth import error, randomised
from torch import nn
from torch.utils.checkpoint import checkpoint

from mmsyncnorm import FusedInstanceNorm2d, InPlaceABN, convert, fuse, revert
from mmsyncnorm.conversion.outcomes import outcomes
from mmsyncnorm.preview.measure import allocated


class Custom(nn.Module):
    def __init__(self, flow, is_traceable=True):
        super().__init__()
        self.conv, self.other_conv = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1)
        self.bn, self.other_bn = nn.BatchNorm2d(4), nn.BatchNorm2d(4)
        self.relu, self.skip = nn.ReLU(inplace=True), nn.Identity()
        self.branch = nn.Sequential(ConvModule(4, 4, 1, norm_cfg={'type': 'BN'}, act_cfg=None))
        self.flow, _, self.act = *FLOWS[flow], ACTS.get(flow)
        self.flag, self.calls = False, None if is_traceable else []

    def forward(self, x):
        if self.calls is not None:
            self.calls.append(1)
        return self.other_conv(self.flow(self, self.conv(x), x * 1))


def add_in_place(m, h, x):
    out = m.bn(h)
    out += m.other_bn(x)
    return m.relu(out)


def add_into_the_shortcut(m, h, x):
    x += m.bn(h)
    return m.relu(x)


def keep_the_output(m, h, x):
    m.kept = m.bn(h)
    return F.relu(m.kept) + 0


def overwrite_the_residual_later(m, h, x):
    y = F.relu(m.bn(h) + x)
    return m.conv(y) + x.mul_(2)


def norm_without_gradients(m, h, x):
    with torch.no_grad():
        out = m.bn(h)
    return F.relu(out + x)


def activate_as_a_statement(m, h, x):
    out = m.bn(h)
    out.relu_()
    return out


# What the block does, and the fused kernels that it must run.
FLOWS = {
    'module': (lambda m, h, x: m.relu(m.bn(h)), ['relu']),
    'function': (lambda m, h, x: F.leaky_relu(m.bn(h), 0.2), ['leaky_relu']),
    'method': (lambda m, h, x: m.bn(h).relu_(), ['relu']),
    'elu': (lambda m, h, x: F.elu(m.skip(m.bn(h)), alpha=0.5), ['elu']),
    'twice': (lambda m, h, x: torch.relu(m.bn(h)) * F.relu(m.bn(x)), ['relu', 'relu']),
    'twice, differently': (lambda m, h, x: torch.relu(m.bn(h)) * F.elu(m.bn(x)), ['relu', 'elu']),
    'add': (lambda m, h, x: m.relu(m.bn(h) + x), ['add relu']),
    'add on the right': (lambda m, h, x: torch.relu_(x + m.bn(h)), ['add relu']),
    'add its input': (lambda m, h, x: F.elu(torch.add(m.bn(h), h), inplace=True), ['add elu']),
    'add in place': (add_in_place, ['add relu']),
    'add a submodule': (lambda m, h, x: m.relu(m.branch[0](h) + x), ['add relu']),
    'leaky output overwritten': (
        lambda m, h, x: F.leaky_relu(m.bn(h).add(x)).mul_(2),
        ['add leaky_relu'],
    ),
    'added to in place': (lambda m, h, x: F.silu(m.bn(h), True).add_(x), ['silu']),
    'residual overwritten later': (overwrite_the_residual_later, ['add relu']),
    'steered by the mode': (lambda m, h, x: m.relu(m.bn(h)) if m.training else m.bn(h), ['relu']),
    'unfused output overwritten': (lambda m, h, x: m.bn(h).mul_(x.detach()), []),
    'broadcast add': (lambda m, h, x: m.relu(x.mean(1, keepdim=True) + m.bn(h)), []),
    'work between': (lambda m, h, x: m.relu(m.bn(h) + x.sin()), []),
    'other layout': (lambda m, h, x: m.relu(x.mT.contiguous().mT + m.bn(h)).mT.view(x.shape), []),
    'other layout, second': (
        lambda m, h, x: (r := x.mT, m.relu(m.bn(h) + r))[1].view(-1).view_as(x),
        ['add relu'],
    ),
    'scaled add': (lambda m, h, x: m.relu(torch.add(m.bn(h), x, alpha=2)), []),
    'add a number': (lambda m, h, x: m.relu(m.bn(h) + 1), []),
    'add itself': (lambda m, h, x: m.relu((out := m.bn(h)) + out), []),
    'add into the shortcut': (add_into_the_shortcut, []),
    'negative slope after an add': (
        lambda m, h, x: F.leaky_relu(m.bn(h) + x, -1.0),
        ['add leaky_relu'],
    ),
    'used twice': (lambda m, h, x: F.relu(out := m.bn(h)) * out, []),
    'once without activation': (lambda m, h, x: m.relu(m.bn(h)) * m.bn(x), ['relu']),
    'kept on the module': (keep_the_output, []),
    'statement': (activate_as_a_statement, []),
    'no gradients': (norm_without_gradients, []),
    'other activation': (lambda m, h, x: F.mish(m.bn(h)), []),
    'other activation in place': (lambda m, h, x: F.mish(m.bn(h), inplace=True), []),
    'steered by data': (lambda m, h, x: m.relu(m.bn(h)) if h.sum() > -1e9 else h, []),
    'steered by type': (
        lambda m, h, x: F.elu(out) if torch.is_tensor(out := m.bn(h)) else F.relu(out),
        [],
    ),
    'shape unpacked': (lambda m, h, x: m.relu(out := m.bn(h)).view(*out.shape), []),
    'shape read first': (
        lambda m, h, x: ((out := m.bn(h)).size(1) + out.dim()) * m.relu(out),
        [],
    ),
    'dropout that is off': (lambda m, h, x: m.relu(F.dropout2d(m.bn(h), 0.0)), ['relu']),
    'checkpointed': (
        lambda m, h, x: checkpoint(lambda h: F.relu(m.bn(h)), h, use_reentrant=True),
        [],
    ),
    'checkpointed up to the add': (
        lambda m, h, x: m.relu(checkpoint(lambda h: m.bn(h) + h, h, use_reentrant=True)),
        [],
    ),
    'checkpointed, not reentrant': (
        lambda m, h, x: checkpoint(lambda h: F.relu(m.bn(h)), h, use_reentrant=False),
        [],
    ),
    'checkpointed activation': (
        lambda m, h, x: checkpoint(lambda h: F.relu(h).sin(), m.bn(h), use_reentrant=False),
        [],
    ),
}
SPELLINGS = {
    'silu': [
        *(nn.SiLU(), nn.SiLU(inplace=True), Swish()),
        *(lambda z: z.mul(z.sigmoid()), lambda z: z.mul_(z.sigmoid()), lambda z: z.sigmoid() * z),
    ],
    'gelu': [nn.GELU(), F.gelu],
    'gelu_tanh': [nn.GELU('tanh')],
    'relu6': [F.relu6, nn.ReLU6(), nn.ReLU6(inplace=True)],
    'hardswish': [
        *(nn.Hardswish(), nn.Hardswish(inplace=True), HSwish(), HSwish(inplace=True)),
        lambda z: z.mul(F.relu6(z + 3.0).div_(6.0)),  # As timm has it.
    ],
    'elu': [nn.ELU(0.5), nn.ELU(inplace=True)],
    'leaky_relu': [nn.LeakyReLU(0.2), nn.LeakyReLU(-0.5), lambda z: F.leaky_relu_(z, 0.3)],
}
ACTS = {}
for name, spellings in SPELLINGS.items():
    for number, act in enumerate(spellings):
        ACTS[f'{name} {number}'] = ACTS[f'add {name} {number}'] = act
        FLOWS[f'{name} {number}'] = lambda m, h, x: m.act(m.bn(h * 3)), [name]
        FLOWS[f'add {name} {number}'] = (
            lambda m, h, x: m.act(m.bn(h) + x) + x.mul_(2),
            [f'add {name}'],
        )


@pytest.mark.parametrize('flow', FLOWS)
@pytest.mark.parametrize('is_traceable', [True, False])
def test_a_users_own_block(flow, is_traceable, caplog):
    x = torch.randn(3, 4, 5, 5)
    for recomputes, is_frozen in ((True, False), (False, False), (True, True)):
        model = randomised(Custom(flow, is_traceable))
        model.bn.requires_grad_(not is_frozen)
        fused = fused_copy(model, recomputes)
        assert not fused.calls and fused_calls(fused, x) == FLOWS[flow][1] * is_traceable
        for training in (False, False) if is_frozen else (True, True, False, False):
            assert_same_training(
                fused.train(training), model.train(training), x, 'checkpointed' not in flow
            )
        for _ in range(2):
            with torch.no_grad():
                assert error(fused(x), model(x)) < 1e-5
        assert fused.calls == model.calls and not caplog.text
        assert error(getattr(fused, 'kept', x), getattr(model, 'kept', x)) < 1e-5


@pytest.mark.parametrize('norm', ['naiveSyncBN2d', 'inplaceABNSync', 'encodingSyncBN'])
def test_a_resnet_on_every_back_end(device, norm):
    model = randomised(resnet(18)[:7]).to(device)
    fused, x = fused_copy(model, norm=norm), torch.randn(2, 3, 24, 24, device=device)
    assert fused_calls(fused, x) == ['relu'] + ['relu', 'add relu'] * 3
    for _ in range(2):
        assert_same_training(fused, model, x)


def test_conv_modules_in_any_order_and_with_their_flags():
    cfg = {'norm_cfg': {'type': 'BN'}, 'act_cfg': {'type': 'LeakyReLU'}}
    x = torch.randn(2, 4, 5, 5)
    for order, expected in (('conv norm act', 1), ('norm act conv', 1), ('conv act norm', 0)):
        model = randomised(ConvModule(4, 4, 1, order=tuple(order.split()), **cfg))
        fused = fused_copy(model)
        assert len(fused_calls(fused, x)) == expected
        for flags in ({'activate': False}, {'norm': False}):
            assert error(fused(x * 1, **flags), model(x * 1, **flags)) < 1e-5


def test_instance_norm():
    model = nn.Sequential(nn.Conv2d(4, 4, 1), nn.InstanceNorm2d(4, affine=True), nn.ELU())
    fused, x = (
        fused_copy(model.append(nn.Conv2d(4, 4, 1)), norm='fusedIN2d'),
        torch.randn(2, 4, 5, 5),
    )
    assert type(fused[1]) is FusedInstanceNorm2d and fused_calls(fused, x) == ['elu']
    assert_same_training(fused, model, x)


def test_the_log_counts_what_was_fused_and_gives_reasons_for_the_rest():
    flows = *['add in place'] * 2, 'used twice', 'broadcast add', 'other activation', 'checkpointed'
    model = convert(nn.Sequential(*map(Custom, flows)), {'type': 'naiveSyncBN2d'})
    with mock.patch('mmsyncnorm.conversion.outcomes.print_log') as log:
        fuse(model.append(nn.BatchNorm2d(4)))
        assert not log.called
        for _ in range(2):
            model(torch.randn(3, 4, 5, 5))
    (short, _), (full, _, level) = (call.args for call in log.call_args_list)
    assert short.splitlines() == [
        'mmsyncnorm fused 2 of 19 norm layers:',
        '    2 fused with add + relu',
        '   10 left, such as 0.branch.0.bn: it has not run',
        '    3 left, such as 0.bn: no activation that fuses follows it in its block',
        '    1 left, such as 2.bn: its output is also used elsewhere',
        '    1 left, such as 3.bn: the add after it broadcasts, or changes the type or layout',
        '    1 left, such as 5.bn: Custom is not traced, since it uses checkpoint',
        '    1 left, such as 6: BatchNorm2d is not converted',
    ]
    assert level == logging.DEBUG and '1.other_bn: add + relu' in full and full.count('\n') == 18


def test_the_fused_forward_can_be_printed():
    model = fused_copy(resnet(18)[6:7])
    model(torch.randn(2, 64, 4, 4))
    assert [str(model[0].forward).count(f'norm_{name}(') for name in ('relu', 'add_relu')] == [1, 1]


def test_other_norms_are_named():
    frozen = type('FrozenBatchNorm2d', (nn.Identity,), {})
    model = fuse(
        nn.Sequential(nn.LayerNorm(4), type('LlamaRMSNorm', (nn.Identity,), {})(), frozen())
    )
    assert [why for _, why in outcomes(model).values()] == [
        "LayerNorm keeps torch's kernel, and is recomputed",
        'LlamaRMSNorm is left alone',
        'FrozenBatchNorm2d is left alone',
    ]


def test_a_norm_that_its_convolution_folds_is_named_so():
    model = fused_copy(ConvModule(4, 4, 1, norm_cfg={'type': 'BN'}, efficient_conv_bn_eval=True))
    model.eval()(torch.randn(2, 4, 3, 3))
    assert outcomes(model)['bn'].obstacle == 'efficient_conv_bn_eval bypasses it'


def test_a_norm_that_the_runner_folds_is_named_so():
    from mmengine.model.efficient_conv_bn_eval import turn_on_efficient_conv_bn_eval

    model = nn.Sequential(nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)))
    turn_on_efficient_conv_bn_eval(model, ['0'])  # The Runner does so before the hook acts.
    fuse(convert(model)).eval()(torch.randn(2, 4, 3, 3))
    assert outcomes(model)['0.1'].obstacle == 'efficient_conv_bn_eval bypasses it'


def test_the_log_names_activations_before_an_add():
    with mock.patch('mmsyncnorm.conversion.outcomes.print_log') as log:
        fuse(resnet(18, norm=InPlaceABN)[5:7])(torch.randn(2, 64, 4, 4))
    assert 'weights: 5.norms.1, 6.norms.1, 6.downsample.1. Take' in log.call_args.args[0]


@pytest.mark.parametrize('name', ['', 'bn', 'relu'])
@pytest.mark.parametrize('before_fusing', [True, False])
def test_hooks_see_what_they_saw(name, before_fusing):
    model, x, seen = Custom('add in place'), torch.randn(3, 4, 5, 5), []

    def watch(model):
        module = model.get_submodule(name)
        module.register_forward_pre_hook(lambda _, args: seen.append(args[0].clone()))
        module.register_forward_hook(lambda _, args, out: seen.append(out.clone()))

    fused = copy.deepcopy(model)
    if before_fusing:
        watch(fused)
    fuse(convert(fused, {'type': 'naiveSyncBN2d'}))
    if not before_fusing:
        watch(fused)
    watch(model)
    model(x), fused(x)
    assert len(seen) == 4
    torch.testing.assert_close(seen[:2], seen[2:])


def test_flags_and_submodules_may_change_afterwards(monkeypatch):
    def steered(m, h, x):
        return m.relu(out := m.bn(h)) * (out if m.flag else 1)

    monkeypatch.setitem(FLOWS, 'steered', (steered, None))
    model, x = randomised(Custom('steered')), torch.randn(3, 4, 5, 5)
    fused = fused_copy(model)
    for name, value in (('relu', nn.ELU()), ('flag', True), ('flag', False), ('relu', nn.SiLU())):
        setattr(model, name, value), setattr(fused, name, value)
        assert_same_training(fused, model, x)


def test_copies_parts_replicas_and_reverting():
    model, x = randomised(resnet(18)[:6]), torch.randn(4, 3, 16, 16)
    fused = fuse(fused_copy(model))  # Fusing again changes nothing.
    assert list(fused.state_dict()) == list(model.state_dict())
    for other in (copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        assert len(fused_calls(other, x)) == 5
        assert_same_training(other, copy.deepcopy(model), x)
    assert error(fused[:2](x), model[:2](x)) < 1e-5
    for y, shard in zip(data_parallel(copy.deepcopy(fused), x.split(2)), x.split(2)):
        assert error(y, copy.deepcopy(model)(shard)) < 1e-5
    with torch.inference_mode():
        assert error(fused.eval()(x), model.eval()(x)) < 1e-5
    assert list(map(type, revert(fused).modules())) == list(map(type, model.modules()))
    assert_same_training(fused, model, x)


@pytest.mark.parametrize('reentrant', [True, False])
def test_checkpointed_blocks_second_derivatives_and_a_second_backward(reentrant):
    model, x = randomised(resnet(18)[4:7]).double(), torch.randn(2, 64, 4, 4).double()

    def gradients(model):
        h = model[0](x.requires_grad_())
        checkpoint(model[1], h, use_reentrant=reentrant).square().sum().backward()
        (slope,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
        for _ in range(2):
            slope.square().sum().backward(retain_graph=True)
        return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])

    assert error(gradients(fused_copy(model)), gradients(model)) < 1e-9


def test_overwriting_a_saved_tensor_is_still_an_error(monkeypatch):
    monkeypatch.setitem(FLOWS, 'bad', (lambda m, h, x: m.relu(m.bn(h)) + h.mul_(2), None))
    y = fused_copy(Custom('bad'))(torch.randn(3, 4, 5, 5))
    with pytest.raises(RuntimeError, match='modified by an inplace operation'):
        y.sum().backward()


def fused_on_a_rank(rank, model, xs):
    model(xs[rank]).sin().sum().backward()
    return model[0].weight.grad


def test_ranks(ranks):
    model, x = randomised(resnet(18)[:7]), torch.randn(3, 3, 24, 24)
    found = ranks(2).run(fused_on_a_rank, fused_copy(model), x.split([1, 2]))
    assert error(sum(found), fused_on_a_rank(0, model.double(), [x.double()])) < 1e-4


@pytest.mark.parametrize('name, count', [('resnet50', 49), ('densenet121', 5)])
def test_torchvision(name, count):
    torchvision = pytest.importorskip('torchvision')
    model, x = randomised(getattr(torchvision.models, name)()).eval(), torch.randn(1, 3, 32, 32)
    assert len(fused_calls(fused_copy(model), x)) == count
    fused = fused_copy(model.double())  # In float32, a few values fall across a ReLU's kink.
    for _ in range(2):
        assert_same_training(fused, model, x.double())


def test_a_graph_module_is_fused_copied_and_switched():
    model, x = randomised(resnet(18)[:6]), torch.randn(2, 3, 16, 16)
    fused = fused_copy(torch.fx.symbolic_trace(model))
    fused(x), model(x)
    assert sum(what is not None for what, _ in outcomes(fused).values()) == 5
    for each, twin in ((copy.deepcopy(fused), copy.deepcopy(model)), (fused.eval(), model.eval())):
        for _ in range(2):
            assert_same_training(each, twin, x)


def test_monais_unet_with_dropout_that_is_off():
    nets = pytest.importorskip('monai.networks.nets')
    model, x = nets.BasicUNet(2, features=[4] * 6), torch.randn(2, 1, 32, 32)
    assert fused_calls(fused_copy(model, norm='fusedIN2d'), x) == ['leaky_relu'] * 18


def test_a_config_s_in_place_layer_recomputes_by_itself_and_does_not_complain(caplog):
    model, x = randomised(resnet(18)[:7]), torch.randn(2, 3, 24, 24)
    ours = resnet(18, norm=MODELS.get('inplaceABNSync'))[:7]
    ours.load_state_dict(model.state_dict())
    for _ in range(2):
        assert_same_training(ours, model, x)
    x, outputs = torch.randn(2, 3, 64, 64), []
    held = [
        allocated(lambda each=each: outputs.append(each(x)), x.device)[0] for each in (ours, model)
    ]
    assert held[0] < 0.8 * held[1] and 'saves no memory' not in caplog.text
