"""Builds and runs mmengine's Runner, on GPUs or on CPU ranks."""

import gc
import os
import pickle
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

from ..compat.distributed import without_ddp_sync_check
from ..conversion import ConversionError
from ..layers.folding import DroppedActivationError
from ..openmmlab.hook import FuseNormHook
from ..ops.backends import backend_for
from . import UsageError
from .checkpoints import check_file, is_plain_file, mmengine_objects_allowed, why_refused
from .config import type_name
from .resume import plan_resume


class CpuAmpOptimWrapper(OptimWrapper):
    """mmengine's own refuses the CPU. bfloat16 needs no loss scaling."""

    @contextmanager
    def optim_context(self, model: torch.nn.Module) -> Iterator[None]:
        with super().optim_context(model), torch.autocast('cpu', torch.bfloat16):
            yield


def enable_amp(config: Config) -> None:
    wrapper = config.get('optim_wrapper') or {}
    if 'optimizer' not in wrapper:
        raise UsageError('--amp needs one optim_wrapper.optimizer. Set up AMP in the config.')
    kind = type_name(wrapper, 'OptimWrapper')
    if kind not in ('OptimWrapper', 'AmpOptimWrapper', 'CpuAmpOptimWrapper'):
        raise UsageError(f'--amp cannot replace the {kind}. Set up AMP in the config.')
    if get_device() == 'cpu':
        wrapper['type'] = f'{__name__}.CpuAmpOptimWrapper'
        for key in ('loss_scale', 'dtype', 'use_fsdp'):
            wrapper.pop(key, None)
    else:
        wrapper['type'] = 'AmpOptimWrapper'
        wrapper.setdefault('loss_scale', 'dynamic')


def enable_lr_scaling(config: Config) -> None:
    if 'base_batch_size' not in (config.get('auto_scale_lr') or {}):
        raise UsageError(
            '--auto-scale-lr needs the batch size that the learning rate is meant for. Add '
            'auto_scale_lr = dict(base_batch_size=...) to the config.'
        )
    config.auto_scale_lr.enable = True


def _build(config: Config) -> Any:
    return RUNNERS.build(config) if 'runner_type' in config else Runner.from_cfg(config)


def _build_on_cpu_ranks(config: Config) -> Any:
    """mmengine would pick a GPU for each rank, and give its number to DDP."""
    if config.launcher != 'pytorch':
        raise UsageError(f'--launcher {config.launcher} needs GPUs. Start CPU ranks with torchrun.')
    seconds = (config.get('env_cfg') or {}).get('dist_cfg', {}).get('timeout', 1800)
    if not dist.is_initialized():
        dist.init_process_group('gloo', timeout=timedelta(seconds=seconds))
    usual_wrapper = {
        'type': 'MMDistributedDataParallel',
        'broadcast_buffers': False,
        'find_unused_parameters': config.get('find_unused_parameters', False),
    }
    if 'FlexibleRunner' in str(config.get('runner_type')):  # Its strategy wraps the model, later.
        config.strategy = config.get('strategy') or {'type': 'DDPStrategy'}
        if type_name(config.strategy) == 'DDPStrategy':
            config.strategy.model_wrapper = config.strategy.get('model_wrapper') or usual_wrapper
            config.strategy.model_wrapper.device_ids = None
        return _build(config)
    config.model_wrapper_cfg = config.get('model_wrapper_cfg') or usual_wrapper
    config.model_wrapper_cfg.device_ids = None
    with without_ddp_sync_check():  # The Runner wraps the model before the hook converts it.
        runner = _build(config)
    converts = any(isinstance(hook, FuseNormHook) for hook in runner.hooks)
    if not converts and any(isinstance(m, torch.nn.SyncBatchNorm) for m in runner.model.modules()):
        raise UsageError("torch's SyncBatchNorm needs GPUs. Pass --fuse to run it on CPU ranks.")
    return runner


def build_runner(config: Config, launcher: str | None, resume: str | None = None) -> Any:
    """``resume`` is the value of ``--resume``: a checkpoint, ``'auto'`` or None."""
    under_torchrun = 'LOCAL_RANK' in os.environ and 'WORLD_SIZE' in os.environ
    config.launcher = launcher or ('pytorch' if under_torchrun else 'none')
    if config.launcher == 'pytorch' and not under_torchrun:
        raise UsageError('--launcher pytorch needs torchrun. Use tools/dist_train.sh.')
    resume_hook = plan_resume(config, resume)
    checkpoint = config.get('load_from')
    if checkpoint and not config.resume and is_plain_file(checkpoint):
        check_file(checkpoint)
    if config.launcher != 'none' and get_device() == 'cpu':
        runner = _build_on_cpu_ranks(config)
    else:
        runner = _build(config)
    if resume_hook:
        runner.register_hook(resume_hook)
    device = torch.empty(0, device=get_device()).device
    runner.logger.info(f'mmsyncnorm runs on {device} with: {backend_for(device).name}')
    return runner


@contextmanager
def as_a_command() -> Iterator[None]:
    try:
        with mmengine_objects_allowed():
            yield
    except (UsageError, ConversionError, DroppedActivationError) as error:
        sys.exit(f'error: {error}')
    except pickle.UnpicklingError as error:  # The Runner reads load_from and init_cfg itself.
        if 'weights_only' not in str(error):
            raise
        sys.exit(f'error: Cannot read a checkpoint that the config names: {why_refused(error)}')
    if dist.is_initialized():
        dist.barrier()
        # The Runner's cycles keep the group's threads, which can abort Python as it exits.
        gc.collect()
        dist.destroy_process_group()
