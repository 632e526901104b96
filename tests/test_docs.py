"""The docs' Python snippets run. The guide's need mmseg, and run in tests/stock."""

import re

import pytest
import torch
from support.commands import ROOT, snippets

import mmsyncnorm
from mmsyncnorm.openmmlab.registry import LAYERS

PAGES = [ROOT / 'README.md', *sorted((ROOT / 'docs').glob('*.md'))]


@pytest.mark.parametrize(
    'page',
    [
        'README.md',
        'docs/preview.md',
        'docs/layers.md',
        'docs/whitening.md',
        'docs/fuse.md',
        'docs/convert.md',
        'docs/compile.md',
        'docs/graphs.md',
        'docs/channels-last.md',
    ],
)
def test_snippets_run(page):
    if page == 'README.md':
        pytest.importorskip('torchvision')
    if page == 'docs/compile.md' and torch.__version__ < '2.5':
        pytest.skip('a synchronised model is one graph from torch 2.5')
    blocks, scope = snippets(page, 'python'), {}
    assert blocks
    for block in blocks:
        exec(block, scope)
    assert 'norm_cfg' not in scope or scope['norm_cfg']['type'] in LAYERS


def anchors_of(page):
    headings = re.findall(r'^#+ (.*)', page.read_text(), re.MULTILINE)
    return {re.sub(r'[^\w -]', '', heading.lower()).replace(' ', '-') for heading in headings}


def test_links_lead_somewhere():
    links = [
        (page.parent / (file or page.name), anchor)
        for page in PAGES
        for file, anchor in re.findall(r'\]\(([^)#:]*)#?([^):]*)\)', page.read_text())
    ]
    assert links and not [file for file, _ in links if not file.exists()]
    assert not [
        (file.name, anchor) for file, anchor in links if anchor and anchor not in anchors_of(file)
    ]


def test_every_public_name_is_documented():
    text = ''.join(page.read_text() for page in PAGES)
    names = {*mmsyncnorm.__all__, *mmsyncnorm.functional.__all__, *LAYERS} - {'__version__'}
    assert not [name for name in names if name not in text]
