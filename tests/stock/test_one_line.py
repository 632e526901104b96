"""Real mmseg, mmdet and timm models, through the real Runner on two ranks, with the one line."""

import copy
import math
import pkgutil
import sys
from unittest import mock

import pytest
import torch
from mmengine import Config, DefaultScope
from mmengine.model import BaseModel, revert_sync_batchnorm
from mmengine.registry import MODELS
from support.commands import command_on_a_rank, evaluate, logged, run, snippets, tool
from support.models import flat
from support.stock import NARROW, SMALL_RTMDET, STOCK, append, log_of, start, stock_path
from support.truth import error
from torch.nn.modules.batchnorm import _NormBase
from torch.utils._pytree import tree_flatten

from mmsyncnorm.launch.checkpoints import read_checkpoint
from mmsyncnorm.layers.base import ActivatedNorm

HOOK = {'type': 'mmsyncnorm.FuseNormHook'}
THE_LINE = snippets('docs/guide.md', 'python')[0].splitlines()[-1]
THE_OPTION = snippets('docs/guide.md', 'text')[0].split()


class Probe(BaseModel):
    """Gives a model a loss that adds up over samples, so that one big batch is the truth."""

    def __init__(self, name, dtype):
        super().__init__()
        torch.manual_seed(0)
        if name in STOCK:
            config = Config.fromfile(stock_path(name))
            config.merge_from_dict({'model': NARROW[name]})
            with DefaultScope.overwrite_default_scope(STOCK[name][0]):
                self.inner = MODELS.build(config.model)
        else:
            import timm

            self.inner = timm.create_model(name, num_classes=5, zero_init_last=False)
        self.to(getattr(torch, dtype))

    def init_weights(self):
        """The constructors' own weights leave no branch at zero."""

    def forward(self, images, mode):
        outputs = tree_flatten(self.inner(images))[0]
        return {'loss': sum(output.sin().sum() for output in outputs)}


def is_ours(model):
    norms = [m for m in model.modules() if isinstance(m, (_NormBase, torch.nn.GroupNorm))]
    return norms and all(isinstance(layer, ActivatedNorm) for layer in norms)


def summed_gradients(rank, name, hook, images, folder):
    config = Config(
        {
            'model': {'type': f'{__name__}.Probe', 'name': name, 'dtype': str(images.dtype)[6:]},
            'train_cfg': {'by_epoch': True, 'max_epochs': 1},
            'train_dataloader': {},
            # With these, the momentum is the sum of all steps' gradients.
            'optim_wrapper': {'optimizer': {'type': 'SGD', 'lr': 0.0, 'momentum': 1.0}},
            'default_hooks': {'fuse': hook, 'checkpoint': None, 'sampler_seed': None},
            'work_dir': str(folder),
        },
    )
    runner = start(rank, config)
    batches = [{'images': step[rank]} for step in images]
    runner._train_dataloader = torch.utils.data.DataLoader(batches, batch_size=None)
    model = runner.train().module
    state = runner.optim_wrapper.optimizer.state
    gradients = [state[p]['momentum_buffer'] for p in model.parameters() if p.requires_grad]
    assert is_ours(model)
    return flat(gradients), flat(model.buffers()), log_of(runner)


# In float32 a few values fall on the other side of a ReLU's kink, for any implementation.
@pytest.mark.parametrize(
    'sync, dtype, limit',
    [(False, torch.float32, 2e-2), (True, torch.float32, 2e-2), (True, torch.float64, 1e-8)],
)
@pytest.mark.parametrize('name', [*STOCK, 'regnety_002'])
def test_the_function_is_kept_or_is_one_big_batch(ranks, name, sync, dtype, limit, tmp_path):
    images = torch.randn(3, 2, 2, 3, 64, 64)  # Steps, ranks and samples.
    images[:, 1] += 1
    arguments = name, {**HOOK, 'sync': sync}, images.to(dtype), tmp_path
    (gradients, buffers, log), _ = ranks(2).run(summed_gradients, *arguments)

    stock = revert_sync_batchnorm(Probe(name, 'float64')).train()
    is_one_batch = sync or name in ('pspnet', 'rtmdet')  # The others have plain BN.
    copies = [stock] if is_one_batch else [stock, copy.deepcopy(stock)]
    for step in images.double():
        for model, batch in zip(copies, [step.flatten(0, 1)] if is_one_batch else step):
            (model(batch, 'loss')['loss'] / 2).backward()
    expected = sum(flat(p.grad for p in m.parameters() if p.requires_grad) for m in copies)
    assert error(gradients, expected) < limit
    assert error(buffers, flat(stock.buffers())) < limit / 1000
    assert ('fused with silu' if name == 'rtmdet' else 'fused with relu') in log


def train_and_test(rank, path):
    runner = start(rank, Config.fromfile(path))
    trained = runner.train().module
    tester = start(rank, Config.fromfile(path))
    tester._load_from = str(path.with_name('epoch_2.pth'))
    torch.distributed.barrier()
    metrics = tester.test()
    assert is_ours(trained) and is_ours(tester.model) and 'coco/bbox_mAP' in metrics
    return log_of(runner), trained.state_dict()


