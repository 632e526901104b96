"""A layer that convert() swapped cannot be told from torch's."""

import copy
import functools
import pickle
from unittest import mock

import pytest
import torch
from mmengine.model import convert_sync_batchnorm, revert_sync_batchnorm
from support.truth import VIEWS, channels_last, error, randomised
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads

import mmsyncnorm
from mmsyncnorm import convert, fuse, revert

NORMS = {
    'batch': nn.BatchNorm2d,
    'batch in eval': lambda channels: nn.BatchNorm2d(channels).eval(),
    'group': lambda channels: nn.GroupNorm(1, channels),
    'instance': nn.InstanceNorm2d,
    'instance in eval': lambda c: nn.InstanceNorm2d(c, track_running_stats=True).eval(),
}
LAYOUTS = {
    **VIEWS,
    'whole': lambda x: x,
    'transposed': lambda x: x.mT,
    'one sample': lambda x: x[:1],
    'one channel': lambda x: x[:, :1].clone(),
    'one pixel': lambda x: x[:, :, :1, :1].clone(),
}


def layout_of(y):
    """What ``view`` goes by, and what later layers go by where both layouts fit."""
    return y.is_contiguous(), nn.functional.interpolate(y, scale_factor=2).stride()


@pytest.mark.parametrize('arrange', [torch.clone, channels_last])
@pytest.mark.parametrize('norm', NORMS)
def test_the_layout_is_torchs(norm, arrange):
    for name, view in LAYOUTS.items():
        if (norm, name) != ('instance', 'one pixel'):
            x = view(arrange(torch.randn(3, 8, 6, 5)))
            stock = randomised(NORMS[norm](x.size(1)))
            ours, theirs = convert(copy.deepcopy(stock))(x), stock(x)
            assert layout_of(ours) == layout_of(theirs) and error(ours, theirs) < 1e-5, name


@pytest.mark.parametrize(
    'make',
    [
        lambda layer: convert(layer, keep_layout=True),
        lambda layer: convert(convert(layer), keep_layout=True),
        lambda layer: convert(convert(layer), {'type': 'fusedIN2d'}),
        lambda _: convert(mmsyncnorm.FusedInstanceNorm2d(4)),
    ],
)
def test_the_inputs_layout_is_kept_on_request(make):
    x = channels_last(torch.randn(3, 4, 5, 6))
    assert make(nn.InstanceNorm2d(4))(x).stride() == x.stride()


@pytest.mark.parametrize('dtype', [torch.float32, torch.bfloat16])
@pytest.mark.parametrize('norm', NORMS)
def test_the_type_under_a_cpus_autocast_is_torchs(norm, dtype):
    x, stock = torch.randn(3, 4, 5, 6, dtype=dtype), NORMS[norm](4)
    with torch.autocast('cpu'):
        assert convert(copy.deepcopy(stock))(x).dtype == stock(x).dtype


@pytest.mark.skipif(torch.__version__ < '2.4', reason='its fake CUDA tensors need a CUDA build')
@pytest.mark.parametrize('layer_type', [torch.float32, torch.float16])
@pytest.mark.parametrize('autocast', [False, True])
@pytest.mark.parametrize('keep_layout, keep_dtype', [(False, False), (True, False), (False, True)])
def test_what_group_norm_hands_the_kernels_on_a_gpu(keep_layout, keep_dtype, autocast, layer_type):
    """Fake tensors pass through torch's real autocast. The kernels' output follows their input."""
    with FakeTensorMode(), torch.no_grad(), mock.patch('mmsyncnorm.core.normalize') as normalize:
        like = {'device': 'cuda', 'dtype': torch.float16, 'memory_format': torch.channels_last}
        x, layer = torch.empty(3, 4, 5, 6, **like), nn.GroupNorm(2, 4, device='meta')
        for name in ('weight', 'bias'):
            setattr(layer, name, nn.Parameter(torch.empty(4, device='cuda', dtype=layer_type)))
        torch.set_autocast_enabled(autocast)
        try:
            torchs_type = layer(x).dtype
            convert(layer, keep_layout=keep_layout, keep_dtype=keep_dtype)(x)
        finally:
            torch.set_autocast_enabled(False)
    given, state, _ = normalize.call_args.args
    assert torchs_type == (torch.float32 if autocast else torch.float16)
    assert given.dtype == (x.dtype if keep_dtype else torchs_type)
    assert given.is_contiguous() != keep_layout
    assert state.weight.dtype in (torch.float32, given.dtype)


def test_a_pickle_keeps_the_choice():
    x = channels_last(torch.randn(3, 4, 5, 6))
    assert pickle.loads(pickle.dumps(convert(nn.InstanceNorm2d(4))))(x).is_contiguous()


class LayerSync:
    def revert(self, module):
        """Walks a model as Lightning does after ``fit``."""
        assert not isinstance(module, nn.SyncBatchNorm)
        for name, child in module.named_children():
            module.add_module(name, self.revert(child))
        return module


