"""Our configs and the guide, on real mmseg and mmdet."""

import copy
import math
import os
from pathlib import Path

import pytest
import torch
from mmengine import Config, DefaultScope
from mmengine.logging import MMLogger
from mmengine.optim import build_optim_wrapper
from mmengine.registry import MODELS
from mmengine.runner import Runner
from support.commands import ROOT, logged, run, snippets, tool
from support.models import assert_same_training, flat, fused_calls
from support.truth import error, randomised
from torch.nn.modules.batchnorm import _BatchNorm

from mmsyncnorm import convert, fuse
from mmsyncnorm.compat.distributed import without_ddp_sync_check
from mmsyncnorm.launch.checkpoints import mmengine_objects_allowed
from mmsyncnorm.preview.measure import growth

PACKAGES = ['mmseg', 'mmdet']
METRICS = {'mmseg': 'mIoU', 'mmdet': 'coco/bbox_mAP'}
NORMS = [{'type': 'naiveSyncBN2d'}, {'type': 'inplaceABNSync'}]


def build(package, config):
    with DefaultScope.overwrite_default_scope(package):
        return MODELS.build(copy.deepcopy(config))


def with_norm(config, norm_cfg):
    config = copy.deepcopy(config)
    for part in config.values():
        if isinstance(part, dict) and 'norm_cfg' in part:
            part['norm_cfg'] = norm_cfg
    return config


@pytest.mark.parametrize('package', PACKAGES)
def test_our_launcher_trains_and_validates_on_two_ranks(
    package, small_config, tmp_path, monkeypatch
):
    """mmseg's run is the guide's, snippet by snippet."""
    config_text, deployment = snippets('docs/guide.md', 'python')
    _, training, testing = snippets('docs/guide.md', 'bash')
    (tmp_path / 'guide.py').write_text(config_text)
    base = tmp_path / 'guide.py' if package == 'mmseg' else 'sync'
    small_config(package, base).rename(tmp_path / 'my_config.py')
    (tmp_path / 'tools').symlink_to(ROOT / 'tools')
    output = run('bash', '-ec', training, cwd=tmp_path)
    assert '8 fused with add + relu' in output and logged(METRICS[package], output)
    assert len(logged('loss', output)) == 4 and all(map(math.isfinite, logged('loss', output)))
    if package == 'mmseg':
        monkeypatch.chdir(tmp_path)
        Path('work_dirs/mine/iter_4.pth').rename('work_dirs/mine/iter_40000.pth')
        tool('test.py', *testing.split()[2:])
        with mmengine_objects_allowed():
            exec(deployment, scope := {})
        assert isinstance(scope['model'].backbone.layer1[0].bn1, torch.nn.SyncBatchNorm)


def plain_runner(rank, path, changes):
    os.environ['LOCAL_RANK'] = str(rank)
    config = Config.fromfile(path)
    config.merge_from_dict(changes)
    config.launcher = 'pytorch'
    wrapper = {'type': 'MMDistributedDataParallel', 'device_ids': None, 'broadcast_buffers': False}
    config.model_wrapper_cfg = wrapper
    MMLogger._instance_dict.clear()
    with without_ddp_sync_check():  # As on GPUs.
        runner = Runner.from_cfg(config)
    with mmengine_objects_allowed():
        model = runner.train().module
    log = Path(runner.logger.log_file).read_text() if rank == 0 else ''
    return log, model.state_dict()


@pytest.mark.parametrize('variant', ['sync', 'whitening'])
@pytest.mark.parametrize('package', PACKAGES)
def test_a_plain_runner_trains(ranks, package, variant, small_config):
    changes = {'model.backbone.with_cp': variant == 'sync'}
    (log, state), (_, other) = ranks(2).run(plain_runner, small_config(package, variant), changes)
    assert len(logged('loss', log)) == 4 and logged(METRICS[package], log)
    assert flat(state.values()).isfinite().all()
    torch.testing.assert_close(state, other, rtol=0, atol=0)
    assert state['backbone.layer3.0.bn1.num_batches_tracked'] == 4  # Checkpointing counts once.
    assert any('running_cov_isqrt' in key for key in state) == (variant == 'whitening')


@pytest.mark.parametrize('path', sorted(ROOT.glob('configs/mm*/*.py')), ids=lambda path: path.stem)
def test_our_configs_keep_the_stock_hooks(path):
    config = Config.fromfile(path)
    assert 'visualization' in config.default_hooks and 'custom_hooks' not in config
    assert ('fuse' in config.default_hooks) == ('inplace' not in path.name)


@pytest.mark.parametrize('package', PACKAGES)
def test_resuming_with_an_ema(ranks, package, small_config, tmp_path):
    config = small_config(package, 'inplace')
    changes = {'custom_hooks': [{'type': 'FuseNormHook'}, {'type': 'EMAHook'}]}
    ranks(2).run(plain_runner, config, changes)
    (halfway,) = [*tmp_path.glob('iter_2.pth'), *tmp_path.glob('epoch_1.pth')]
    changes.update(resume=True, load_from=str(halfway))
    (log, state), _ = ranks(2).run(plain_runner, config, changes)
    assert len(logged('loss', log)) == 2 and flat(state.values()).isfinite().all()
    assert state['backbone.layer3.0.bn1.num_batches_tracked'] == 4


def logits_and_gradients(model, x):
    outputs = model(x, mode='tensor')
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else [*outputs[0], *outputs[1]]
    logits = torch.cat([output.flatten(1) for output in outputs], 1)
    logits.sin().sum().backward()
    return logits.detach(), flat(p.grad for p in model.parameters() if p.grad is not None)


