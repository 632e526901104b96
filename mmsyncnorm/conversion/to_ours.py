"""``convert``."""

from collections.abc import Mapping
from typing import Any, TypeVar

from mmengine.logging import print_log
from mmengine.registry import MODELS
from torch import distributed, nn

from ..activations import NONE, number_of
from ..exchange.ranks import SyncGroup
from ..layers.base import ActivatedNorm
from ..layers.encoding import EncodingSyncBatchNorm
from . import classes
from .classes import Row

Model = TypeVar('Model', bound=nn.Module)


class ConversionError(ValueError):
    pass


def _is_ours(cls: object) -> bool:
    return isinstance(cls, type) and issubclass(cls, ActivatedNorm)


class _Target:
    """A checked ``norm_cfg``."""

    def __init__(self, norm_cfg: Mapping[str, Any]) -> None:
        name = norm_cfg.get('type') if isinstance(norm_cfg, Mapping) else None
        self.cls: Any = MODELS.get(name) if isinstance(name, str) else name
        if not _is_ours(self.cls):
            names = ', '.join(key for key, cls in MODELS.module_dict.items() if _is_ours(cls))
            raise ConversionError(
                f'Cannot convert to {norm_cfg!r}. Give dict(type=...) with one of {names}.'
            )
        if number_of(norm_cfg.get('activation', 'none')) != NONE:
            raise ConversionError(
                'An activation in norm_cfg would change what the model computes. Convert without '
                "one, then call fuse() to move the model's own activations into the norms."
            )
        self.row = classes.row_of_our_class(self.cls)
        unused = 'type', 'requires_grad', 'num_groups'
        self.options = {key: value for key, value in norm_cfg.items() if key not in unused}
        self.options['activation'] = 'identity'
        sample = self._sample()
        self.synchronises = sample.sync_group is not None and sample.sync

    def _sample(self) -> Any:
        sizes = (1, 1) if self.row.kind == 'group' else (1,)
        return self.cls(*sizes, **self.options)

    def apply(self, layer: Any, row: Row) -> None:
        group = take_group(layer)
        own = {k: v for k, v in vars(self._sample()).items() if k in ActivatedNorm.OWN_ATTRIBUTES}
        own.update({key: self.options[key] for key in ('eps', 'momentum') if key in self.options})
        if isinstance(layer, ActivatedNorm):
            kept = 'activation', 'activation_param', 'fusion'
            own.update({name: value for name, value in vars(layer).items() if name in kept})
            for name in ActivatedNorm.OWN_ATTRIBUTES:
                vars(layer).pop(name, None)
        by_dimensions = {self.row.local: row.local, self.row.synchronised: row.synchronised}
        classes.change_class(layer, by_dimensions.get(self.cls, self.cls))
        vars(layer).update(own)
        if self.cls not in by_dimensions:
            layer.source_dimensions = row.dimensions
        if self.synchronises and layer.process_group is None:
            layer.process_group = group


def take_group(layer: Any) -> Any:
    """Return a layer's process group, and remove what another package kept for it."""
    sync_group = getattr(layer, 'sync_group', None)
    group = sync_group.group if sync_group else getattr(layer, 'process_group', None)
    if classes.synchronising_mode(layer):
        group = vars(layer).get('group', group)
        for name in ('process_group', 'group', 'group_size', 'stats_mode'):
            vars(layer).pop(name, None)
    return None if group is None or group is distributed.group.WORLD else group


def _convert_like_for_like(layer: Any, row: Row) -> None:
    mode, group = classes.synchronising_mode(layer), take_group(layer)
    classes.change_class(layer, row.synchronised if mode else row.local)
    layer.keep_layout = False
    # timm's fast norm switches autocast off, to stay in the half type.
    layer.keep_dtype = any(vars(layer).get(name) for name in ('fast_norm', '_fast_norm'))
    if mode:
        layer.process_group, layer.stats_mode = group, mode
        layer.stands_for_sync_bn = mode == 'N'  # mmdet3d's layers are no SyncBatchNorm.


def synchronise(layer: Any, group: Any) -> None:
    """Make one of our batch layers equal to one big batch over the ranks of ``group``."""
    if not layer.sync:
        layer.sync = layer.stands_for_sync_bn = True
    if layer.sync_group is None:
        ours = classes.parts_of(layer).ours
        classes.change_class(layer, classes.SYNCHRONISED.get(ours, ours))
        layer.stands_for_sync_bn = True
    if layer.sync_group is None or layer.sync_group.group is not group:
        layer.sync_group = SyncGroup(group)
    layer.stats_mode = 'N'


def make_local(layer: Any) -> None:
    """Undo ``synchronise``."""
    layer.stands_for_sync_bn = False
    if isinstance(layer, EncodingSyncBatchNorm):
        layer.sync = False
    else:
        ours = classes.parts_of(layer).ours
        classes.change_class(layer, classes.LOCAL.get(ours, ours))
        layer.sync_group = None


def convert(
    model: Model,
    norm_cfg: Mapping[str, Any] | None = None,
    *,
    sync: bool = False,
    keep_layout: bool = False,
    keep_dtype: bool = False,
) -> Model:
    """Turn the model's batch, instance and group norms into ours, in place, and return it.

    Each layer keeps its settings, mode, hooks, parameters and buffers, so an optimiser and DDP stay
    valid. No activation is added. An error leaves the model as it was.

    Args:
        norm_cfg: Convert only the layers of this type's kind, to this type. By default all are
            converted, and those that were synchronised stay so.
        sync: Also make every batch norm equal to one big batch over the ranks.
        keep_layout: Give channels-last output for channels-last input, where torch's instance
            norm and its group norm on a GPU do not. That saves a copy.
        keep_dtype: Give the input's type, where torch's group norm under a GPU's autocast gives
            float32. Layers that ``norm_cfg`` names do both.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f'convert() takes an nn.Module, got {type(model).__name__}.')
    target = None if norm_cfg is None else _Target(norm_cfg)
    chosen: list[tuple[Any, Row]] = []
    for path, layer in model.named_modules():
        row = classes.row_of(layer)
        if row is None or (target and row.kind != target.row.kind and not sync):
            continue
        if classes.has_known_forward(layer) or (isinstance(layer, ActivatedNorm) and not target):
            chosen.append((layer, row))
            continue
        name = f'{path or "the model"}: {type(layer).__name__}'
        reason = f'{name} is lazy, or has its own or a patched forward'
        if row.kind == 'batch' and (sync or (target and target.synchronises)):
            raise ConversionError(
                f'Cannot synchronise {reason}. Run a lazy layer once first. Otherwise replace the '
                'layer, or convert only the other parts of the model.'
            )
        print_log(f'convert left {reason}.', 'current')
    for layer, row in chosen:
        is_synced = sync and row.kind == 'batch'
        if target and row.kind == target.row.kind:
            target.apply(layer, row)
        elif not isinstance(layer, ActivatedNorm) and (is_synced or not target):
            _convert_like_for_like(layer, row)
        if is_synced:
            synchronise(layer, take_group(layer))
        if isinstance(layer, ActivatedNorm):
            layer.keep_layout |= bool(keep_layout)
            layer.keep_dtype |= bool(keep_dtype)
    return model
