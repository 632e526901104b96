"""Builds and runs mmengine's Runner, on GPUs or on CPU ranks."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from mmengine.config import Config
from mmengine.device import get_device
from mmengine.optim import OptimWrapper
from mmengine.registry import RUNNERS
from mmengine.runner import Runner

from ..openmmlab.audit import DroppedActivationError, audit
from ..ops.backends import backend_for
from . import UsageError
from .checkpoints import mmengine_objects_allowed, read_checkpoint
from .resume import plan_resume


class CpuAmpOptimWrapper(OptimWrapper):
    """mmengine's own refuses the CPU. bfloat16 needs no loss scaling."""

    @contextmanager
    def optim_context(self, model: torch.nn.Module) -> Iterator[None]:
        with super().optim_context(model), torch.autocast('cpu', torch.bfloat16):
            yield


def enable_amp(config: Config) -> None:
    wrapper = config.optim_wrapper
    if wrapper.get('type', 'OptimWrapper') not in ('OptimWrapper', 'AmpOptimWrapper'):
        raise UsageError(f'--amp cannot replace the {wrapper.type}. Set up AMP in the config.')
    if get_device() == 'cpu':
        wrapper.type = f'{__name__}.CpuAmpOptimWrapper'
        for key in ('loss_scale', 'dtype'):
            wrapper.pop(key, None)
    else:
        wrapper.type = 'AmpOptimWrapper'
        wrapper.setdefault('loss_scale', 'dynamic')


def _start_cpu_ranks(config: Config) -> None:
    """mmengine would pick a GPU for each rank, and give its number to DDP."""
    if config.launcher != 'pytorch':
        raise UsageError(f'--launcher {config.launcher} needs GPUs. Start CPU ranks with torchrun.')
    seconds = config.get('env_cfg', {}).get('dist_cfg', {}).get('timeout', 1800)
    dist.init_process_group('gloo', timeout=timedelta(seconds=seconds))
    wrapper = config.get('model_wrapper_cfg') or {
        'type': 'MMDistributedDataParallel',
        'broadcast_buffers': False,
        'find_unused_parameters': config.get('find_unused_parameters', False),
    }
    config.model_wrapper_cfg = {**wrapper, 'device_ids': None}


def build_runner(config: Config, launcher: str | None, resume: str | None = None) -> Any:
    """``resume`` is the value of ``--resume``: a checkpoint, ``'auto'`` or None."""
    under_torchrun = 'LOCAL_RANK' in os.environ and 'WORLD_SIZE' in os.environ
    config.launcher = launcher or ('pytorch' if under_torchrun else 'none')
    if config.launcher == 'pytorch' and not under_torchrun:
        raise UsageError('--launcher pytorch needs torchrun. Use tools/dist_train.sh.')
    resume_hook = plan_resume(config, resume)
    checkpoint = config.get('load_from')
    if checkpoint and '://' not in checkpoint and not config.resume:
        read_checkpoint(checkpoint, for_runner=True)  # Fail now and clearly.
    if config.launcher != 'none' and get_device() == 'cpu':
        _start_cpu_ranks(config)
    runner = RUNNERS.build(config) if 'runner_type' in config else Runner.from_cfg(config)
    if resume_hook:
        runner.register_hook(resume_hook)
    audit(runner)
    device = torch.empty(0, device=get_device()).device
    runner.logger.info(f'mmsyncnorm runs on {device} with: {backend_for(device).name}')
    return runner


@contextmanager
def as_a_command() -> Iterator[None]:
    try:
        with mmengine_objects_allowed():
            yield
    except (UsageError, DroppedActivationError) as error:
        sys.exit(f'error: {error}')
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