def with_the_line(name, folder):
    (path := folder / 'mine.py').write_text(f'_base_ = {str(stock_path(name))!r}\n{THE_LINE}')
    return path


def test_rtmdet_keeps_its_ema_and_its_pipeline_switch(ranks, small_config, tmp_path):
    path = append(small_config('mmdet', with_the_line('rtmdet', tmp_path)), *SMALL_RTMDET)
    (log, state), (_, other) = ranks(2).run(train_and_test, path)
    assert 'Using SyncBatchNorm' in log and 'with: CPU kernels' in log and 'fused with silu' in log
    assert 'Switch pipeline now!' in log and logged('coco/bbox_mAP', log)
    assert len(logged('loss', log)) == 4 and all(map(math.isfinite, logged('loss', log)))
    torch.testing.assert_close(state, other, rtol=0, atol=0)
    assert (
        read_checkpoint(tmp_path / 'epoch_2.pth', for_runner=True)['ema_state_dict']['steps'] == 4
    )


def log_of_a_training(ranks, config, folder, *options):
    arguments = 'train.py', config, '--work-dir', folder, *options
    assert ranks(2).run(command_on_a_rank, *arguments) == [None, None]
    return ''.join(path.read_text() for path in folder.glob('*/*.log'))


def test_pspnet_trains_alike_with_the_line_the_option_and_the_flag(ranks, small_config, tmp_path):
    narrow = f'model.update({NARROW["pspnet"]})'
    ways = {'line': (), 'option': THE_OPTION, 'flag': ('--fuse',)}
    for way, options in ways.items():
        base = stock_path('pspnet') if options else with_the_line('pspnet', tmp_path)
        config = append(small_config('mmseg', base), narrow)
        log = log_of_a_training(ranks, config, tmp_path / way, *options)
        assert 'with: CPU kernels' in log and '8 fused with add + relu' in log
        assert logged('mIoU', log) and all(map(math.isfinite, logged('loss', log)))
    first, *others = (
        read_checkpoint(tmp_path / way / 'iter_4.pth', for_runner=True)['state_dict']
        for way in ways
    )
    torch.testing.assert_close(others, [first] * 2, rtol=0, atol=0)
    refusal, _ = ranks(2).run(command_on_a_rank, 'train.py', config)
    assert 'needs GPUs. Pass --fuse' in refusal


SEGMENTATION_TTA = """
flips = [dict(type='RandomFlip', prob=probability) for probability in (0.0, 1.0)]
steps = [flips, [dict(type='LoadAnnotations')], [dict(type='PackSegInputs')]]
resize = dict(type='Resize', scale_factor=1.0, keep_ratio=True)
tta_pipeline = [pipeline[0], resize, dict(type='TestTimeAug', transforms=steps)]
"""


@pytest.mark.parametrize('name', ['pspnet', 'rtmdet'])
def test_test_time_augmentation_gives_the_stock_models_results(name, small_config, tmp_path):
    """PSPNet's config has its own augmentation. RTMDet's is taken out, to get mmdet's default."""
    path = small_config(STOCK[name][0], stock_path(name))
    if name == 'pspnet':
        append(path, SEGMENTATION_TTA, 'train_dataloader = dict(train_dataloader, batch_size=2)')
    else:
        append(path, *SMALL_RTMDET, 'tta_model = tta_pipeline = None')
    tool('train.py', path, '--fuse', '--work-dir', tmp_path / 'trained')
    checkpoint = max(tmp_path.glob('trained/*.pth'))
    owner, metric = {
        'pspnet': ('mmseg.models.EncoderDecoder', 'mIoU'),
        'rtmdet': ('mmdet.models.SingleStageDetector', 'coco/bbox_mAP'),
    }[name]
    real, images, features = pkgutil.resolve_name(owner).extract_feat, [], []

    def extract_feat(model, image):
        assert bool(is_ours(model)) == (len(images) >= 8)
        images.append(image), features.append(real(model, image))
        return features[-1]

    with mock.patch(f'{owner}.extract_feat', extract_feat):
        for folder, options in (('stock', ()), ('fused', ('--fuse',))):
            assert logged(metric, evaluate(path, checkpoint, tmp_path / folder, '--tta', *options))
    assert len(images) == 16 and torch.equal(images[0], images[1].flip(-1))  # Of four pictures.
    assert error(flat(tree_flatten(features[8:])[0]), flat(tree_flatten(features[:8])[0])) < 1e-5


UNIMPORTED = f"""
import sys
from mmengine.registry import HOOKS, init_default_scope
init_default_scope('mmseg')
assert 'mmsyncnorm' not in sys.modules
print(type(HOOKS.build({HOOK})))
"""


def test_the_line_needs_no_import():
    assert 'mmsyncnorm.openmmlab.hook.FuseNormHook' in run(sys.executable, '-c', UNIMPORTED)
