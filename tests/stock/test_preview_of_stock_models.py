"""The preview and its benchmark, on real mmseg and mmdet."""

import re
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from unittest import mock

import pytest
import torch
from mmengine import Config
from support.commands import ROOT, tool

from mmsyncnorm.__main__ import main
from mmsyncnorm.preview.contenders import Contender, entered, make_local
from mmsyncnorm.preview.steps import Step
from mmsyncnorm.preview.workloads import workload_of


def rows_of(model, capsys, *suites):
    tool('benchmark.py', '--suites', *suites, '--quick', '--threads', 1)
    lines = re.findall(rf'^\| {model} \|(.*)\|', capsys.readouterr().out, re.MULTILINE)
    return [[cell.strip() for cell in line.split('|')] for line in lines]


def test_the_benchmark_of_stock_models(capsys):
    ((_, norms, converted, fused, _, saved, *_, agree),) = rows_of('RTMDet-tiny', capsys, 'stock')
    assert norms == converted == fused == '76' and agree == 'yes' and int(saved[:-1]) >= 45


def test_the_benchmark_at_full_size(capsys):
    ((shape, _, saved, *_),) = rows_of('PIDNet-S', capsys, 'full-size')
    assert shape == '2x3x64x64' and int(saved[:-1]) >= 20


def stock_config(name):
    package, pattern = name.split('/', 1)
    return min(Path(import_module(package).__path__[0], '.mim/configs').glob(f'{pattern}.py'))


FEW_LAYERS = {'model.encoder.num_layers': 1, 'model.decoder.num_layers': 2, 'model.num_queries': 20}
SMALL = {**FEW_LAYERS, 'model.backbone.depth': 18, 'model.neck.in_channels': [128, 256, 512]}


@pytest.mark.parametrize(
    'name, settings, shape',
    [
        ('mmseg/pidnet/pidnet-s_*', {}, (6, 3, 1024, 1024)),
        ('mmseg/segformer/*b0*cityscapes-1024x1024', {}, (1, 3, 1024, 1024)),
        ('mmdet/yolox/yolox_nano_*', {}, (8, 3, 640, 640)),
        ('mmdet/rtmdet/rtmdet-ins_tiny_*', {}, (32, 3, 640, 640)),
        ('mmdet/detr/detr_r18_*', FEW_LAYERS, (2, 3, 800, 1333)),
        ('mmdet/deformable_detr/deformable-detr_r50_*', SMALL, (2, 3, 800, 1333)),
    ],
)
def test_a_stock_config_runs_its_own_step(name, settings, shape):
    config = Config.fromfile(stock_config(name))
    config.merge_from_dict(settings)
    workload, shrunken, _, (note,) = workload_of(config, torch.device('cpu'), torch.float32)
    assert workload.uses_train_step and note.endswith(f'--shape {" ".join(map(str, shape))}.')
    assert shrunken[0] == shape[0] and shrunken[2] < shape[2]
    with entered(Contender('stock', make_local), workload) as model:
        step = Step(replace(workload, batch_size=2), model)
        assert step()[0].isfinite() and step.optimiser.optimizer.state


def test_the_preview_of_dino(capsys):
    options = '--shape', '2', '3', '64', '96', '--steps', '1', '--channels-last', '--cfg-options'
    config = stock_config('mmdet/dino/dino-4scale_r50_8xb2-12e_coco')
    assert main([str(config), *options, *(f'{k}={v}' for k, v in SMALL.items())]) == 0
    output = capsys.readouterr().out
    assert 'train_step, on made-up labels' in output and "LayerNorm keeps torch's kernel" in output


def test_a_timm_backbone_is_built_with_no_download(tmp_path, capsys):
    import timm

    def create_model(real=timm.create_model, **options):
        assert not options['pretrained']
        return real(**options)

    (tmp_path / 'config.py').write_text(f"""
_base_ = {str(ROOT / 'configs/mmseg/pspnet_r50_sync.py')!r}
model = dict(
    backbone=dict(_delete_=True, type='TIMMBackbone', model_name='regnetx_002'),
    decode_head=dict(in_channels=152, channels=8),
    auxiliary_head=None,
)""")
    with mock.patch.object(timm, 'create_model', create_model):
        assert (
            main([str(tmp_path / 'config.py'), '--shape', '4', '3', '64', '64', '--steps', '1'])
            == 0
        )
    assert '49 found, 49 converted, 32 fused' in capsys.readouterr().out
