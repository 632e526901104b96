"""Moves a model's own activations and residual adds into the norm kernels.

No forward is rewritten. An analysis proves where a norm's output goes; there the norm returns a
stand-in, and does its work when the model's code applies the activation to that.
"""

from collections.abc import Iterator
from typing import TypeVar

from mmengine.logging import print_log
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from ..layers.base import ActivatedNorm
from . import runtime
from .analysis import analyse

Model = TypeVar('Model', bound=nn.Module)


def joined(*paths: str) -> str:
    return '.'.join(path for path in paths if path)


def holders(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield the modules that have a forward and hold one of our layers, the innermost first."""
    for path, module in reversed(list(model.named_modules())):
        if type(module).forward is not nn.Module.forward and any(
            isinstance(layer, ActivatedNorm) for layer in module.modules() if layer is not module
        ):
            yield path, module


def unfuse(model: nn.Module) -> None:
    for module in model.modules():
        if hasattr(type(module), 'unfused_class'):
            runtime.uninstall(module)
        if isinstance(module, ActivatedNorm):
            vars(module).pop('defer', None)


def _report(model: nn.Module, fused: dict[str, str], left: dict[str, str]) -> str:
    lines = [f'  fused {path} + {what}' for path, what in sorted(fused.items())]
    for path, layer in model.named_modules():
        if isinstance(layer, _NormBase) and path not in fused:
            if not isinstance(layer, ActivatedNorm):
                reason = f'{type(layer).__name__} is not ours; use convert() or norm_cfg first'
            elif layer.has_activation:
                reason = 'it has an activation of its own'
            else:
                reason = left.get(path, 'no activation follows it')
            lines.append(f'  left {path}: {reason}')
    header = f'mmsyncnorm fused {len(fused)} norm layers and left {len(lines) - len(fused)}:'
    return '\n'.join([header, *lines])


def fuse(model: Model, recompute: bool = True) -> Model:
    """Run each norm -> activation and norm -> add -> activation as one kernel, and log which.

    The model is changed in place. It keeps its function, its state dict's keys and its hooks.

    Args:
        recompute: Also drop the norms' outputs until backward, and make them again there.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f'fuse() takes an nn.Module, got {type(model).__name__}.')
    unfuse(model)
    fused: dict[str, str] = {}
    left: dict[str, str] = {}
    changed: set[nn.Module] = set()
    for path, module in holders(model):
        for training in (False, True):
            plan = analyse(module, attributes={'training': training})
            left.update({joined(path, norm): reason for norm, reason in plan.left.items()})
            for site in plan.sites:
                fused[joined(path, site.norm)] = site.fused
                steps = site.norm.split('.')
                changed.update(
                    module.get_submodule('.'.join(steps[:n])) for n in range(len(steps) + 1)
                )
        if plan.failure:
            for name, _ in module.named_modules(prefix=path):
                left.setdefault(name, plan.failure)
    for _, module in list(holders(model)):
        if recompute or module in changed:  # Whichever is called first opens the recomputing scope.
            runtime.install(module, recompute, defers=module in changed)
    for module in changed:
        if isinstance(module, ActivatedNorm):
            module.defer = runtime.defer
    print_log(_report(model, fused, left), 'current')
    return model
