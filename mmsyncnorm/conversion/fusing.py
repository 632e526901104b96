"""``fuse``."""

from typing import TypeVar

from torch import nn

from ..compat.hooks import remove_hooks_of_class
from ..compat.instance_forward import remove_forwards
from ..fusion.forwards import BlockForward, LayerNormForward, ModelForward
from ..fusion.norm_fusion import NormFusion
from ..fusion.tracing import ends_in_a_norm
from ..layers.base import ActivatedNorm
from ..replay.replayer import GraphedForward, release
from .outcomes import has_a_forward, is_another_norm, norms_of, report

Model = TypeVar('Model', bound=nn.Module)


class StoredHook:
    """The base of the hooks in models that earlier releases pickled."""


def _is_a_block(module: nn.Module) -> bool:
    holds_norms = bool(norms_of(module)) or any(map(ends_in_a_norm, module.children()))
    return holds_norms and has_a_forward(module) and 'forward' not in vars(module)


def _is_a_layer_norm(module: nn.Module) -> bool:
    return is_another_norm(module) and hasattr(module, 'eps') and not hasattr(module, 'running_var')


def unfuse(model: nn.Module) -> None:
    release(model)
    for module in model.modules():
        remove_forwards(module)
        remove_hooks_of_class(module, StoredHook)
        if isinstance(module, ActivatedNorm):
            vars(module).pop('fusion', None)


def fuse(model: Model, recompute: bool = True, graphs: bool = False) -> Model:
    """Run each norm -> activation and norm -> add -> activation as one kernel.

    The model is changed in place. It keeps its function, its classes, its keys and its hooks.
    After the first forward the log says what was fused.

    Args:
        recompute: Drop the outputs of norms, layer norms and GELUs, and remake them in backward.
        graphs: Replay the model's static parts as CUDA graphs, from the fifth training step on.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f'fuse() takes an nn.Module, got {type(model).__name__}.')
    unfuse(model)
    for layer in model.modules():
        if isinstance(layer, ActivatedNorm):
            layer.fusion = NormFusion(recompute)
    for module in model.modules():
        if _is_a_block(module):
            BlockForward().install(module)
        elif recompute and _is_a_layer_norm(module):
            LayerNormForward().install(module)
    if not isinstance(model, ActivatedNorm):
        (GraphedForward if graphs else ModelForward)(recompute, report).install(model)
    return model
