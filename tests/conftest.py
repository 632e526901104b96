import gc

import pytest
import torch
from support import backends
from support.failure_list import FailureList
from support.ranks import Ranks

from mmsyncnorm.log import warn_once


def pytest_addoption(parser):
    parser.addoption('--failures', metavar='FILE', help='write the names of failing tests here')


def pytest_configure(config):
    if path := config.getoption('failures'):
        config.pluginmanager.register(FailureList(path))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        marks = list(item.iter_markers())
        if backends.needs_gpu.mark in marks or backends.needs_two_gpus.mark in marks:
            item.add_marker('gpu')


@pytest.fixture(autouse=True, scope='module')
def _quick_collections():
    """The preview collects garbage often, and would go through all that earlier files loaded."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    warn_once.cache_clear()


@pytest.fixture(params=backends.EVERY)
def every_backend(request):
    """Runs the test on each back end, and gives it the device to put its tensors on."""
    with backends.use(request.param) as device:
        yield device


@pytest.fixture(params=backends.EACH_KIND)
def device(request):
    """As ``every_backend``, with only the best of the CPU's instruction sets."""
    with backends.use(request.param) as device:
        yield device


@pytest.fixture(scope='session')
def ranks():
    """``ranks(size)`` gives running processes, which tests share."""
    running = {}

    def get(size, backend='gloo', **environment):
        key = size, 'nccl' if backend.startswith('gpu') else 'gloo', *environment.items()
        if key not in running or not running[key].is_alive():
            running[key] = Ranks(*key[:2], **environment)
        return running[key]

    yield get
    for group in running.values():
        group.close()
