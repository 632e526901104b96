"""The hook's ``graphs`` in real mmseg and mmdet."""

import pytest
import torch
from benchmarks.stock_models import CONFIGS, config_of
from benchmarks.training import do_without_compiled_mmcv
from mmengine import Config, DefaultScope
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import MODELS
from support.backends import needs_two_gpus
from support.graphs import Net, compare, replayed_parts
from support.models import flat
from support.stock import NARROW, SMALL_RTMDET, append, log_of, start, stock_path
from support.truth import error
from torch import nn

from mmsyncnorm import FuseNormHook
from mmsyncnorm.compat.dispatch import Observer
from mmsyncnorm.launch.checkpoints import mmengine_objects_allowed, read_checkpoint
from mmsyncnorm.preview.labels import keep_the_size, labelled_batch
from mmsyncnorm.preview.models import build_model
from mmsyncnorm.replay import release

pytestmark = needs_two_gpus


def train(rank, path, options, settings):
    do_without_compiled_mmcv()
    config = Config.fromfile(path)
    config.merge_from_dict({'default_hooks.fuse': {'type': 'mmsyncnorm.FuseNormHook', **options}})
    config.merge_from_dict(settings)
    with replayed_parts() as served, mmengine_objects_allowed():
        runner = start(rank, config)
        model = runner.train().module
    torch.distributed.barrier()
    assert getattr(model.forward, 'pool', None) is None
    return served, log_of(runner)


def weights_after(ranks, path, folder, options, last, **settings):
    """Return the checkpoint, and the parts that were replayed."""
    group = ranks(2, 'gpu')
    (served, log), _ = group.run(train, path, options, {'work_dir': str(folder), **settings})
    assert ('as CUDA graphs' in log) == options['graphs']
    return read_checkpoint(folder / last, for_runner=True), served


def test_pspnet_resumes_validates_and_saves_as_without_graphs(ranks, small_config, tmp_path):
    path = append(
        small_config('mmseg', stock_path('pspnet')),
        f'model.update({NARROW["pspnet"]})',
        'train_cfg = dict(max_iters=12, val_interval=8)',
        'optim_wrapper = dict(optimizer=dict(lr=1e-4))',
        'train_dataloader = dict(train_dataloader, batch_size=2)',
    )
    begun, short = tmp_path / 'first', {'train_cfg.max_iters': 2}
    first, _ = weights_after(ranks, path, begun, {'graphs': False}, 'iter_2.pth', **short)
    resume, found, updates = {'resume': True, 'load_from': str(begun / 'iter_2.pth')}, [], []
    for graphs in (False, True):
        folder, options = tmp_path / str(graphs), {'graphs': graphs, 'channels_last': True}
        checkpoint, served = weights_after(ranks, path, folder, options, 'iter_12.pth', **resume)
        found.append(flat(checkpoint['state_dict'].values()))
        weights = [name for name in first['state_dict'] if name.endswith(('weight', 'bias'))]
        updates.append(flat(checkpoint['state_dict'][n] - first['state_dict'][n] for n in weights))
    # Steps 7 and 8, and those after the validation but the first.
    assert served == ['backbone', 'decode_head'] * 5
    assert error(found[1], found[0]) < 1e-5 and error(updates[1], updates[0]) < 1e-3
    with DefaultScope.overwrite_default_scope('mmseg'):
        stock = MODELS.build(Config.fromfile(path).model)
    stock.load_state_dict(checkpoint['state_dict'])
    assert flat(stock.state_dict().values()).equal(found[1])


