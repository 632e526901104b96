"""NCCL needs all ranks to capture together, and to replay that same capture together.

They agree through gloo, so that no rank waits for its GPU.
"""

import weakref
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import nn

from ..compat.distributed import timeout_of
from ..exchange import groups
from ..exchange.ranks import makes_exchanges
from ..layers.base import Layer

_host_groups: weakref.WeakKeyDictionary = weakref.WeakKeyDictionary()  # By the default group.


def synchronises_all_ranks(modules: Iterable[nn.Module]) -> bool:
    """Whether every rank must run a forward of this model when one does."""
    if not makes_exchanges(None):
        return False
    return any(
        layer.training
        and getattr(layer, 'sync', True)
        and layer.sync_group is not None
        and groups.live(layer.sync_group.group) is dist.group.WORLD
        for layer in modules
        if isinstance(layer, Layer)
    )


class Ranks:
    """All ranks, or this one alone."""

    def __init__(self, are_all: bool) -> None:
        self.are_all = are_all

    @property
    def group(self) -> dist.ProcessGroup:
        world = groups.live(None)
        if world not in _host_groups:
            _host_groups[world] = dist.new_group(backend='gloo', timeout=timeout_of(world))
        return _host_groups[world]

    def compare(self, *numbers: int) -> list[tuple[int, ...]]:
        """Return, for each number, what each rank gave."""
        if not self.are_all:
            return [(int(number),) for number in numbers]
        table = torch.zeros(len(numbers), dist.get_world_size(), dtype=torch.int64, device='cpu')
        table[:, dist.get_rank()] = torch.tensor(numbers, dtype=torch.int64, device='cpu')
        dist.all_reduce(table, group=self.group)
        return list(map(tuple, table.tolist()))

    def all(self, is_true: bool) -> bool:
        return all(self.compare(is_true)[0])

    def merged(self, reasons: dict[str, str]) -> dict[str, str]:
        """Return every rank's entries."""
        if not self.are_all:
            return reasons
        return dict(item for each in groups.gather(self.group, reasons) for item in each.items())
