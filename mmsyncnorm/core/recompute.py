"""Drops the outputs of our layers wherever autograd would save them, and remakes them in backward.

Autograd checks no versions under saved-tensor hooks, so the checks are ours.
"""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compat import is_replaying, never_compiled, top_saved_tensors_hooks
from ..log import warn_once
from ..ops import Options, Passes

# A block's output is made from the previous block's. A chain is remade once and held until its
# backward, so its length bounds that memory.
LONGEST_CHAIN = 8


class Kept:
    __slots__ = ('tensor', 'version')
    depth = 0

    def __init__(self, tensor: Tensor) -> None:
        # Detached, since an operation that saves its own output would otherwise never be freed.
        self.tensor = tensor if tensor.is_leaf else tensor.detach()
        self.version = tensor._version

    def value(self) -> Tensor:
        if self.tensor._version != self.version:
            raise RuntimeError(
                'One of the variables needed for gradient computation has been modified by an '
                f'inplace operation: a tensor of shape {tuple(self.tensor.shape)} is at version '
                f'{self.tensor._version}, not {self.version}. Make that operation out of place.'
            )
        return self.tensor


class Recipe:
    """Lives, with what it has made, until the last node that saved it has run."""

    def __init__(
        self, passes: Passes, options: Options, table: Tensor, *sources: 'Kept | Recipe'
    ) -> None:
        self.passes, self.options, self.table, self.sources = passes, options, table, sources
        self.depth: int = 1 + max(source.depth for source in sources)
        self.made: Tensor | None = None

    def value(self) -> Tensor:
        if self.made is None:
            with torch.no_grad():
                x, *rest = (source.value() for source in self.sources)
                x, residual = self.passes.conform(x), self.passes.conform(rest[0]) if rest else None
                self.made = self.passes.repeat(self.options, x, self.table, residual)
        return self.made


class Known(NamedTuple):
    reference: weakref.ref
    version: int
    packed: Kept | Recipe


class Scope:
    """One forward's knowledge of which tensors are saved already, and which can be remade."""

    def __init__(self) -> None:
        self.known: dict[int, Known] = {}

    def _remember(self, tensor: Tensor, packed: Kept | Recipe) -> None:
        key, known = id(tensor), self.known
        reference = weakref.ref(tensor, lambda _: known.pop(key, None))
        known[key] = Known(reference, tensor._version, packed)

    def _find(self, tensor: Tensor) -> Kept | Recipe | None:
        known = self.known.get(id(tensor))
        return known.packed if known is not None and known.version == tensor._version else None

    def pack(self, tensor: Tensor) -> Kept | Recipe:
        packed = self._find(tensor)
        if packed is None:
            packed = Kept(tensor)
            self._remember(tensor, packed)
        return packed

    def offer(
        self,
        y: Tensor,
        passes: Passes,
        options: Options,
        table: Tensor,
        x: Tensor,
        residual: Tensor | None,
    ) -> bool:
        """Return whether ``y`` will be dropped."""
        sources = [self.pack(x)]
        if residual is not None:
            packed = self._find(residual)
            if packed is None:  # Holding it would save nothing, and the model may overwrite it.
                return False
            sources.append(packed)
        recipe = Recipe(passes, options, table, *sources)
        if recipe.depth <= LONGEST_CHAIN:
            self._remember(y, recipe)
        return recipe.depth <= LONGEST_CHAIN


@never_compiled
def _unpack(packed: Any) -> Tensor:
    return packed.value()


class _Thread(threading.local):
    scope: Scope | None = None


_thread = _Thread()


def current() -> Scope | None:
    """Return the open scope, unless other hooks (a checkpoint's, say) have taken over inside it."""
    if _thread.scope is None:
        return None
    hooks = top_saved_tensors_hooks()
    return _thread.scope if hooks is None or hooks[1] is _unpack else None


def may_open() -> bool:
    if _thread.scope is not None or not torch.is_grad_enabled() or is_replaying():
        return False
    if top_saved_tensors_hooks() is not None:
        warn_once(
            'Norm outputs are not recomputed under checkpointing or other saved-tensor hooks.'
        )
        return False
    return torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]


@contextmanager
def dropping_outputs() -> Iterator[None]:
    scope = _thread.scope = Scope()
    try:
        with torch.autograd.graph.saved_tensors_hooks(scope.pack, _unpack):
            yield
    finally:
        _thread.scope = None
        scope.known.clear()
