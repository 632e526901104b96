"""A module's hooks, which torch keeps in private tables."""

import copy
from collections.abc import Callable, Iterable
from operator import attrgetter

from torch import nn
from torch.nn.modules import module as every_module
from torch.utils.hooks import RemovableHandle

_TABLES = '_forward_pre_hooks', '_forward_hooks', '_backward_pre_hooks', '_backward_hooks'
GLOBAL_HOOKS: tuple[dict, ...] = attrgetter(*(f'_global{name}' for name in _TABLES))(every_module)
# All that a call of a module may run besides its forward. With none of it, `any` gives False.
hooks_of: Callable[[nn.Module], tuple] = attrgetter(*_TABLES, '_compiled_call_impl')


def count_hooks_made() -> int:
    """In this process, on modules and on tensors."""
    return RemovableHandle.next_id


def kinds_of_hooks(modules: Iterable[nn.Module]) -> tuple:
    """Describe their hooks and the global ones. One made anew in each step stays the same."""
    tables = *GLOBAL_HOOKS, *(getattr(module, name) for module in modules for name in _TABLES)
    return tuple(
        (position, getattr(hook, '__code__', type(hook)))
        for position, table in enumerate(tables)
        for hook in table.values()
    )


def remove_hooks_of_class(module: nn.Module, cls: type) -> None:
    """Remove the forward hooks that are instances of a class."""
    for table in module._forward_pre_hooks, module._forward_hooks:
        for key in [key for key, hook in table.items() if isinstance(hook, cls)]:
            del table[key]
            module._forward_hooks_always_called.pop(key, None)


def hook_numbers(module: nn.Module) -> tuple[int, ...]:
    return tuple(number for table in _TABLES for number in getattr(module, table))


def without_hooks(module: nn.Module, numbers: tuple[int, ...]) -> nn.Module:
    """Return a twin that shares all but these hooks."""
    twin = copy.copy(module)
    for table in _TABLES:
        hooks = getattr(module, table).items()
        setattr(twin, table, {number: hook for number, hook in hooks if number not in numbers})
    return twin


def swap_hooks_after_forward(first: nn.Module, second: nn.Module) -> None:
    """The hooks of backward go with them."""
    for name in vars(first):
        if name.startswith(('_forward_hooks', '_backward_', '_is_full_backward_hook')):
            vars(first)[name], vars(second)[name] = vars(second)[name], vars(first)[name]
