"""The flags of tools/test.py that save and draw predictions, on real mmseg and mmdet."""

import pickle
from unittest import mock

import numpy as np
import pytest
import torch
from mmengine.visualization import Visualizer
from PIL import Image
from support.commands import evaluate, logged
from support.stock import NARROW, SMALL_RTMDET, append, stock_path


@pytest.fixture(autouse=True)
def own_visualizer(monkeypatch):
    """mmengine would reuse the one that an earlier test's Runner made under the same name."""
    for kind in Visualizer, *Visualizer.__subclasses__():
        monkeypatch.setattr(kind, '_instance_dict', {})


@pytest.fixture
def checkpoint(tmp_path):
    """The predictions of an untrained model will do."""
    torch.save({'state_dict': {}, 'meta': {}}, tmp_path / 'empty.pth')
    return tmp_path / 'empty.pth'


@pytest.fixture
def pspnet(small_config):
    path = small_config('mmseg', stock_path('pspnet'))
    each_picture = 'default_hooks["visualization"] = dict(interval=1)'
    return append(path, f'model.update({NARROW["pspnet"]})', each_picture)


def test_mmseg_writes_label_maps_and_drawings(pspnet, checkpoint, tmp_path):
    options = '--out', tmp_path / 'labels', '--show-dir', tmp_path / 'drawn'
    assert logged('mIoU', evaluate(pspnet, checkpoint, tmp_path / 'run', *options))
    labels = [np.array(Image.open(path)) for path in tmp_path.glob('labels/*.png')]
    assert [each.shape for each in labels] == [(64, 64)] * 4 and np.max(labels) < 19
    assert len(list(tmp_path.glob('drawn/**/*.png'))) == 4


def test_show_opens_each_picture_for_the_time_given(pspnet, checkpoint, tmp_path):
    with mock.patch.object(Visualizer, 'show') as window:
        evaluate(pspnet, checkpoint, tmp_path / 'run', '--show', '--wait-time', 0.5)
    assert [call.kwargs['wait_time'] for call in window.call_args_list] == [0.5] * 4


def test_mmdet_writes_a_pickle_of_boxes_and_drawings(small_config, checkpoint, tmp_path):
    config = append(small_config('mmdet', stock_path('rtmdet')), *SMALL_RTMDET)
    append(config, '_base_.custom_hooks.pop(0)  # The checkpoint has no EMA.')
    options = '--out', tmp_path / 'boxes.pkl', '--show-dir', 'drawn'
    assert logged('coco/bbox_mAP', evaluate(config, checkpoint, tmp_path / 'run', *options))
    samples = pickle.loads((tmp_path / 'boxes.pkl').read_bytes())
    assert [sample['img_id'] for sample in samples] == [0, 1, 2, 3]
    assert all(len(each['pred_instances']['bboxes']) for each in samples)
    assert not any('gt_instances' in sample for sample in samples)
    assert len(list(tmp_path.glob('run/*/drawn/*.png'))) == 4
