"""On two cards by NCCL, the Runner's updates with the hook are those with torch's SyncBatchNorm."""

import pytest
import torch
from benchmarks.training import do_without_compiled_mmcv
from mmengine import Config
from mmengine.hooks import Hook
from support.backends import needs_two_gpus
from support.graphs import FIRST_REPLAY, replayed_parts
from support.models import flat
from support.stock import NARROW, SMALL_RTMDET, append, start, stock_path
from support.truth import error
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from mmsyncnorm.launch.checkpoints import mmengine_objects_allowed

pytestmark = needs_two_gpus
STEPS = FIRST_REPLAY + 2
MODELS = {
    'pspnet': (
        'mmseg',
        f'model.update({NARROW["pspnet"]})',
        f'train_cfg = dict(max_iters={STEPS}, val_interval=99)',
        'train_dataloader = dict(train_dataloader, batch_size=2)',
    ),
    'rtmdet': (
        'mmdet',
        *SMALL_RTMDET,
        f'train_cfg = dict(max_epochs={STEPS // 2}, val_interval=99, dynamic_intervals=None)',
    ),
}
# The hook's options, AMP and find_unused_parameters.
RUNS = [
    ({}, False, False),
    ({'graphs': True}, True, False),
    ({'channels_last': True}, True, True),
    ({'graphs': True, 'channels_last': True}, False, True),
]


class NotesUpdates(Hook):
    """Each step starts from the first weights, so that rounding does not grow from step to step."""

    priority = 'HIGHEST'

    def before_train(self, runner):
        # A narrow net on tiny images magnifies rounding, unless its activations are nearly linear.
        for layer in runner.model.modules():
            if isinstance(layer, _BatchNorm):
                nn.init.constant_(layer.weight, 0.5), nn.init.constant_(layer.bias, 1)
        self.weights = [weight.data for weight in runner.model.parameters()]
        self.first, self.updates = [weight.clone() for weight in self.weights], []

    def after_train_iter(self, runner, *_, **__):
        self.updates.append(flat(map(torch.sub, self.weights, self.first)).cpu())
        torch._foreach_copy_(self.weights, self.first)


def updates_in_a_run(rank, path, options, amp, finds_unused):
    do_without_compiled_mmcv()
    config, hook = Config.fromfile(path), NotesUpdates()
    config.optim_wrapper = {'optimizer': {'type': 'SGD', 'lr': 1.0, 'momentum': 0.5}}
    if amp:
        config.optim_wrapper |= {'type': 'AmpOptimWrapper', 'loss_scale': {'init_scale': 8.0}}
    config.param_scheduler, config.find_unused_parameters = None, finds_unused
    config.default_hooks.checkpoint = None
    if options is not None:
        config.default_hooks.fuse = {'type': 'mmsyncnorm.FuseNormHook', **options}
    with replayed_parts() as served, mmengine_objects_allowed():
        runner = start(rank, config)
        runner.register_hook(hook)
        model = runner.train()
    torch.distributed.barrier()
    is_torchs = any(isinstance(layer, nn.SyncBatchNorm) for layer in model.modules())
    assert is_torchs == (options is None)
    assert ('backbone' in served) == bool(options and options.get('graphs'))
    return hook.updates


@pytest.mark.parametrize('name', MODELS)
def test_updates(ranks, small_config, name):
    package, *lines = MODELS[name]
    path = small_config(package, stock_path(name))
    append(path, *lines, "work_dir += '/run'", 'val_cfg = val_dataloader = val_evaluator = None')

    def updates(*arguments):
        first, second = ranks(2, 'gpu').run(updates_in_a_run, path, *arguments)
        assert len(first) == STEPS and all(map(torch.equal, first, second))
        return first

    expected = updates(None, False, False)
    # In half precision, ours may be twice as far from float32 as torch's own layers are.
    limits = {False: 1e-4, True: 2 * max(map(error, updates(None, True, False), expected))}
    assert limits[True] < 0.2
    for options, amp, finds_unused in RUNS:
        found = updates(options, amp, finds_unused)
        assert max(map(error, found, expected)) < limits[amp], options
