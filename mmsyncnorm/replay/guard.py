"""A replay runs no Python, so it is right only while the modules are as they were."""

import logging
import random
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from operator import attrgetter, is_
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..compat.tensors import read_address
from .pytree import CONSTANTS

DEEPEST = 3  # Containers and objects within a module's attributes.
_GENERATORS = random.Random, np.random.RandomState, np.random.Generator, torch.Generator
_OUR_PACKAGE = __name__.partition('.')[0] + '.'
_is_trained = attrgetter('requires_grad')


def _is_equal(new: Any, old: Any) -> bool:
    if type(new) is tuple and type(old) is tuple:
        return _are_equal(new, old)
    return new is old or (type(new) is type(old) and type(new) in CONSTANTS and new == old)


def _are_equal(new: Sequence, old: Sequence) -> bool:
    return len(new) == len(old) and (all(map(is_, new, old)) or all(map(_is_equal, new, old)))


def _holds_plain_attributes(value: Any) -> bool:
    is_opaque = callable(value) or isinstance(value, (ModuleType, logging.Logger))
    is_ours = type(value).__module__.startswith(_OUR_PACKAGE)
    return hasattr(value, '__dict__') and not (is_opaque or is_ours)


class Contents:
    """What a value holds, in containers and in the attributes of plain objects, but not in modules.

    Attributes:
        tensors: Those found.
        is_opaque: Whether a change might not show, as in a random generator.
    """

    is_opaque = False

    def __init__(self, values: Iterable[Any]) -> None:
        self.tables: list[dict] = []
        self.sequences: list[Any] = []
        self.empty: list[Any] = []
        self.tensors: list[Tensor] = []
        found: set[int] = set()
        for value in values:
            self._add(value, DEEPEST, found)
        self.items, self.tensor_facts = self._read_items(), self._read_tensor_facts()

    def _add(self, value: Any, depth: int, found: set[int]) -> None:
        if type(value) in CONSTANTS or id(value) in found:
            return
        found.add(id(value))
        if isinstance(value, Tensor):
            if type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided:
                self.tensors.append(value)
            else:
                self.is_opaque = True
        elif isinstance(value, _GENERATORS):
            self.is_opaque = True
        elif isinstance(value, (dict, list, tuple, set, deque)):
            items = dict.values(value) if isinstance(value, dict) else value
            if not isinstance(value, tuple):
                kind: list = self.tables if isinstance(value, dict) else self.sequences
                (kind if items else self.empty).append(value)
            for item in items if depth else ():
                self._add(item, depth - 1, found)
        elif _holds_plain_attributes(value) and isinstance(vars(value), dict):
            self._add(vars(value), depth, found)

    # These run at every step, so they loop in C.

    def _read_items(self) -> list[Any]:
        return [*chain.from_iterable(map(dict.values, self.tables)), *chain(*self.sequences)]

    def _read_tensor_facts(self) -> list[int]:
        return [*map(read_address, self.tensors), *map(_is_trained, self.tensors)]

    def holds(self) -> bool:
        return (
            _are_equal(self._read_items(), self.items)
            and not any(self.empty)
            and self._read_tensor_facts() == self.tensor_facts
        )


class Guard:
    """Covers the attributes of some modules, and so their modes, hooks and children.

    Args:
        unread: By module, the attributes that may change, since no replayed forward reads them.
    """

    def __init__(self, modules: Iterable[nn.Module], unread: Mapping[nn.Module, set[str]]) -> None:
        self.modules = list(modules)
        self.unread = {module: unread[module] for module in self.modules if unread.get(module)}
        self.rest = self._read_the_rest()
        self.contents = Contents(
            [*(vars(m) for m in self.modules if m not in self.unread), *self.rest]
        )
        self.classes = list(map(type, self.modules))

    def _read_the_rest(self) -> list[Any]:
        pairs = self.unread.items()
        return [value for m, names in pairs for name, value in vars(m).items() if name not in names]

    def holds(self) -> bool:
        return (
            self.contents.holds()
            and _are_equal(self._read_the_rest(), self.rest)
            and list(map(type, self.modules)) == self.classes
        )


class Attributes:
    """Tells which of one module's attributes have changed."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.values = module, dict(vars(module))
        self.contents = {
            name: Contents([value])
            for name, value in self.values.items()
            if type(value) not in CONSTANTS
        }

    def changed(self) -> set[str]:
        now, then = vars(self.module), self.values
        rebound = {name for name in now.keys() & then if not _is_equal(now[name], then[name])}
        written = {name for name, c in self.contents.items() if not c.holds()}
        return rebound | written | (now.keys() ^ then.keys())

    def opaque(self) -> set[str]:
        """Those in which a change would not show."""
        return {name for name, contents in self.contents.items() if contents.is_opaque}
