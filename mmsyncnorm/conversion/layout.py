"""Puts activations in the layout that tensor cores want."""

from torch import nn

from ..layers.base import ActivatedNorm


def to_channels_last(model: nn.Module) -> None:
    """Parameters keep their strides, since DDP, ZeRO and fused optimisers have noted those."""
    for layer in model.modules():
        if isinstance(layer, ActivatedNorm):
            layer.channels_last = True
