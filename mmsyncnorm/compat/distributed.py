"""Process groups, DDP and DataParallel."""

from contextlib import AbstractContextManager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from ..log import warn_once

_Class = TypeVar('_Class', bound=type)


def ranks_by_group() -> dict[dist.ProcessGroup, dict[int, int]]:
    """Every process group that exists, with its members' global ranks as keys."""
    return dist.distributed_c10d._world.pg_group_ranks  # type: ignore[return-value]


def timeout_of(group: dist.ProcessGroup) -> timedelta:
    try:
        for device in group._device_types:
            backend = group._get_backend(device)
            backend = getattr(backend, 'wrapped_pg', backend)  # TORCH_DISTRIBUTED_DEBUG=DETAIL.
            if (options := getattr(backend, 'options', None)) is not None:
                return options._timeout
    except AttributeError:
        warn_once("This torch does not tell a group's timeout, so exchanges take the default one.")
    return dist.default_pg_timeout


def small_nccl_options(timeout: timedelta) -> object | None:
    """``pg_options`` for a twin of the default group that runs one block, at high priority."""
    if not dist.is_nccl_available() or 'nccl' not in dist.get_backend_config():
        return None
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    with suppress(AttributeError):
        options._timeout = timeout  # torch 2.1 ignores new_group's timeout if it gets options.
    config = getattr(options, 'config', None)
    if config is not None and hasattr(config, 'max_ctas'):
        config.min_ctas = config.max_ctas = 1
    else:
        warn_once('NCCL before 2.17 cannot limit a communicator, so ours takes more GPU memory.')
    return options


def blocking_sum_options() -> dist.AllreduceOptions:
    """What ``dist.all_reduce`` gives the group by default. A newer NCCL then uses our stream."""
    options = dist.AllreduceOptions()
    if hasattr(options, 'asyncOp'):
        options.asyncOp = False
    return options


def goes_on_after_joining(module: nn.Module) -> bool:
    """Whether this is a DDP whose ``join()`` lets some ranks train when others have stopped."""
    config = vars(module).get('_join_config')
    return config is not None and config.enable and not config.throw_on_early_termination


def without_ddp_sync_check() -> AbstractContextManager:
    """While it lasts, DDP accepts a model on a CPU that holds a ``SyncBatchNorm``."""
    from unittest import mock

    ddp = torch.nn.parallel.DistributedDataParallel
    return mock.patch.object(ddp, '_passing_sync_batchnorm_handle', create=True)


def prepares_its_replicas(cls: _Class) -> _Class:
    """Make ``nn.DataParallel`` call the class's ``prepare_replica`` with each replica it makes."""

    def replicate(self: Any) -> nn.Module:
        replica = super(cls, self)._replicate_for_data_parallel()  # type: ignore[arg-type]
        self.prepare_replica(replica)
        return replica

    cls._replicate_for_data_parallel = replicate  # type: ignore[attr-defined]
    return cls
