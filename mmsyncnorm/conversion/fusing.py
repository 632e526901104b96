"""``fuse``, and its list of what was fused."""

import logging
import re
from collections import Counter, defaultdict
from typing import TypeVar

from mmengine.logging import print_log
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from ..compat.hooks import stop_surrounding
from ..fusion.norm_fusion import NormFusion, Outcome, is_fused
from ..fusion.region import add_regions, make_region
from ..fusion.watching import ACTIVATED_BEFORE_AN_ADD
from ..layers.base import ActivatedNorm
from ..replay.replayer import start_replaying, stop_replaying

Model = TypeVar('Model', bound=nn.Module)
# Each library has classes of its own for these, with no base in common.
_OTHER_NORMS = re.compile(r'Frozen.*(BatchNorm|BN)|(Layer|RMS)Norm(\dd)?(Act)?(\dd)?(Fp32)?$')


def _is_another_norm(layer: nn.Module) -> bool:
    is_named_so = any(_OTHER_NORMS.search(cls.__name__) for cls in type(layer).__mro__)
    return is_named_so and not any(map(_is_another_norm, layer.children()))


def _folds_its_norms(module: nn.Module) -> bool:
    """mmcv's ``ConvModule`` has a switch for it, and mmengine puts in a traced forward."""
    code = getattr(getattr(module.forward, '__self__', None), 'code', '')
    is_traced = isinstance(code, str) and 'efficient_conv_bn_eval' in code
    return is_traced or bool(getattr(module, 'efficient_conv_bn_eval_forward', None))


def _folded_norms(model: nn.Module) -> set[nn.Module]:
    """A norm in eval mode is then folded into its convolution, and never called."""
    parents = filter(_folds_its_norms, model.modules())
    return {layer for parent in parents for layer in parent.modules() if not layer.training}


def outcomes(model: nn.Module) -> dict[str, Outcome]:
    """Return, by path, what each norm of a fused model has fused so far, or why it has not."""
    found, folded = {}, _folded_norms(model)
    for path, layer in model.named_modules():
        name = type(layer).__name__
        if isinstance(layer, ActivatedNorm):
            outcome = None if layer.fusion is None else layer.fusion.outcome()
            reason = 'efficient_conv_bn_eval bypasses it' if layer in folded else 'it has not run'
            found[path] = outcome or Outcome(None, reason)
        elif _is_another_norm(layer):
            found[path] = Outcome(None, f'{name} is left alone')
        elif isinstance(layer, (_NormBase, nn.GroupNorm)):
            found[path] = Outcome(None, f'{name} is not converted')
    return found


def summary(found: dict[str, Outcome]) -> list[str]:
    """Count the norms by what they fused, and the rest by reason, with one path as an example."""
    fused = Counter(what for what, _ in found.values() if what)
    left = defaultdict(list)
    for path, (_, why) in found.items():
        if why:
            left[why].append(path)
    by_count = sorted(left.items(), key=lambda item: -len(item[1]))
    return [
        *(f'{count:5} fused with {what}' for what, count in fused.most_common()),
        *(f'{len(paths):5} left, such as {paths[0]}: {why}' for why, paths in by_count),
    ]


def report(model: nn.Module) -> None:
    found = outcomes(model)
    fused = [f'  fused {path} + {what}' for path, (what, _) in found.items() if what]
    left = [f'  left {path}: {why}' for path, (_, why) in found.items() if why]
    header = f'mmsyncnorm fused {len(fused)} norm layers and left {len(left)}:'
    print_log('\n'.join([header, *fused, *left]), 'current')
    early = [path for path, (_, why) in found.items() if why == ACTIVATED_BEFORE_AN_ADD]
    if early:
        print_log(
            'These norm layers apply their activation before a residual add, which ruins '
            f'pretrained weights: {", ".join(early)}. Take the activation out of norm_cfg.',
            'current',
            logging.WARNING,
        )


def unfuse(model: nn.Module) -> None:
    for module in model.modules():
        stop_surrounding(module)
        stop_replaying(module)
        if isinstance(module, ActivatedNorm):
            vars(module).pop('fusion', None)


def fuse(model: Model, recompute: bool = True, graphs: bool = False) -> Model:
    """Run each norm -> activation and norm -> add -> activation as one kernel.

    The model is changed in place. It keeps its function, its classes, its keys and its hooks. The
    norms learn from the first step, after which the log says what was fused.

    Args:
        recompute: Also drop the norms' outputs until backward, and make them again there.
        graphs: Replay the model's static parts as CUDA graphs, from the fifth training step on.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f'fuse() takes an nn.Module, got {type(model).__name__}.')
    unfuse(model)
    for layer in model.modules():
        if isinstance(layer, ActivatedNorm):
            layer.fusion = NormFusion(recompute)
    add_regions(model, is_fused)
    if not isinstance(model, ActivatedNorm):
        make_region(model, report)
        if graphs:
            start_replaying(model)
    return model
