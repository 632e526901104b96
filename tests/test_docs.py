"""The docs' Python snippets run. The guide's need mmseg, and run in tests/openmmlab."""

import re

import pytest
from commands import ROOT, snippets

import mmsyncnorm
from mmsyncnorm.openmmlab.registry import LAYERS

PAGES = [ROOT / 'README.md', *sorted((ROOT / 'docs').glob('*.md'))]


@pytest.mark.parametrize(
    'page', ['README.md', 'docs/layers.md', 'docs/whitening.md', 'docs/fuse.md', 'docs/convert.md']
)
def test_snippets_run(page):
    blocks, scope = snippets(page, 'python'), {}
    assert blocks
    for block in blocks:
        exec(block, scope)
    assert 'norm_cfg' not in scope or scope['norm_cfg']['type'] in LAYERS


def test_links_lead_somewhere():
    links = [
        (page, link)
        for page in PAGES
        for link in re.findall(r'\]\(([^)#:]+)[)#]', page.read_text())
    ]
    assert links and not [link for page, link in links if not (page.parent / link).exists()]


def test_every_public_name_is_documented():
    text = ''.join(page.read_text() for page in PAGES)
    names = {*mmsyncnorm.__all__, *mmsyncnorm.functional.__all__, *LAYERS} - {'__version__'}
    assert not [name for name in names if name not in text]
