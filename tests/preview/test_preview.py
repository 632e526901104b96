"""``python -m mmsyncnorm CONFIG``."""

import io
import re
import sys
from unittest import mock

import pytest
import torch
from mmcv.cnn import ConvModule
from mmengine import Config
from mmengine.model import BaseModel
from mmengine.registry import HOOKS, MODELS
from support.commands import ROOT, run
from torch import nn
from torch.utils.checkpoint import checkpoint

from mmsyncnorm import preview_model
from mmsyncnorm.__main__ import main
from mmsyncnorm.exchange.ranks import LayerExchange
from mmsyncnorm.fusion.recipes import FromNorm, Recipe
from mmsyncnorm.ops.native import NativePasses
from mmsyncnorm.preview import trial
from mmsyncnorm.preview.agreement import Yardstick, verdict_of
from mmsyncnorm.preview.any_model import workload_of_model
from mmsyncnorm.preview.contenders import stock


class Block(nn.Module):
    def __init__(self, norm_cfg):
        super().__init__()
        self.first = ConvModule(8, 8, 3, padding=1, norm_cfg=norm_cfg)
        self.last = ConvModule(8, 8, 3, padding=1, norm_cfg=norm_cfg, act_cfg=None)
        nn.init.zeros_(self.last.norm.weight)

    def forward(self, x):
        return (self.last(self.first(x)) + x).relu()


@MODELS.register_module(force=True)
class Previewed(BaseModel):
    def __init__(self, norm='SyncBN', depth=2, needs_labels=False, with_cp=False, init_cfg=None):
        super().__init__(init_cfg=init_cfg)
        norm_cfg, self.needs_labels, self.with_cp = {'type': norm}, needs_labels, with_cp
        self.stem = ConvModule(3, 8, 3, norm_cfg=norm_cfg, act_cfg={'type': 'PReLU'})
        self.blocks = nn.Sequential(*(Block(norm_cfg) for _ in range(depth)))
        self.head = nn.Sequential(nn.Dropout(0.5), ConvModule(8, 4, 1, norm_cfg=norm_cfg))

    def extract_feat(self, images):
        x = self.stem(images)
        return checkpoint(self.blocks, x, use_reentrant=True) if self.with_cp else self.blocks(x)

    def forward(self, inputs, data_samples=None, mode='tensor'):
        count = len(data_samples) if self.needs_labels else 0
        return {'logits': self.head(self.extract_feat(inputs)), 'count': count}


@pytest.fixture
def config(tmp_path):
    path = tmp_path / 'config.py'
    missing = {'type': 'Pretrained', 'checkpoint': str(tmp_path / 'missing.pth')}
    path.write_text(f"model = dict(type='Previewed', init_cfg={missing})\n")
    return path


@pytest.fixture
def preview(config, capsys):
    def preview(*options, path=config, status=0):
        arguments = path, '--shape', 4, 3, 34, 34, '--steps', 1, *options
        with mock.patch('torch.cuda.is_available', lambda: False):
            assert main(list(map(str, arguments))) == status
        return capsys.readouterr().out

    return preview


def add_to(config, text):
    config.write_text(f'{config.read_text()}{text}\n')


def table_of(output):
    """Time, held, peak and total, by row."""
    rows = re.findall(r'^((?:stock|ours).*?)  +(\d.*)', output, re.MULTILINE)
    return {name: list(map(float, re.findall(r'\d+\.\d', cells))) for name, cells in rows}


def held_saving(output, row='ours'):
    return -int(re.findall(r'([-+]\d+)%', re.search(f'^{row}  .*', output, re.MULTILINE)[0])[1])


def agrees(model, *shape, **options):
    return preview_model(model, torch.randn(shape), steps=1, **options).agrees


@pytest.mark.parametrize(
    'options',
    [
        (),
        ('--amp', '--channels-last'),
        ('--cfg-options', 'model.norm=inplaceABNSync'),
        ('--cfg-options', 'model.norm=naiveSyncBN2d'),
    ],
)
def test_it_reports_savings_norms_and_agreement(preview, options):
    output = preview(*options)
    assert 'Norms: 6 found, 6 converted, 5 fused.' in output and '2 fused with add + relu' in output
    assert '1 left, such as stem.bn: ' in output
    assert 'Ours agrees with stock.' in output and 'No labels can be made up' in output
    assert ('bfloat16 gradients' in output) == ('--amp' in options)
    layout = ', channels_last=True' * ('--channels-last' in options)
    assert len(table_of(output)) == (3 if layout else 5)
    assert 25 < held_saving(output, f'ours{layout}') < 60
    assert held_saving(output, f'ours, recompute=False{layout}') < 15


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_each_row_is_printed_before_the_next_is_measured(preview, capsys):
    printed, real = [], trial.measure

    def measure(*arguments):
        printed.append(capsys.readouterr())
        real(*arguments)

    with mock.patch.object(trial, 'measure', measure):
        last = preview('--steps', 3)
    assert [len(table_of(each.out)) for each in printed] == [0, 1, 1, 1, 1]
    assert re.search(r'^ours.*  \d+\.\d +[-+]\d+% +\d+% .* yes$', last, re.MULTILINE)
    assert 'spread' in printed[0].out and not any(each.err for each in printed)