def test_rtmdet_and_its_ema_are_as_without_graphs(ranks, small_config, tmp_path):
    path = append(small_config('mmdet', stock_path('rtmdet')), *SMALL_RTMDET)
    append(path, 'val_cfg = val_dataloader = val_evaluator = None')  # It needs mmcv's NMS.
    settings, found = {'train_cfg.max_epochs': 4}, []
    for graphs in (False, True):
        options = {'graphs': graphs, 'channels_last': True}
        checkpoint, served = weights_after(
            ranks, path, tmp_path, options, 'epoch_4.pth', **settings
        )
        found.append([flat(checkpoint[key].values()) for key in ('state_dict', 'ema_state_dict')])
        # AdamW's running mean of the gradients, which the warm-up's tiny rate does not scale.
        found[-1].append(flat(s['exp_avg'] for s in checkpoint['optimizer']['state'].values()))
    assert served[-3:] == ['backbone', 'neck', 'bbox_head']
    # The two traced steps run unfused, and this narrow net magnifies their other rounding.
    assert max(map(error, *found)) < 1e-3


class Counter(Observer):
    """Views and allocations launch nothing."""

    launches = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        allocates = 'empty' in operator.__name__ or 'resize_' in operator.__name__
        self.launches += not (operator.is_view or allocates)
        return operator(*args, **(kwargs or {}))


def step(model, batch):
    model.zero_grad()
    losses = model(**model.data_preprocessor(dict(batch), True), mode='loss')
    model.parse_losses(losses)[0].backward()


def launches_in_a_step(model, batch):
    with Counter() as counter:
        step(model, batch)
    return counter.launches


@pytest.mark.parametrize(
    'name, parts, most_outside',
    [
        ('PSPNet-R50', {'backbone', 'decode_head', 'auxiliary_head'}, 0.18),
        ('HRNet-18', {'backbone', 'decode_head'}, 0.05),
        ('RetinaNet-R50', {'backbone', 'neck', 'bbox_head'}, 0.6),
    ],
)
def test_what_stays_outside_the_graphs(name, parts, most_outside):
    config = config_of(*CONFIGS[name])
    model = revert_sync_batchnorm(build_model(config)).cuda().train()
    keep_the_size(model, CONFIGS[name][0])
    batch = labelled_batch(config, CONFIGS[name][0], (3, 64, 64), 2)
    stock = launches_in_a_step(model, batch)
    with replayed_parts() as served:
        FuseNormHook(graphs=True).prepare(model)
        for _ in range(5):
            step(model, batch)
        outside = launches_in_a_step(model, batch)
        release(model)
    print(f'{name}: {outside} of {stock} outside')  # For docs/graphs.md.
    assert parts <= set(served) and outside <= most_outside * stock


class Wrapped(nn.Module):
    def __init__(self, package, config):
        super().__init__()
        with DefaultScope.overwrite_default_scope(package):
            self.inner = revert_sync_batchnorm(MODELS.build(config))

    def forward(self, x):
        return self.inner(x)[-1]


def test_dropblock_goes_on_counting():
    block = {'type': 'DropBlock', 'drop_prob': 0.5, 'block_size': 3, 'warmup_iters': 8}
    plugin = {'cfg': block, 'stages': (False, True), 'position': 'after_conv1'}
    config = {
        'type': 'ResNet',
        'depth': 50,
        'base_channels': 2,
        'num_stages': 2,
        'norm_eval': False,
    }
    config |= {'strides': (1, 1), 'dilations': (1, 1), 'out_indices': (1,), 'plugins': [plugin]}

    def step(model, number):
        model(torch.randn(2, 3, 32, 32).cuda()).sin().mean().backward()
        return torch.tensor(model.inner.layer2[0].drop_block.iter_cnt, device='cuda')

    served = compare(Wrapped('mmdet', config), step, 7, 1e-4)[-1]
    assert 'inner.layer1' in served and not any('drop_block' in path for path in served)


def test_the_ema_head_goes_on_moving_its_bases():
    config = {
        'type': 'EMAHead',
        'in_channels': 4,
        'channels': 4,
        'ema_channels': 4,
        'num_classes': 3,
    }
    config |= {'num_bases': 3, 'num_stages': 2, 'norm_cfg': {'type': 'BN'}}

    head = Wrapped('mmseg', config)
    head.register_forward_pre_hook(lambda _, inputs: (inputs,))  # It takes a list of levels.
    assert compare(Net(head=head), tolerance=1e-4)[-1] == ['backbone']
