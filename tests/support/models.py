"""Comparing whole models."""

import copy
from unittest import mock

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from mmsyncnorm import convert, fuse
from mmsyncnorm.fusion.norm_fusion import NormFusion, Pattern
from support.truth import error


class Checkpointed(nn.Module):
    def __init__(self, inner, reentrant):
        super().__init__()
        self.inner, self.reentrant = inner, reentrant

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=self.reentrant)


def fused_copy(model, recompute=True, norm='naiveSyncBN2d'):
    return fuse(convert(copy.deepcopy(model), {'type': norm}), recompute)


def fused_calls(model, *inputs):
    """Return what the kernels did besides normalising, in a copy's first step."""
    calls, normalize = [], NormFusion.normalize

    def spy(fusion, *arguments):
        y = normalize(fusion, *arguments)
        calls.append(fusion.latest)
        return y

    with mock.patch.object(NormFusion, 'normalize', spy):
        copy.deepcopy(model)(*inputs)
    return [str(each).replace(' + ', ' ') for each in calls if isinstance(each, Pattern)]


def flat(tensors):
    return torch.cat([tensor.flatten().double() for tensor in tensors] or [torch.zeros(1)])


def assert_same_training(ours, stock, x, compare_buffers=True):
    """One step of each gives the same output, gradients and buffers."""
    found = []
    for model in (ours, stock):
        model.zero_grad()
        x = x.detach().requires_grad_(x.requires_grad)
        y = model(x)
        y = flat(y) if isinstance(y, tuple) else y
        y.sin().sum().backward()
        gradients = [
            parameter.grad for parameter in (x, *model.parameters()) if parameter.grad is not None
        ]
        found.append([y, flat(gradients), flat([x, *model.buffers()])])
    if not compare_buffers:
        ours.load_state_dict(stock.state_dict())
    for actual, expected in list(zip(*found))[: 2 + compare_buffers]:
        assert error(actual, expected) < 1e-4


def onnx_output(model, x, path):
    import onnxruntime

    options = {'dynamo': True} if hasattr(torch.compiler, 'is_exporting') else {}
    torch.onnx.export(model, (x,), str(path), **options)
    session = onnxruntime.InferenceSession(path)
    return torch.from_numpy(session.run(None, {session.get_inputs()[0].name: x.numpy()})[0])