def test_a_terminal_shows_which_row_is_running(preview, monkeypatch):
    monkeypatch.setenv('TERM', 'xterm')
    with mock.patch('sys.stderr', Terminal()) as terminal:
        output = preview('--channels-last')
    assert all(name in terminal.getvalue() for name in table_of(output))
    assert len(table_of(output)) == 3 and '\x1b' not in output


def test_the_last_line_can_be_pasted_into_the_config(preview, config):
    add_to(config, preview().splitlines()[-1].strip())
    hook = HOOKS.build(Config.fromfile(config).default_hooks.fuse)
    assert type(hook).__name__ == 'FuseNormHook'


@pytest.mark.parametrize('entry', ['custom_hooks = [{}]', 'default_hooks = dict(fuse={})'])
def test_the_configs_own_hook_comes_first_and_keeps_its_sync(preview, config, entry):
    hook = {'type': 'FuseNormHook', 'recompute': False, 'sync': True, 'priority': 'HIGH'}
    add_to(config, entry.format(hook))
    output = preview('--cfg-options', 'model.norm=BN')
    assert list(table_of(output))[:2] == ['stock', 'ours, recompute=False']
    assert 'sync=True' in output.splitlines()[-1]


@pytest.mark.parametrize('norm, exchanges', [('SyncBN', True), ('BN', False)])
def test_synchronised_norms_make_their_exchanges(preview, norm, exchanges):
    real = LayerExchange.send
    with mock.patch.object(LayerExchange, 'send', autospec=True, side_effect=real) as send:
        output = preview('--cfg-options', f'model.norm={norm}')
    assert send.called == exchanges == ('as in a group of one' in output)
    assert not torch.distributed.is_initialized()


def test_it_takes_the_batch_and_the_amp_of_the_config_unless_flags_override(config, capsys):
    pipeline = [{'type': 'RandomCrop', 'crop_size': (24, 24)}]
    add_to(config, f'train_dataloader = dict(batch_size=5, dataset=dict(pipeline={pipeline}))')
    add_to(config, "optim_wrapper = dict(type='AmpOptimWrapper', dtype='bfloat16')")
    main([str(config), '--steps', '1'])
    assert capsys.readouterr().out.startswith('Previewed on 5x3x24x24, bfloat16\n')
    main([str(config), '--steps', '1', '--amp', 'off', '--shape', '3', '3', '9', '9'])
    assert capsys.readouterr().out.startswith('Previewed on 3x3x9x9, float32\n')


def test_it_compiles_as_the_config_does_unless_the_flag_overrides(preview, config):
    add_to(config, "compile = dict(backend='eager')")
    with mock.patch('torch.compile', side_effect=lambda function, **_: function) as compiler:
        assert 'compiled' not in preview('--no-compile') and not compiler.called
        output = preview()
    assert output.splitlines()[0].endswith('float32, compiled')
    assert [call.kwargs for call in compiler.mock_calls] == [{'backend': 'eager'}] * 3
    assert list(table_of(output)) == ['stock', 'ours', 'ours, channels_last=True']


def test_the_runners_checkpointing_is_on_in_every_row(preview):
    output = preview('--cfg-options', 'activation_checkpointing=[blocks]')
    held, before = ([row[1] for row in table_of(each).values()] for each in (output, preview()))
    assert all(a < b for a, b in zip(held, before, strict=True))


def test_a_model_that_needs_labels_gives_its_features(preview):
    output = preview('--cfg-options', 'model.needs_labels=True')
    assert 'runs extract_feat' in output and '6 converted, 4 fused' in output
    assert '1 left, such as head.1.bn: it has not run' in output


def test_statistics_that_a_checkpoint_moves_twice_are_no_disagreement(preview):
    assert 'float32 running statistics' in preview('--cfg-options', 'model.with_cp=True')


def test_a_slightly_wrong_gradient_disagrees(preview):
    real = NativePasses.gradients

    def slightly_wrong(*arguments):
        dx, *others = real(*arguments)
        return dx * 1.01, *others

    with mock.patch.object(NativePasses, 'gradients', slightly_wrong):
        output = preview('--cfg-options', 'model.norm=BN', status=1)
    assert 'DISAGREE' in output and re.search('gradients.*beyond their own limits: ', output)
    assert not re.search('outputs.*beyond', output) and 'There is no line to paste' in output


