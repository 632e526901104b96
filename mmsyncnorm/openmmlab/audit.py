"""Checks a built model for set-ups that would lose, or misplace, a layer's own activation."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from ..layers.base import ActivatedBatchNorm
from .registry import LAYERS

_CURE = "Give norm_cfg activation='identity' and add FuseNormHook, or call revert() first."


class DroppedActivationError(ValueError):
    pass


def _batch_layers_in(config: Any) -> Iterator[ActivatedBatchNorm]:
    """Yield a sample of each of our batch layers that the config asks for."""
    if isinstance(config, Mapping):
        name = config.get('type')
        for key, layer in LAYERS.items():
            named = name in (key, layer, f'mmsyncnorm.{layer.__name__}')
            if named and issubclass(layer, ActivatedBatchNorm):
                yield layer(1, **{k: v for k, v in config.items() if k == 'activation'})
        config = list(config.values())
    if isinstance(config, (list, tuple)):
        for item in config:
            yield from _batch_layers_in(item)


def _is_activated(layer: object) -> bool:
    return isinstance(layer, ActivatedBatchNorm) and layer.has_activation


def refuse_lost_activations(model: nn.Module, config: Mapping[str, Any]) -> None:
    """These tools take any ``_BatchNorm`` for a plain one."""
    asked = any(map(_is_activated, _batch_layers_in(config.get('model'))))
    built = any(map(_is_activated, model.modules()))
    for key in ('sync_bn', 'fuse_conv_bn'):
        if config.get(key) and (asked or built):
            raise DroppedActivationError(f"{key} would drop the norm layers' activation. {_CURE}")
    if asked and not built:
        raise DroppedActivationError(
            'The config asks for norm layers with an activation and the model has none: a '
            f'converter or conv-BN folding has dropped it. {_CURE}'
        )
    for path, module in model.named_modules():
        if getattr(module, 'efficient_conv_bn_eval_forward', None) and _is_activated(module.norm):
            raise DroppedActivationError(
                f'efficient_conv_bn_eval in {path} would drop the activation of its norm. {_CURE}'
            )


def audit(runner: Any) -> None:
    if getattr(runner, '_mmsyncnorm_audited', False):  # The launcher and the hook both ask.
        return
    refuse_lost_activations(runner.model, runner.cfg)
    runner._mmsyncnorm_audited = True
    if runner.cfg.get('sync_bn') and any(_batch_layers_in(runner.cfg.get('model'))):
        runner.logger.warning("sync_bn replaces mmsyncnorm's layers with slower ones. Remove it.")
    checkpoints = any(getattr(module, 'with_cp', False) for module in runner.model.modules())
    if checkpoints and runner.cfg.get('find_unused_parameters'):
        runner.logger.warning('DDP fails with both with_cp and find_unused_parameters. Use one.')
