"""Our configs, cut to depth 18, on small pictures in the layouts of Cityscapes and COCO."""

import json
import os
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from benchmarks.training import do_without_compiled_mmcv
from PIL import Image
from support.commands import ROOT

SMALL = {
    'mmseg': """
pipeline = [dict(type=step) for step in ('LoadImageFromFile', 'LoadAnnotations', 'PackSegInputs')]
loader = dict(num_workers=0, persistent_workers=False, batch_size=1)
train_dataloader = dict(dataset=dict(data_root=root, pipeline=pipeline), **loader)
val_dataloader = test_dataloader = train_dataloader
model = dict(
    pretrained=None,
    data_preprocessor=dict(size=(64, 64)),
    backbone=dict(depth=18),
    decode_head=dict(in_channels=512, channels=16, dropout_ratio=0),
    auxiliary_head=dict(in_channels=256, channels=16, dropout_ratio=0),
)
train_cfg = dict(max_iters=4, val_interval=4)
default_hooks = dict(logger=dict(interval=1), checkpoint=dict(interval=2))
""",
    'mmdet': """
pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='Resize', scale=(64, 64)),
    dict(type='LoadAnnotations'),
    dict(type='PackDetInputs'),
]
files = dict(data_root=root, ann_file='boxes.json', data_prefix=dict(img='leftImg8bit/train'))
loader = dict(num_workers=0, persistent_workers=False, batch_size=1)
train_dataloader = dict(dataset=dict(pipeline=pipeline, **files), **loader)
val_dataloader = train_dataloader
val_evaluator = dict(ann_file=root + '/boxes.json')
model = dict(
    backbone=dict(depth=18, init_cfg=None),
    neck=dict(in_channels=[64, 128, 256, 512], out_channels=16),
    bbox_head=dict(num_classes=1, in_channels=16, feat_channels=16, stacked_convs=1),
    test_cfg=dict(score_thr=0.0),
)
train_cfg = dict(max_epochs=2, val_interval=2)
default_hooks = dict(logger=dict(interval=1))
""",
}


def pytest_runtest_setup(item):
    """Tests on a card get by with mmcv-lite. The others need the compiled mmcv."""
    on_gpu = item.get_closest_marker('gpu')
    script = 'run_gpu_tests.sh' if on_gpu else 'run_openmmlab_tests.sh'
    packages = ['mmseg', 'mmdet'] if on_gpu else ['mmseg', 'mmdet', 'mmdet3d']
    missing = [package for package in packages if find_spec(package) is None]
    if missing and not os.environ.get('REQUIRE_OPENMMLAB'):  # Set where they must be there.
        pytest.skip(f'needs {", ".join(missing)}: run tools/{script}')
    if on_gpu and torch.cuda.is_available():
        do_without_compiled_mmcv()


@pytest.fixture(scope='session')
def data(tmp_path_factory):
    root, random = tmp_path_factory.mktemp('data'), np.random.default_rng(0)
    coco = {
        'info': {},
        'images': [],
        'annotations': [],
        'categories': [{'id': 1, 'name': 'person'}],
    }
    for index in range(4):
        picture = random.integers(0, 100, (64, 64, 3), np.uint8)
        labels, (x, y) = np.zeros((64, 64), np.uint8), random.integers(0, 24, 2).tolist()
        picture[y : y + 36, x : x + 36] += 150
        labels[y : y + 36, x : x + 36] = 11
        files = {'leftImg8bit': ('', picture), 'gtFine': ('_labelTrainIds', labels)}
        for split in ('train', 'val'):
            for kind, (suffix, array) in files.items():
                (root / kind / split).mkdir(parents=True, exist_ok=True)
                Image.fromarray(array).save(root / kind / split / f'{index}_{kind}{suffix}.png')
        size = {'width': 64, 'height': 64}
        coco['images'].append({'id': index, 'file_name': f'{index}_leftImg8bit.png', **size})
        box = {'bbox': [x, y, 36, 36], 'area': 36 * 36, 'category_id': 1, 'iscrowd': 0}
        coco['annotations'].append({'id': index + 1, 'image_id': index, **box})
    (root / 'boxes.json').write_text(json.dumps(coco))
    return root


@pytest.fixture
def small_config(data, tmp_path):
    def write(package, variant):
        """``variant`` is the end of one of our configs' names, or another config's path."""
        ours = isinstance(variant, str)
        (base,) = (ROOT / 'configs' / package).glob(f'*_{variant}.py') if ours else [variant]
        # mmengine reuses the scope of a run that had the same file name in the same second.
        path = tmp_path / f'{tmp_path.name}.py'
        settings = f'root = {str(data)!r}\nwork_dir = {str(tmp_path)!r}\nrandomness = dict(seed=0)'
        path.write_text(f'_base_ = {str(base)!r}\n{settings}\n{SMALL[package]}')
        return path

    return write
