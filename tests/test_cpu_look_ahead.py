"""What the CPU kernels ask for ahead of time. A wrong address changes no result, only the speed."""

import math

import pytest
import torch
from commands import compiled, run

LINE = 16  # Elements of float32.
# Counts of streams, and how far each looks ahead, as in cpu/processor.h.
STREAMS = [(4, 64), (4, 128), (4, 256), (2, 512), (1, 1024)]
# Rows, channels and positions, and the channels of a block.
PLANES = [((2, 4, 20_000), 2), ((8, 256, 784), 32), ((8, 1024, 49), 512)]


@pytest.fixture(scope='module')
def trace(tmp_path_factory):
    program = compiled('print_walk.cpp', tmp_path_factory.mktemp('walk'))

    def of(walk, shape, block_channels, streams):
        lines = run(program, walk, *shape, block_channels, *streams).splitlines()
        return [tuple(map(int, line.split())) for line in lines]

    return of


def share_of_lines_asked_for_in_time(steps):
    asked, was_asked = set(), {}
    for at, ahead in steps:
        was_asked.setdefault(at // LINE, at // LINE in asked)
        asked.add(ahead // LINE)
    return sum(was_asked.values()) / len(was_asked)


@pytest.mark.parametrize('streams', STREAMS)
@pytest.mark.parametrize('walk', ['reduce_columns', 'map_columns'])
@pytest.mark.parametrize(
    ('shape', 'channels'),
    [
        ((196, 2048, 1), 1024),
        ((392, 512, 1), 256),
        ((784, 320, 1), 160),
        ((4000, 64, 1), 64),  # Its rows are joined.
        ((128, 256, 49), 20),
    ],
)
def test_columns_ask_for_their_own_block(trace, walk, shape, channels, streams):
    steps = trace(walk, shape, channels, streams)
    _, all_channels, positions = shape
    assert max(ahead // positions % all_channels for _, ahead in steps) < channels
    assert share_of_lines_asked_for_in_time(steps) > 0.95


@pytest.mark.parametrize('streams', STREAMS)
@pytest.mark.parametrize(('shape', 'channels'), PLANES)
def test_a_reduction_of_planes_asks_for_what_it_will_read(trace, shape, channels, streams):
    assert share_of_lines_asked_for_in_time(trace('reduce_planes', shape, channels, streams)) > 0.95


@pytest.mark.parametrize('streams', STREAMS)
@pytest.mark.parametrize(('shape', 'channels'), [*PLANES, ((64, 16, 196), 2)])
def test_a_map_of_planes_looks_into_the_next_row_and_block(trace, shape, channels, streams):
    blocks = torch.arange(math.prod(shape)).view(shape).split(channels, 1)
    order = torch.cat([block.flatten() for block in blocks[:2]]).tolist()
    later = dict(zip(order, order[math.prod(streams) :]))
    at, ahead = zip(*trace('map_planes', shape, channels, streams))
    assert [later[element] for element in at] == list(ahead)