def on_a_rank(rank, package, config, state, xs, fuses):
    model = convert(build(package, config), sync=True).to(xs[0].dtype).train()
    model.load_state_dict(state, strict=True)
    return logits_and_gradients(fuse(model) if fuses else model, xs[rank])


# In float32 a few values fall on the other side of a ReLU's kink, for any implementation.
@pytest.mark.parametrize(
    'dtype, limits', [(torch.float64, (1e-9, 1e-8)), (torch.float32, (1e-4, 2e-2))]
)
@pytest.mark.parametrize('fuses', [False, True])
@pytest.mark.parametrize('package', PACKAGES)
def test_ranks_equal_batch_norm_on_the_joined_batch(
    ranks, package, fuses, dtype, limits, small_config
):
    config, x = Config.fromfile(small_config(package, 'sync')).model, torch.randn(6, 3, 64, 64)
    stock = randomised(build(package, with_norm(config, {'type': 'BN'}))).double().train()
    arguments = package, config, stock.state_dict(), x.to(dtype).split([1, 5]), fuses
    logits, gradients = zip(*ranks(2).run(on_a_rank, *arguments))
    expected = logits_and_gradients(stock, x.double())
    assert error(torch.cat(logits), expected[0]) < limits[0]
    assert error(sum(gradients), expected[1]) < limits[1]


@pytest.mark.parametrize(
    'norm_cfg', [*NORMS, {'type': 'encodingSyncBN'}], ids=lambda cfg: cfg['type']
)
@pytest.mark.parametrize('package', PACKAGES)
def test_backbone_options_and_weight_decay(package, norm_cfg):
    config = {'type': 'ResNet', 'depth': 50, 'base_channels': 4, 'stem_channels': 4}
    config.update(norm_eval=True, frozen_stages=1)
    stock, ours = (
        build(package, {**config, 'norm_cfg': cfg}) for cfg in ({'type': 'BN'}, norm_cfg)
    )
    ours.init_weights()
    assert not ours.layer2[0].norm3.weight.any() and ours.layer2[0].norm2.weight.all()
    stock.load_state_dict(ours.state_dict(), strict=True)
    stock.train(), ours.train()
    norms = [layer for layer in ours.modules() if isinstance(layer, _BatchNorm)]
    assert len(norms) == 53 and not any(layer.training for layer in norms)
    assert not ours.layer1[0].norm1.weight.requires_grad

    x = torch.randn(2, 3, 64, 64)
    assert_same_training(ours, stock, x)
    assert len(fused_calls(fuse(ours), x)) == 49
    assert_same_training(ours, stock, x)

    optimizer = {'type': 'SGD', 'lr': 0.1, 'weight_decay': 0.5}
    wrapper = {'optimizer': optimizer, 'paramwise_cfg': {'norm_decay_mult': 0}}
    for group in build_optim_wrapper(ours, wrapper).optimizer.param_groups:
        (parameter,) = group['params']
        assert not parameter.requires_grad or (group['weight_decay'] == 0) == (parameter.dim() == 1)


def saved_bytes(model, x):
    """What a forward leaves allocated, in a step after the first."""
    flat(model(x)).sum().backward()
    return growth(lambda: model(x), x.device).at_end


@pytest.mark.parametrize('with_cp', [False, True])
@pytest.mark.parametrize('name', ['inplaceABN', 'inplaceABNSync'])
@pytest.mark.parametrize('package', PACKAGES)
def test_the_in_place_layer_alone_keeps_the_function_and_saves_memory(package, name, with_cp):
    config = {'type': 'ResNet', 'depth': 18, 'base_channels': 8, 'stem_channels': 8}
    config.update(norm_eval=False, with_cp=with_cp)
    stock = randomised(build(package, {**config, 'norm_cfg': {'type': 'BN'}}))
    ours = build(package, {**config, 'norm_cfg': {'type': name}})
    ours.load_state_dict(stock.state_dict(), strict=True)
    x = torch.randn(4, 3, 64, 64)
    for _ in range(3):
        assert_same_training(ours, stock, x, compare_buffers=not with_cp)
    if not with_cp:
        assert saved_bytes(ours, x) < 0.8 * saved_bytes(stock, x)
    stock.eval(), ours.eval()
    assert_same_training(ours, stock, x)


@pytest.mark.parametrize('package', PACKAGES)
def test_a_config_without_the_in_place_layers_activation_has_none(package):
    block = build(
        package,
        {
            'type': 'ConvModule',
            'in_channels': 3,
            'out_channels': 4,
            'kernel_size': 1,
            'norm_cfg': {'type': 'inplaceABNSync'},
            'act_cfg': None,
        },
    )
    x = torch.randn(2, 3, 4, 4)
    assert error(block(x), torch.nn.BatchNorm2d(4)(block.conv(x))) < 1e-5


def test_the_launcher_warns_of_an_activation_before_an_add(small_config):
    config = small_config('mmseg', 'sync')
    norm = 'model.backbone.norm_cfg'
    options = (
        f'{norm}.type=inplaceABNSync',
        f'{norm}.activation=leaky_relu',
        'train_cfg.max_iters=1',
    )
    tool('train.py', config, '--cfg-options', *options, 'train_dataloader.batch_size=2')
    log = max(config.parent.glob('*/*.log')).read_text()
    assert 'ruins pretrained weights: backbone.layer1.0.bn2' in log
