"""The forms of one model that are measured side by side."""

import copy
import gc
import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from mmengine.model import revert_sync_batchnorm
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from ..compat.sync_batch_norm import AlwaysSyncBatchNorm
from ..conversion import revert
from ..conversion.classes import row_of
from ..conversion.layout import give_mmcv_contiguous_tensors
from ..exchange.ranks import exchanging_alone
from ..launch import UsageError
from ..openmmlab.hook import FuseNormHook
from ..ops.passes import CHANNELS_LAST
from ..replay import release
from .steps import Workload

HOOK_DEFAULTS = {
    name: each.default for name, each in inspect.signature(FuseNormHook).parameters.items()
}


@dataclass(frozen=True)
class Contender:
    """``prepare`` changes a copy of the model in place. Ours have the hook's ``options``."""

    name: str
    prepare: Callable[[nn.Module], Any]
    compile: dict | None = None
    graphs: bool = False
    options: dict[str, bool] | None = None

    @property
    def first_steps(self) -> int:
        """Until the optimiser has its state, and the graphs are captured or the code compiled."""
        return 5 if self.graphs else 1 if self.compile is None else 2


def _is_synchronised(layer: nn.Module) -> bool:
    is_ours = getattr(layer, 'sync_group', None) is not None and getattr(layer, 'sync', True)
    return is_ours or isinstance(layer, nn.SyncBatchNorm)


def synchronises(model: nn.Module, sync: bool) -> bool:
    return any(_is_synchronised(m) or (sync and isinstance(m, _BatchNorm)) for m in model.modules())


def make_local(model: nn.Module) -> None:
    """Give the model torch's plain layers, as a Runner does in one process."""
    revert_sync_batchnorm(revert(model))


def make_synchronised(model: nn.Module, sync: bool) -> None:
    """Give it torch's SyncBatchNorm wherever the hook with ``sync`` would synchronise."""
    paths = [path for path, layer in model.named_modules() if sync or _is_synchronised(layer)]
    revert(model)  # It may put a norm and its activation at the path of one layer.
    plain = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm
    for path in paths:
        for layer in model.get_submodule(path).modules():
            if type(layer) in plain:
                layer.__class__ = AlwaysSyncBatchNorm
                vars(layer).setdefault('process_group', None)


def lay_out_weights(model: nn.Module) -> None:
    """Make a model with torch's norms channels-last in the usual way, by its convolutions."""
    give_mmcv_contiguous_tensors()
    for layer in model.modules():
        if isinstance(layer, (nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d)):
            layer.to(memory_format=CHANNELS_LAST[len(layer.kernel_size) + 2])  # type: ignore[call-overload]


def stock(
    device: torch.device, sync: bool, channels_last: bool = False, compile: dict | None = None
) -> Contender:
    def prepare(model: nn.Module) -> None:
        if device.type == 'cuda':
            make_synchronised(model, sync)
        else:  # torch's SyncBatchNorm does not run there.
            make_local(model)
        if channels_last:
            lay_out_weights(model)

    return Contender('stock', prepare, compile)


def changed_options(options: dict[str, bool]) -> list[str]:
    return [
        f'{key}={options[key]}' for key, usual in HOOK_DEFAULTS.items() if options[key] != usual
    ]


def ours(compile: dict | None = None, **options: bool) -> Contender:
    hook = FuseNormHook(**options)
    options = {**HOOK_DEFAULTS, **options}
    name = ', '.join(['ours', *changed_options({**options, 'sync': False})])
    return Contender(name, hook.prepare, compile, options['graphs'], options)


def hook_variants(
    workload: Workload, first: dict[str, bool], channels_last: bool, compile: dict | None
) -> list[Contender]:
    """``first``, and then each other setting of the options that can make a difference here."""
    first = {**HOOK_DEFAULTS, **first}
    first['channels_last'] |= channels_last
    first['graphs'] &= workload.device.type == 'cuda'
    # A compiled model leaves recomputing and graphs to the compiler.
    varies = {
        'graphs': compile is None and workload.device.type == 'cuda',
        'channels_last': not channels_last
        and any(p.dim() > 3 for p in workload.model.parameters())
        and any(map(row_of, workload.model.modules())),  # Our norms are what sets the layout.
        'recompute': compile is None,
    }
    values = [[first[key], not first[key]] if varies[key] else [first[key]] for key in varies]
    variant = partial(ours, compile, sync=first['sync'])
    return [variant(**dict(zip(varies, setting))) for setting in product(*values)]


def free_memory() -> None:
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


@contextmanager
def entered(contender: Contender, workload: Workload) -> Iterator[nn.Module]:
    """Give the contender's own copy of the model, on the device and in training mode."""
    model = copy.deepcopy(workload.model).to(workload.device)
    model.train()
    workload.set_up(model)
    contender.prepare(model)
    try:
        yield model
    finally:
        release(model)
        if contender.compile is not None:  # Its cache would fill up, and then run others eagerly.
            torch.compiler.reset()


@contextmanager
def in_a_group_of_one(device: torch.device) -> Iterator[None]:
    """While it lasts, our synchronised layers make every exchange, with no one to wait for."""
    with ExitStack() as stack:
        loopback = {'GLOO_SOCKET_IFNAME': 'lo', 'NCCL_SOCKET_IFNAME': 'lo'}
        stack.enter_context(mock.patch.dict(os.environ, loopback))
        if not dist.is_initialized():
            backend = 'nccl' if device.type == 'cuda' else 'gloo'
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
            stack.callback(dist.destroy_process_group)
        if dist.get_world_size() > 1:
            raise UsageError('The preview runs in one process. Start it without torchrun.')
        with exchanging_alone():
            yield
