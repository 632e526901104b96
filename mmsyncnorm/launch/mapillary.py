"""Rewrites weights that mapillary's in-place layers used as ``|weight| + eps``."""

from collections.abc import Iterator, MutableMapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor

from . import UsageError

_PREFIX = 'module.'


def _state_dicts(content: Any, place: str = '') -> Iterator[tuple[str, MutableMapping]]:
    """Yield the mappings that hold tensors, wherever the checkpoint nests them."""
    if not isinstance(content, MutableMapping):
        return
    if any(isinstance(value, Tensor) for value in content.values()):
        yield place, content
    for key, value in content.items():
        yield from _state_dicts(value, f'{place}{key}/')


def _norm_layers(state: MutableMapping) -> list[str]:
    """Return each layer's prefix, with its final dot."""
    keys = [key for key in state if str(key).rpartition('.')[2] == 'running_var']
    prefixes = [key.removesuffix('running_var') for key in keys]
    return [prefix for prefix in prefixes if isinstance(state.get(f'{prefix}weight'), Tensor)]


def _strip_wrapper(state: MutableMapping) -> None:
    while all(str(key).startswith(_PREFIX) for key in state):
        for mapping in (state, getattr(state, '_metadata', {})):
            items = [(k if k != 'module' else '', v) for k, v in mapping.items() if k]
            mapping.clear()
            mapping.update((key.removeprefix(_PREFIX), value) for key, value in items)


def rewrite(checkpoint: Any, eps: float, patterns: Sequence[str] | None) -> list[str]:
    """Change the checkpoint in memory, and return the keys that changed.

    Args:
        patterns: Which layers were in-place ones. By default all that have running statistics.
    """
    changed = []
    patterns = patterns and [pattern.removeprefix(_PREFIX) for pattern in patterns]
    for place, state in list(_state_dicts(checkpoint)):
        layers = _norm_layers(state)
        if layers and place != 'ema_state_dict/':  # mmengine's EMA expects its prefix.
            _strip_wrapper(state)
            layers = _norm_layers(state)
        counted = [layer for layer in layers if f'{layer}num_batches_tracked' in state]
        if not patterns and 0 < len(counted) < len(layers):
            raise UsageError(
                f'Some norm layers, such as {counted[0][:-1]}, count their batches and others do '
                'not, so the model may mix in-place and plain ones. Name the in-place ones with '
                "--layers, or pass --layers '*' for all."
            )
        for layer in layers:
            name = layer.removeprefix(_PREFIX)[:-1]
            if not patterns or any(fnmatchcase(name, pattern) for pattern in patterns):
                state[f'{layer}weight'] = state[f'{layer}weight'].detach().abs() + eps
                changed.append(f'{place}{layer}weight')
    if not changed:
        raise UsageError(
            'The file holds no norm layer with a weight and a running_var'
            + (f' whose name matches {" or ".join(patterns)}' if patterns else '')
            + '. Give the checkpoint of a model that was trained with inplace_abn.'
        )
    return changed
