"""Which of our classes stands for which of torch's, and how a layer changes its class."""

import sys
from functools import cache
from types import MethodType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn.modules.instancenorm import _InstanceNorm

from ..compat.instance_forward import InstanceForward
from ..compat.modules import own_tensors
from ..layers import batch_norm as batch
from ..layers import instance_norm as instance
from ..layers.abn import ABN, InPlaceABN, InPlaceABNSync
from ..layers.base import ActivatedNorm
from ..layers.deconv import SyncND
from ..layers.group_norm import FusedGroupNorm
from ..layers.self_fusing import SelfFusingABN, SelfFusingABNSync


class Row(NamedTuple):
    torch: Any
    local: Any
    synchronised: Any = None
    kind: str = 'batch'
    dimensions: int | None = None  # None for any number.


TABLE = (
    Row(nn.InstanceNorm1d, instance.FusedInstanceNorm1d, None, 'instance', 1),
    Row(nn.InstanceNorm2d, instance.FusedInstanceNorm2d, None, 'instance', 2),
    Row(nn.InstanceNorm3d, instance.FusedInstanceNorm3d, None, 'instance', 3),
    Row(nn.GroupNorm, FusedGroupNorm, None, 'group'),
    Row(nn.BatchNorm1d, batch.FusedBatchNorm1d, batch.NaiveSyncBatchNorm1d, 'batch', 1),
    Row(nn.BatchNorm2d, batch.FusedBatchNorm2d, batch.NaiveSyncBatchNorm2d, 'batch', 2),
    Row(nn.BatchNorm3d, batch.FusedBatchNorm3d, batch.NaiveSyncBatchNorm3d, 'batch', 3),
    Row(None, batch.FusedBatchNorm, batch.NaiveSyncBatchNorm),
)
ANY_BATCH = TABLE[-1]
SYNCHRONISED = {row.local: row.synchronised for row in TABLE if row.synchronised} | {
    ABN: InPlaceABNSync,
    InPlaceABN: InPlaceABNSync,
    SelfFusingABN: SelfFusingABNSync,
}
LOCAL = {synchronised: local for local, synchronised in SYNCHRONISED.items()}

# The forwards that we know, by package and class, since those packages need not be installed.
_SYNCHRONISING = {
    ('torch', 'SyncBatchNorm'): 'N',
    ('mmcv', 'SyncBatchNorm'): 'N',
    ('timm', 'SyncBatchNormAct'): 'N',
    ('mmdet3d', 'NaiveSyncBatchNorm1d'): 'rank',
    ('mmdet3d', 'NaiveSyncBatchNorm2d'): 'rank',
}
_WITH_DROP_AND_ACT = {
    ('timm', name)
    for name in ('BatchNormAct2d', 'SyncBatchNormAct', 'GroupNormAct', 'GroupNorm1Act')
}
_KNOWN = {
    *_SYNCHRONISING,
    *_WITH_DROP_AND_ACT,
    *(('torch', name) for name in ('_BatchNorm', '_InstanceNorm', 'GroupNorm')),
    *(('timm', name) for name in ('GroupNorm', 'GroupNorm1')),
}
_WRAPPING_MODULES = 'torch.nn.utils.parametrize', 'torch.distributed.'
# Where accelerate keeps the bound forward that its hooks call.
_WRAPPED_FORWARD = '_old_forward'


def _package(thing: Any) -> str:
    return str(thing.__module__).partition('.')[0]


def _forward_of(cls: type) -> tuple[str, str]:
    owner = next(base for base in cls.__mro__ if 'forward' in vars(base))
    return _package(owner), owner.__name__


class Parts(NamedTuple):
    """What a layer's class is made of.

    Attributes:
        wrappers: The classes that parametrisation and ``fully_shard`` put on top, outermost first.
        theirs: The user's or timm's subclass, whose methods must stay.
        ours: Our class, once the layer has one.
    """

    wrappers: tuple[type, ...]
    theirs: Any
    ours: Any


def parts_of(layer: nn.Module) -> Parts:
    cls: Any = type(layer)
    wrappers: tuple[type, ...] = ()
    while cls.__module__.startswith(_WRAPPING_MODULES):
        wrappers, cls = (*wrappers, cls), cls.__bases__[-1]
    if 'combines' in vars(cls):
        return Parts(wrappers, *cls.combines)
    if issubclass(cls, ActivatedNorm):
        return Parts(wrappers, None, cls)
    if _package(cls) in ('torch', 'mmengine', 'mmcv', 'mmdet3d'):
        return Parts(wrappers, None, None)
    if _forward_of(cls) == ('timm', 'SyncBatchNormAct') and _package(cls) == 'timm':
        # DDP refuses any nn.SyncBatchNorm on a CPU, and mmengine would revert it.
        cls = sys.modules[cls.__module__].BatchNormAct2d if has_drop_and_act(layer) else None
    return Parts(wrappers, cls, None)


