"""The graphs' memory, as torch's allocator counts it."""

import gc
import weakref
from unittest import mock

import torch
import torch.nn.functional as F
from support.backends import needs_gpu
from support.graphs import Net, images, loss_of, stage
from torch import nn

from mmsyncnorm import convert, fuse
from mmsyncnorm.replay import cuda, release, replayer

pytestmark = needs_gpu


def graphed(model, recompute=True):
    return fuse(convert(model.cuda()), recompute, graphs=True)


def pool_after(model, sides):
    for side in sides:
        loss_of(model, images(side=side)).backward()
    return model.forward.pool.size


def test_the_pool_is_sized_by_the_recomputing_step():
    def deep_net():
        return Net(backbone=stage().extend(stage()).extend(stage()), head=stage().extend(stage()))

    sizes = [pool_after(graphed(deep_net(), r), [176] * 5) for r in (True, False)]
    assert sizes[0] < 0.8 * sizes[1]


def test_many_shapes_take_the_memory_of_the_largest(monkeypatch, caplog):
    monkeypatch.setattr(replayer, 'MOST_SHAPES', 3)
    largest, model = pool_after(graphed(Net()), [96] * 5), graphed(Net())
    sides = [side for side in (92, 96, 95, 94, 93) for _ in range(5)]
    assert pool_after(model, sides) <= 1.1 * largest
    assert len(model.forward.captured_steps) == 3 and 'only 3 input shapes' in caplog.text


def test_releasing_leaves_no_graph_and_no_memory_though_the_loss_is_alive():
    model = graphed(Net())
    size = pool_after(model, [6] * 5)
    loss, graphs = loss_of(model, images()), list(map(weakref.ref, model.forward.pool.graphs))
    gc.collect(), torch.cuda.empty_cache()
    reserved = torch.cuda.memory_reserved()
    release(model)
    assert [graph() for graph in graphs] == [None] * 4
    assert torch.cuda.memory_reserved() <= reserved - size < reserved
    loss.backward()


def test_a_stream_is_used_again_but_never_by_two_pools_at_once():
    """cuBLAS keeps a workspace for each."""
    first, second = graphed(Net()), graphed(Net())
    pool_after(first, [6] * 5), pool_after(second, [6] * 5)
    stream = first.forward.pool.stream
    release(first), pool_after(first, [6] * 3)
    assert first.forward.pool.stream == stream != second.forward.pool.stream


def test_the_graphs_make_way_for_an_eager_step_on_a_full_card(caplog):
    model = graphed(Net())
    pool_after(model, [6] * 6)
    gc.collect(), torch.cuda.empty_cache()
    model.forward.pool.size = torch.cuda.memory_reserved()
    with mock.patch.object(torch.cuda, 'mem_get_info', lambda _: (0, 0)):
        loss_of(model, images(1)).backward()
    assert model.forward.pool is None and 'freed to make room' in caplog.text


class Enlarges(nn.Module):
    def forward(self, y):
        y = F.interpolate(y, size=512)
        return (y.sin() * y.cos() + y).tanh().exp().mean([2, 3])


def test_a_head_with_few_large_kernels_stays_out_of_the_pool():
    model = graphed(Net(backbone=nn.Sequential(*(stage() for _ in range(8))), head=Enlarges()))
    assert pool_after(model, [6] * 5) < 2 * 4 * 512 * 512 * 4
    assert [part.path for part in model.forward.parts] == ['backbone']


def test_a_pool_begins_as_one_segment_whose_blocks_can_merge():
    pool = cuda.Pool(torch.device('cuda', 0))
    with pool.capture('A test'):
        pool.reserve(40 * 2**20)
        for sizes in [4] * 10, [30]:
            [torch.empty(size * 2**20, dtype=torch.uint8, device='cuda') for size in sizes]
        torch.zeros(1, device='cuda')
    assert pool.size == (40 + 2) * 2**20
    pool.close()