def test_a_fault_behind_a_zero_weight_and_after_the_first_steps_disagrees(preview):
    real = Recipe.unpack

    def wrong_inside_a_block(recipe):
        is_a_norm = isinstance(recipe, FromNorm) and not recipe.sources
        is_inside = is_a_norm and recipe.record.plan.options.activation
        return real(recipe) * (1.05 if is_inside and recipe.check.steps > 1 else 1)

    with mock.patch.object(Recipe, 'unpack', wrong_inside_a_block):
        assert re.search(r'beyond their own limits: .*blocks.\*.last.conv', preview(status=1))


@pytest.mark.parametrize('depth, side', [(1, 4), (3, 7), (3, 20), (8, 40), (24, 12)])
def test_rounding_and_kinks_are_no_disagreement(depth, side):
    assert agrees(Previewed(depth=depth), 3, 3, side, side)


def test_norms_of_two_values_are_no_disagreement_in_half_precision():
    for width in range(20, 28):
        pooled = [ConvModule(width, width, 1, norm_cfg={'type': 'BN'}) for _ in range(2)]
        model = nn.Sequential(nn.Conv2d(3, width, 3), nn.AdaptiveAvgPool2d(1), *pooled)
        assert agrees(model, 2, 3, 8, 8, amp=torch.bfloat16) is not False


def test_a_fault_of_half_precision_alone_disagrees(preview):
    real = NativePasses.gradients

    def overflowing(*arguments):
        dx, *others = real(*arguments)
        return dx * (torch.inf if dx.dtype == torch.bfloat16 else 1), *others

    with mock.patch.object(NativePasses, 'gradients', overflowing):
        output = preview('--amp', '--cfg-options', 'model.norm=BN', status=1)
    assert re.findall(r'(\w+ \w+) +differ.*beyond', output) == ['bfloat16 gradients']


def test_a_difference_gets_more_nudges_before_it_counts():
    """The first nudge may fail to move a value across the kink that rounding has crossed."""
    real = Yardstick._nudged

    def idle_at_first(yardstick, size):
        return real(yardstick, 30 * size * (yardstick.directions > 0))

    workload = workload_of_model(Previewed(), torch.randn(3, 3, 9, 9), torch.device('cpu'))
    with mock.patch.object(Yardstick, '_nudged', idle_at_first):
        yardstick = Yardstick(workload, stock(workload.device, False))
        assert yardstick.is_conclusive and yardstick.directions == 1
        assert verdict_of(yardstick.judge([real(yardstick, 2e-5)])) and yardstick.directions == 2


def test_a_dropout_that_is_off_does_not_stand_in_the_way_of_fusion():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Dropout(0), nn.ReLU())
    assert preview_model(model, torch.randn(2, 3, 8, 8), steps=1).fastest.fused == 1


def test_a_chaotic_model_is_undecided():
    class Chaos(nn.Module):
        def forward(self, x):
            return (1e7 * x).sin()

    model = nn.Sequential(nn.BatchNorm2d(3), Chaos())
    assert agrees(model, 2, 3, 16, 16) is None


@pytest.mark.parametrize(
    'text, options, message',
    [
        ('', (), 'defines no model'),
        ('model = dict(', (), 'Cannot read the config'),
        ('model = dict(type=Unquoted)', (), "Cannot use the config.*'Unquoted' is not defined"),
        ("model = dict(type='Unknown')", (), 'Cannot build the model.*Unknown'),
        ('model = 3', (), 'Cannot build the model'),
        (None, ('--cfg-options', 'model.width=3'), 'Cannot build the model.*width'),
        (None, ('--shape', 2, 5, 8, 8), r'fails on inputs of shape 2x5x8x8.*--shape'),
        (None, ('--shape', 1, 3, 3, 3), 'more than 1 value per channel.*--shape'),
        (None, ('--cfg-options', 'default_hooks.fuse.recompute=3'), 'recompute is 3'),
        (None, ('--cfg-options', 'optim_wrapper.optimizer.type=Unknown'), 'build the optimiser'),
        (None, ('--amp', 'float16'), 'needs a GPU'),
    ],
)
def test_bad_input_gets_an_error(preview, config, text, options, message):
    if text is not None:
        config.write_text(text)
    with pytest.raises(SystemExit, match=f'(?s)^error: .*{message}'):
        preview(*options)


@pytest.mark.parametrize('argv', [['--channels-last'], ['x.py', '--shape', '2', '0']])
def test_bad_options_are_refused(argv):
    with pytest.raises(SystemExit, match='2'):
        main(argv)


@pytest.mark.slow
def test_the_command_runs_a_shipped_config_with_no_options():
    output = run(sys.executable, '-m', 'mmsyncnorm', ROOT / 'configs/digits/naive_sync_bn.py')
    assert output.startswith('DigitsNet on 2x1x256x256') and '3 fused with relu' in output
