"""What each norm of a fused model has fused, or why it has not, and the log of that."""

import logging
import re
from collections import Counter, defaultdict
from typing import Any, NamedTuple

from mmengine.logging import print_log
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from ..compat.instance_forward import forwards_on
from ..fusion.forwards import BlockForward, LayerNormForward
from ..fusion.norm_fusion import Pattern, is_fused
from ..fusion.patterns import ACTIVATED_BEFORE_AN_ADD, NO_ACTIVATION, OWN_ACTIVATION
from ..layers.base import ActivatedNorm
from .classes import has_drop_and_act

# Each library has classes of its own for these, with no base in common.
_OTHER_NORMS = re.compile(r'Frozen.*(BatchNorm|BN)|(Layer|RMS)Norm(\dd)?(Act)?(\dd)?(Fp32)?$')


class Outcome(NamedTuple):
    fused: str | None  # Such as 'add + relu'.
    obstacle: str | None


def is_another_norm(layer: nn.Module) -> bool:
    is_named_so = any(_OTHER_NORMS.search(cls.__name__) for cls in type(layer).__mro__)
    return is_named_so and not any(map(is_another_norm, layer.children()))


def _folds_its_norms(module: nn.Module) -> bool:
    """mmcv's ``ConvModule`` has a switch for it, and mmengine puts in a traced forward."""
    code = getattr(getattr(module.forward, '__self__', None), 'code', '')
    is_traced = isinstance(code, str) and 'efficient_conv_bn_eval' in code
    return is_traced or bool(getattr(module, 'efficient_conv_bn_eval_forward', None))


def _folded_norms(model: nn.Module) -> set[nn.Module]:
    """A norm in eval mode is then folded into its convolution, and never called."""
    parents = filter(_folds_its_norms, model.modules())
    return {layer for parent in parents for layer in parent.modules() if not layer.training}


def has_a_forward(module: nn.Module) -> bool:
    """A ``ModuleList`` or a ``ModuleDict`` has none."""
    return type(module).forward is not nn.Module.forward


def norms_of(block: nn.Module) -> list[nn.Module]:
    """Return the fused norms that the block's own forward may call."""
    found = [block] if is_fused(block) and has_drop_and_act(block) else []
    for child in block.children():
        if not has_a_forward(child):
            found += norms_of(child)
        elif is_fused(child) and not has_drop_and_act(child):
            found.append(child)
    return found


def _obstacles_in(block: nn.Module) -> dict[nn.Module, str]:
    name = type(block).__name__
    forward = next((each for each in forwards_on(block) if isinstance(each, BlockForward)), None)
    if forward is None:
        return dict.fromkeys(norms_of(block), f'{name} has a forward set on its instance')
    if not forward.traces:
        return {}
    latest = forward.traces[0]
    if latest.obstacle is not None:
        return dict.fromkeys(norms_of(block), f'{name} is not traced, since {latest.obstacle}')
    # A block further out may know that such an activation lands before an add.
    left = {path: why for path, why in latest.left.items() if why != OWN_ACTIVATION}
    return {block.get_submodule(path): why for path, why in left.items()}


def _outcome_of(layer: Any, obstacle: str) -> Outcome:
    if layer.fusion is None:
        return Outcome(None, 'it was not there when fuse() was called')
    if isinstance(layer.fusion.latest, Pattern):
        return Outcome(str(layer.fusion.latest), None)
    if layer.fusion.check.has_differed:
        return Outcome(None, 'its output is written where autograd does not see it')
    return Outcome(None, layer.fusion.latest or obstacle)


def outcomes(model: nn.Module) -> dict[str, Outcome]:
    """Return, by path, what each norm fused in its last call, or why it did not."""
    found, folded, blocks = {}, _folded_norms(model), filter(has_a_forward, model.modules())
    obstacles = {norm: why for block in blocks for norm, why in _obstacles_in(block).items()}
    for path, layer in model.named_modules():
        name = type(layer).__name__
        if isinstance(layer, ActivatedNorm) and layer in folded:
            found[path] = Outcome(None, 'efficient_conv_bn_eval bypasses it')
        elif isinstance(layer, ActivatedNorm):
            usual = OWN_ACTIVATION if layer.has_activation else NO_ACTIVATION
            found[path] = _outcome_of(layer, obstacles.get(layer, usual))
        elif any(isinstance(each, LayerNormForward) for each in forwards_on(layer)):
            found[path] = Outcome(None, f"{name} keeps torch's kernel, and is recomputed")
        elif is_another_norm(layer):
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
    fused = sum(what is not None for what, _ in found.values())
    header = f'mmsyncnorm fused {fused} of {len(found)} norm layers:'
    print_log('\n'.join([header, *summary(found)]), 'current')
    every_norm = (f'  {path}: {what or why}' for path, (what, why) in found.items())
    print_log('\n'.join(every_norm), 'current', logging.DEBUG)
    early = [path for path, (_, why) in found.items() if why == ACTIVATED_BEFORE_AN_ADD]
    if early:
        print_log(
            'These norm layers apply their activation before a residual add, which ruins '
            f'pretrained weights: {", ".join(early)}. Take the activation out of norm_cfg.',
            'current',
            logging.WARNING,
        )