def there_and_back(rank, layer, undo, xs):
    model = convert_sync_batchnorm(convert(nn.Sequential(layer)))
    model[0] = model[0]  # Only a revert counts.
    shared = model(xs[rank]).detach()
    assert isinstance(undo(model)[0], mmsyncnorm.layers.base.ActivatedNorm)
    alone = model(xs[rank]).detach() if rank == 0 else None
    return shared, alone, convert_sync_batchnorm(model)(xs[rank]).detach()


@pytest.mark.parametrize('undo', [revert_sync_batchnorm, LayerSync().revert])
@pytest.mark.parametrize(
    'layer',
    [
        nn.BatchNorm1d(3),
        nn.SyncBatchNorm(3),
        mmsyncnorm.FusedBatchNorm1d(3),
        mmsyncnorm.EncodingSyncBatchNorm(3, sync=False),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_reverting_sync_batchnorm_lets_a_rank_go_on_alone(ranks, layer, undo):
    x, truth = torch.randn(6, 3, 4), nn.BatchNorm1d(3).double()
    shared, alone, again = zip(*ranks(2).run(there_and_back, layer, undo, x.split([2, 4])))
    assert error(alone[0], truth(x[:2].double())) < 1e-5
    for parts in (shared, again):
        assert error(torch.cat(parts), truth(x.double())) < 1e-5


def test_a_layer_that_was_named_for_its_synchronisation_keeps_it():
    """The Runner reverts in a single process, where DataParallel's replicas still share."""
    layers = mmsyncnorm.EncodingSyncBatchNorm(3), mmsyncnorm.NaiveSyncBatchNorm1d(3)
    for layer in revert_sync_batchnorm(convert_sync_batchnorm(nn.Sequential(*layers))):
        assert layer.sync and layer.sync_group is not None


@pytest.mark.parametrize('norm', ['batch', 'group', 'instance'])
def test_a_forward_patched_onto_torchs_class_stays(norm):
    model, x = nn.Sequential(NORMS[norm](4)), torch.randn(3, 4, 5, 5)
    owner = next(cls for cls in type(model[0]).__mro__ if 'forward' in vars(cls))
    doubled = functools.wraps(owner.forward)(lambda _, x: 2 * x)
    with (
        mock.patch.object(owner, 'forward', doubled),
        mock.patch('mmsyncnorm.conversion.to_ours.print_log') as log,
    ):
        assert torch.equal(convert(model)(x), 2 * x)
    assert 'convert left 0' in log.call_args.args[0] and 'patched' in log.call_args.args[0]


def offloaded(layer):
    """As accelerate's hooks leave a layer."""
    layer._old_forward = layer.forward
    layer.forward = functools.partial(lambda layer, x: layer._old_forward(x) + 1, layer)


def no_longer_offloaded(layer):
    layer.forward = layer.forward


@pytest.mark.parametrize('wrap', [offloaded, no_longer_offloaded])
def test_a_forward_on_the_instance_follows_the_class(wrap):
    layer, x = randomised(nn.GroupNorm(2, 4)), torch.randn(3, 4, 5)
    wrap(layer)
    expected = layer(x)
    for change, kind in ((convert, mmsyncnorm.FusedGroupNorm), (revert, nn.GroupNorm)):
        assert type(change(layer)) is kind and error(layer(x), expected) < 1e-5
        assert vars(layer).get('_old_forward', layer.forward).__func__ is kind.forward


@pytest.mark.parametrize('wrap', [offloaded, no_longer_offloaded])
def test_a_wrapped_layer_applies_its_activation_once_after_revert(wrap):
    layer, x = mmsyncnorm.FusedGroupNorm(2, 4, activation='silu'), torch.randn(3, 4, 5)
    wrap(layer)
    expected, reverted = layer(x), revert(layer)
    assert error(reverted(x), expected) < 1e-5 and (reverted is layer) == (wrap is offloaded)


@pytest.mark.filterwarnings('ignore::torch.jit.TracerWarning')
def test_group_norm_of_single_values_under_a_tracer_and_torch_func():
    layer, x = convert(randomised(nn.GroupNorm(6, 6))), torch.randn(5, 6, 1, 1)
    expected = layer.bias.view(6, 1, 1).expand_as(x)
    if hasattr(torch.jit, 'trace'):
        assert error(torch.jit.trace(layer, x, check_trace=False)(x), expected) < 1e-4
    assert error(torch.vmap(layer)(x[None])[0], expected) < 1e-4


@pytest.mark.parametrize('change', [convert, lambda model: fuse(convert(model))])
@pytest.mark.parametrize('norm', [nn.GroupNorm(2, 4), nn.InstanceNorm2d(4, affine=True)])
def test_torchs_per_sample_gradients(norm, change):
    stock, x = randomised(nn.Sequential(copy.deepcopy(norm), nn.SiLU())), torch.randn(3, 4, 5, 5)
    ours = change(copy.deepcopy(stock))
    for model in (ours, stock):
        for _ in range(2):
            model(x).sum().backward()
        call_for_per_sample_grads(model)(x).sin().sum().backward()
    for mine, theirs in zip(ours.parameters(), stock.parameters(), strict=True):
        assert error(mine.grad_sample, theirs.grad_sample) < 1e-5
