"""Trains with and without graphs, and compares all that comes of it."""

import copy
import random
from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
from torch import nn

from mmsyncnorm import convert, fuse
from mmsyncnorm.replay import release
from mmsyncnorm.replay.graphed import GraphedCall
from support.models import flat

FIRST_REPLAY = 4  # Counting steps from 0.


@contextmanager
def replayed_parts():
    """Gives the paths of the parts that are replayed for the model, in order."""
    served, apply = [], GraphedCall.apply

    def spy(call, inputs):
        served.append(call.part.path)
        return apply(call, inputs)

    with (
        torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False),
        mock.patch.object(GraphedCall, 'apply', spy),
    ):
        yield served


def stage(channels=4, norm=nn.BatchNorm2d):
    layers = [(nn.Conv2d(channels, channels, 3, 1, 1), norm(channels), nn.ReLU(True)) for _ in 'ab']
    return nn.Sequential(*layers[0], *layers[1])


class Net(nn.Module):
    """Like an OpenMMLab model, it takes more than tensors, so its children are the parts."""

    def __init__(self, **children):
        super().__init__()
        for name, child in ({'backbone': stage(), 'head': stage()} | children).items():
            self.add_module(name, child)

    def forward(self, x, samples=range(0)):
        return self.head(self.backbone(x))


def images(count=2, side=6):
    return torch.randn(count, 4, side, side).cuda()


def loss_of(model, x):
    return model(x, range(1)).float().sin().mean()


def one_step(model, number):
    loss = loss_of(model, images())
    loss.backward()
    return loss


def train(model, step, steps):
    """``step`` runs forward and backward, and may return a tensor to compare."""
    torch.manual_seed(1), random.seed(1), np.random.seed(1)
    optimizer, history = torch.optim.SGD(model.parameters(), 0.05, momentum=0.5), []
    for number in range(steps):
        optimizer.zero_grad()
        result = step(model, number)
        optimizer.step()
        gradients = [p.grad for p in model.parameters()]
        found = [t.detach() for t in (result, *gradients, *model.buffers()) if t is not None]
        draw = torch.cuda.get_rng_state().tolist()
        history.append((flat(found), [each is None for each in gradients], draw))
    return history


def compare(model, step=one_step, steps=8, tolerance=1e-5, prepare=convert):
    """Return the paths of the parts that each step replayed."""
    with replayed_parts() as served:
        per_step = []

        def counted(*arguments):
            served.clear()
            result = step(*arguments)
            per_step.append(served.copy())
            return result

        eager, ours = (fuse(prepare(copy.deepcopy(model).cuda()), graphs=g) for g in (0, 1))
        expected, found = train(eager, step, steps), train(ours, counted, steps)
        release(ours)
    for number, (actual, truth) in enumerate(zip(found, expected)):
        assert actual[1:] == truth[1:], number
        torch.testing.assert_close(actual[0], truth[0], rtol=tolerance, atol=tolerance)
    return per_step
