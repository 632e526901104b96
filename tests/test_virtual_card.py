"""Plain torch on a card. What works on a real one works on a virtual one, and what fails, fails."""

import copy

import pytest
import torch
import torch.distributed as dist
from support.backends import needs_gpu, needs_two_gpus
from support.commands import run
from torch import nn

pytestmark = needs_gpu


def small_model(*more):
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), *more, nn.ReLU(), nn.Flatten())


def test_gradients_are_those_of_a_cpu():
    on_cpu, x = small_model(), torch.randn(4, 3, 8, 8)
    on_card = copy.deepcopy(on_cpu).cuda()
    for model, images in (on_cpu, x), (on_card, x.cuda()):
        model(images).logsumexp(1).sum().backward()
    torch.testing.assert_close(on_card[0].weight.grad.cpu(), on_cpu[0].weight.grad)


@pytest.mark.parametrize('scale, overflows', [(8.0, False), (1e30, True)])
def test_the_loss_scaler_skips_only_a_step_that_overflows(scale, overflows):
    model = small_model().cuda()
    before = model[0].weight.clone()
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.cuda.amp.GradScaler(scale)
    with torch.autocast('cuda'):
        scores = model(torch.randn(4, 3, 8, 8, device='cuda'))
        loss = nn.functional.cross_entropy(scores, torch.arange(4, device='cuda'))
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scores.dtype == torch.float16 and torch.equal(model[0].weight, before) == overflows
    assert scaler.get_scale() == pytest.approx(scale / 2 if overflows else scale)


def test_torchs_own_graphs_agree_and_draw_anew_at_each_replay():
    eager = small_model(nn.Dropout()).cuda()
    sample = torch.randn(2, 3, 8, 8, device='cuda')
    graphed = torch.cuda.make_graphed_callables(copy.deepcopy(eager), (sample,))
    for seed in range(3):
        x = torch.randn_like(sample)
        for model in eager, graphed:
            torch.manual_seed(seed)
            model.zero_grad()
            model(x).sum().backward()
        torch.testing.assert_close(graphed[1].weight.grad, eager[1].weight.grad)


def test_a_capture_runs_nothing():
    x, graph = torch.zeros(4, device='cuda'), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x.add_(1)
    assert x.tolist() == [0] * 4
    graph.replay()
    assert x.tolist() == [1] * 4


def test_tensors_on_two_devices_do_not_mix():
    with pytest.raises(RuntimeError, match='same device'):
        torch.ones(2, device='cuda') + torch.ones(2)


def test_memory_runs_out():
    with pytest.raises(torch.cuda.OutOfMemoryError):
        torch.empty(2**42, dtype=torch.uint8, device='cuda')


# In a process of its own, since a failed capture leaves torch's generator and allocator in it.
CAPTURE_WAITS = """
import torch

x = torch.ones(4, device='cuda')
for wait in lambda: x.sum().item(), lambda: x[x > 0], lambda: torch.ones(4).cuda():
    try:
        with torch.cuda.stream(torch.cuda.Stream()), torch.cuda.graph(torch.cuda.CUDAGraph()):
            wait()
    except RuntimeError:
        print('refused')
"""


def test_a_capture_refuses_to_wait_for_the_card():
    assert run('python', '-c', CAPTURE_WAITS, CUDA_VISIBLE_DEVICES='0').count('refused\n') == 3


def gradient_under_ddp(rank):
    model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1).cuda())
    model(torch.full([1, 1], float(rank), device='cuda')).backward()
    return dist.get_backend(), model.module.weight.grad.item()


@needs_two_gpus
def test_ddp_averages_by_nccl(ranks):
    assert ranks(2, 'gpu').run(gradient_under_ddp) == [('nccl', 0.5)] * 2


def step_of_torchs_sync_batch_norm(rank, x, dy):
    x = x[rank].cuda().requires_grad_()
    y = nn.SyncBatchNorm(3).cuda()(x)
    y.backward(dy[rank].cuda())
    return y.detach().cpu(), x.grad.cpu()


@needs_two_gpus
def test_torchs_sync_batch_norm_equals_batch_norm_of_the_whole(ranks):
    x, dy = torch.randn(2, 7, 3, 4, 4)
    shards = ranks(2, 'gpu').run(step_of_torchs_sync_batch_norm, x.split(5), dy.split(5))
    y = nn.BatchNorm2d(3)(x.requires_grad_())
    y.backward(dy)
    torch.testing.assert_close([torch.cat(each) for each in zip(*shards)], [y, x.grad])