def has_drop_and_act(layer: nn.Module) -> bool:
    return hasattr(layer, 'act') and any(
        (_package(cls), cls.__name__) in _WITH_DROP_AND_ACT for cls in type(layer).__mro__
    )


def _is_patched(cls: type) -> bool:
    """Whether a forward from another file was put on this class. ``wraps`` copies all but this."""
    forward = vars(cls).get('forward')
    home = getattr(forward, '__globals__', {}).get('__name__')
    return forward is not None and home != cls.__module__ and _package(cls) != 'mmsyncnorm'


def _holds_class_forward(layer: nn.Module, name: str) -> bool:
    held: Any = vars(layer).get(name)
    return getattr(held, '__func__', None) is type(layer).forward and held.__self__ is layer


def is_wrapped(layer: nn.Module) -> bool:
    """Whether the instance has a forward that is not just its class's."""
    is_fused = isinstance(vars(layer).get('forward'), InstanceForward)
    return 'forward' in vars(layer) and not (is_fused or _holds_class_forward(layer, 'forward'))


def has_known_forward(layer: nn.Module) -> bool:
    if is_wrapped(layer) and not _holds_class_forward(layer, _WRAPPED_FORWARD):
        return False
    if isinstance(layer, nn.modules.lazy.LazyModuleMixin):
        return False
    if not isinstance(layer, ActivatedNorm) and any(map(_is_patched, type(layer).__mro__)):
        return False
    if type(layer).__module__.startswith('torch.ao.'):  # Quantised, under the same names.
        return False
    forward = _forward_of(type(layer))
    return forward in _KNOWN or forward[0] == 'mmsyncnorm'


def synchronising_mode(layer: nn.Module) -> str | None:
    """Return the ``stats_mode`` that equals another package's synchronised layer."""
    return _SYNCHRONISING.get(_forward_of(type(layer)))


def row_of_our_class(cls: Any) -> Row:
    rows = (row for row in TABLE if issubclass(cls, (row.local, row.synchronised or row.local)))
    return next(rows, ANY_BATCH)


def row_of(layer: nn.Module) -> Row | None:
    """Return None for what is no batch, instance or group norm."""
    if isinstance(layer, SyncND):  # A GroupNorm in name only.
        return None
    if isinstance(layer, ActivatedNorm):
        row = row_of_our_class(type(layer))
        source = 'batch', getattr(layer, 'source_dimensions', None)
        if row is ANY_BATCH:
            return next(row for row in TABLE if (row.kind, row.dimensions) == source)
        return row
    for row in TABLE[:-1]:
        if isinstance(layer, row.torch):
            if row.kind != 'batch':
                return row
            check = getattr(layer._check_input_dim, '__func__', None)
            return row if check is row.torch._check_input_dim else ANY_BATCH
    # mmcv's SyncBatchNorm and inplace_abn's layers are no _BatchNorm. A frozen one has no momentum.
    has_statistics = 'running_var' in own_tensors(layer) and hasattr(layer, 'momentum')
    return ANY_BATCH if has_statistics and not isinstance(layer, _InstanceNorm) else None


@cache
def _combined(theirs: type, ours: Any) -> type:
    """Return a subclass of both, in which only the normalisation is ours."""

    def norm_drop_act(self: Any, x: Tensor) -> Tensor:
        y = ours.forward(self, x)
        return y if isinstance(x, Proxy) else self.act(self.drop(y))  # fx records the whole layer.

    def reduce(self: Any, _: int) -> tuple:
        return unpickle_layer, (theirs, ours), *object.__reduce_ex__(self, 2)[2:]

    forward = norm_drop_act if _forward_of(theirs) in _WITH_DROP_AND_ACT else ours.forward
    body = {'combines': (theirs, ours), 'forward': forward, '__reduce_ex__': reduce}
    # mmengine's initialisers look only at the direct bases.
    shared = [base for base in theirs.__bases__ if issubclass(ours, base)]
    return type(theirs.__name__, (theirs, ours, *shared), body)


def unpickle_layer(theirs: type, ours: type) -> Any:
    """Pickles name this function, since a combined class cannot be imported."""
    return object.__new__(_combined(theirs, ours))


def change_class(layer: nn.Module, new: Any) -> None:
    """Put one of our classes, or of torch's, in place of the present one."""
    wrappers, theirs, _ = parts_of(layer)
    if theirs is not None:
        new = _combined(theirs, new) if issubclass(new, ActivatedNorm) else theirs
    for wrapper in reversed(wrappers):
        *mixins, old = wrapper.__bases__
        name = wrapper.__name__.removesuffix(old.__name__) + new.__name__
        new = type(name, (*mixins, new), dict(vars(wrapper)))
    bound = [name for name in ('forward', _WRAPPED_FORWARD) if _holds_class_forward(layer, name)]
    layer.__class__ = new
    vars(layer).update({name: MethodType(new.forward, layer) for name in bound})
