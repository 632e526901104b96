"""Takes the tensors out of arguments and results, and puts others in their place."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

CONSTANTS = {type(None), bool, int, float, str, torch.Size, torch.dtype, torch.device}


class NotTensors(Exception):
    """Its message is the name of the class that was found."""


def flatten(value: Any, tensors: list[Tensor]) -> tuple:
    """Add the value's tensors to the list, and return all else about it."""
    kind = type(value)
    if kind is Tensor and value.layout == torch.strided:
        # A tensor that comes twice stays one, since a forward may ask `query is key`.
        position = next((i for i, each in enumerate(tensors) if each is value), len(tensors))
        tensors[position : position + 1] = [value]
        return Tensor, position
    if kind in CONSTANTS:
        return kind, value
    if kind is dict or kind is OrderedDict:
        return kind, tuple([flatten(item, tensors) for item in value.items()])
    if kind is tuple or kind is list or (isinstance(value, tuple) and hasattr(kind, '_make')):
        return kind, tuple([flatten(item, tensors) for item in value])
    raise NotTensors(kind.__name__ if kind is not Tensor else 'sparse tensor')


def unflatten(structure: Any, tensors: Sequence[Tensor]) -> Any:
    kind, content = structure
    if kind is Tensor:
        return tensors[content]
    if kind in CONSTANTS:
        return content
    return getattr(kind, '_make', kind)([unflatten(item, tensors) for item in content])
