"""Averages the whitening layers' statistics afresh, since the running ones lag behind."""

import copy
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from mmengine.model import BaseModel, is_model_wrapper
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from .whitening import Whitening


def whitening_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Return copies, by their keys in the state dict."""
    return {
        key: buffer.clone()
        for path, layer in model.named_modules(remove_duplicate=False)
        if isinstance(layer, Whitening)
        for key, buffer in layer.named_buffers(path)
    }


def load_buffers(model: nn.Module, buffers: dict[str, Tensor]) -> None:
    for key, value in buffers.items():
        model.get_buffer(key).copy_(value)


@contextmanager
def _leaving_no_trace(model: nn.Module) -> Iterator[None]:
    """Put back the random streams, and every module's attributes and buffers."""
    attributes = [(module, dict(vars(module))) for module in model.modules()]
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng({buffer.device for *_, buffer in buffers if buffer.is_cuda}):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for module, before in attributes:
            vars(module).clear()
            vars(module).update(before)
        for module, name, buffer, value in buffers:
            setattr(module, name, buffer)
            if not torch.equal(buffer, value):  # An expanded constant cannot be written to.
                buffer.copy_(value)


def _forward(model: nn.Module, device: torch.device, batch: Any) -> None:
    if isinstance(model, BaseModel):  # Its preprocessor may write to the batch.
        model._run_forward(model.data_preprocessor(copy.deepcopy(batch), True), mode='loss')
        return
    x = batch[0] if isinstance(batch, (list, tuple)) else batch
    if not isinstance(x, Tensor):
        raise TypeError(
            f'recalibrate() cannot tell how to give the model a {type(x).__name__}. Pass '
            'forward=lambda batch: model(...).'
        )
    model(x.to(device))


@torch.no_grad()
def recalibrate(
    model: nn.Module, batches: Iterable[Any], forward: Callable[[Any], object] | None = None
) -> None:
    """Set the whitening layers' running statistics to their average over training batches.

    Nothing else changes, and after an error nothing does. A layer that ``model.train()`` leaves in
    eval mode keeps its statistics. Every rank must call this, with equally many batches.

    Args:
        batches: Inputs, or tuples that start with one. For an mmengine model, what its
            ``train_step`` takes. Ten are enough.
        forward: Runs the model on one batch, if it takes something else.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f'recalibrate() takes an nn.Module, got {type(model).__name__}.')
    bare: Any = model.module if is_model_wrapper(model) else model
    layers = [layer for layer in bare.modules() if isinstance(layer, Whitening)]
    if not layers:
        raise ValueError(
            'The model has no whitening layer to recalibrate. For batch norms, use '
            'torch.optim.swa_utils.update_bn.'
        )
    forward = forward or partial(_forward, bare, layers[0].running_mean.device)
    with _leaving_no_trace(model):
        # Blocks compute their losses only in training mode. Norms and dropout run as in eval,
        # since that is what the statistics are for.
        for module in model.train().modules():
            if isinstance(module, Whitening):
                calls = module.running_mean.new_zeros((), dtype=torch.int64)
                vars(module).update(calls_averaged=calls, freeze=False)
            elif isinstance(module, _NormBase) or not any(True for _ in module.children()):
                module.training = False
        count = 0
        for batch in batches:
            forward(batch)
            count += 1
        if count == 0:
            raise ValueError('recalibrate() got no batch. Give it about ten training batches.')
        averages = whitening_buffers(bare)
    load_buffers(bare, averages)
