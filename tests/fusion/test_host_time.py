"""The Python calls into the package in a step, which no noise moves and a GPU waits for."""

import sys

import pytest
import torch
from benchmarks import host_time

import mmsyncnorm

# For each norm. An older torch adds a few wrappers.
MOST_CALLS = {
    'convert': 25,
    'fuse(recompute=False)': 32,
    'fuse()': 52,
    'fuse(), with no block traced': 66,
}
SPARE = 0 if torch.__version__ >= '2.8' else 9


def calls_for_each_norm(step):
    files = []
    sys.setprofile(
        lambda frame, event, _: event == 'call' and files.append(frame.f_code.co_filename)
    )
    try:
        step()
    finally:
        sys.setprofile(None)
    return sum(name.startswith(mmsyncnorm.__path__[0]) for name in files) / (3 * host_time.BLOCKS)


@pytest.mark.parametrize('changes_shapes', [False, True])
@pytest.mark.parametrize('name', MOST_CALLS)
def test_calls_in_a_step(name, changes_shapes):
    x = torch.randn(2, host_time.CHANNELS, 4, 4)
    step = host_time.step_of(host_time.models()[name], [x], changes_shapes)
    for _ in range(3):
        step()
    assert calls_for_each_norm(step) <= MOST_CALLS[name] + SPARE
