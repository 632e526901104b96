"""Builds a config's model with no download, and gives it random weights."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from mmengine import Config, DefaultScope
from mmengine.logging import MMLogger
from mmengine.model import convert_sync_batchnorm
from mmengine.model.efficient_conv_bn_eval import turn_on_efficient_conv_bn_eval
from mmengine.registry import MODELS
from mmengine.runner import turn_on_activation_checkpointing
from torch import nn

from ..launch import UsageError


def cause_of(error: BaseException) -> str:
    return f'{type(error).__name__}: {str(error).strip().rstrip(".")}'.removesuffix(': ')


@contextmanager
def explained(what: str, cure: str) -> Iterator[None]:
    """For the user's own code, which may raise anything."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f'{what}: {cause_of(error)}. {cure}') from error


@contextmanager
def quietly(level: int = logging.WARNING) -> Iterator[None]:
    """Fusion and graphs would log their counts for each contender."""
    logger = MMLogger.get_current_instance()
    before = logger.level
    logger.setLevel(level)
    try:
        yield
    finally:
        logger.setLevel(before)


def _without_downloads(value: Any) -> Any:
    """Most checkpoints load in ``init_weights``, which is never called. These load earlier."""
    if type(value) in (list, tuple):
        return type(value)(map(_without_downloads, value))
    if isinstance(value, dict):
        for key, item in value.items():
            value[key] = _without_downloads(item)
        if value.get('pretrained') is True or 'TIMMBackbone' in str(value.get('type')):
            value['pretrained'] = False
        for key in {'pretrained', 'checkpoint_path', 'teacher_ckpt'} & set(value):
            value[key] = value[key] and None
    return value


def build_model(config: Config) -> nn.Module:
    cure = 'Check `model` and `default_scope` in the config, and install the packages they name.'
    scope = DefaultScope.overwrite_default_scope(config.get('default_scope'))
    with explained('Cannot build the model', cure), scope:
        if config.get('data_preprocessor') is not None:  # As a Runner does.
            config.model.setdefault('data_preprocessor', config.data_preprocessor)
        model = MODELS.build(_without_downloads(config.model))
        return convert_sync_batchnorm(model, config.sync_bn) if config.get('sync_bn') else model


def set_up_as_a_runner(config: Config, model: nn.Module) -> None:
    """These replace a module's forward with one that is tied to it, so each copy needs its own."""
    for key, turn_on in (
        ('activation_checkpointing', turn_on_activation_checkpointing),
        ('efficient_conv_bn_eval', turn_on_efficient_conv_bn_eval),
    ):
        if config.get(key) is not None:
            with explained(f'Cannot turn on {key}', 'Check the modules that it names.'):
                turn_on(model, config[key])


@torch.no_grad()
def randomise(model: nn.Module) -> None:
    """No weight is zero, which would hide a branch. Positive biases keep a deep net from chaos."""
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if not parameter.is_floating_point():
            continue
        if parameter.dim() > 1 and parameter.numel():
            parameter.normal_(0, parameter[0].numel() ** -0.5)
        else:
            parameter.uniform_(0 if name.endswith('bias') else 0.5, 1)
    for name, buffer in model.named_buffers():
        if name.endswith(('running_mean', 'running_var')):
            buffer.uniform_(*((0, 0.5) if name.endswith('mean') else (1, 2)))
