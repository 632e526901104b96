"""Tells at each call whether a block is as it was when its forward was traced."""

from collections.abc import Callable
from typing import Any

from torch import nn

from ..compat.hooks import GLOBAL_HOOKS, hooks_of
from ..compat.modules import children_of

MISSING = object()
# Takes the block, and whether to ignore hooks.
Holds = Callable[[nn.Module, bool], bool]


class Guard:
    """Collects conditions as Python source, in which the block is ``block``.

    Other modules are found by their names, so the result holds none, and serves replicas too.
    """

    def __init__(self) -> None:
        self.scope = {'children_of': children_of, 'hooks_of': hooks_of, 'MISSING': MISSING}
        self.variables: dict[str, str] = {}
        self.conditions: dict[str, None] = {}  # In order, since later ones use earlier variables.
        self.hook_conditions: dict[str, None] = {}
        self.expect_hooks(f'any({self.constant(GLOBAL_HOOKS)})', any(GLOBAL_HOOKS))

    def constant(self, value: Any) -> str:
        name = f'constant_{id(value)}'
        self.scope[name] = value
        return name

    def expect(self, source: str, value: Any) -> None:
        self.conditions[f'{source} is {self.constant(value)}'] = None

    def expect_hooks(self, source: str, is_true: bool) -> None:
        self.hook_conditions[source if is_true else f'not {source}'] = None

    def expect_child(self, parent: str, name: str, child: nn.Module | None) -> str:
        """Guard the child's class, and return the variable that stands for it."""
        source = f'children_of({parent}).get({name!r}, MISSING)'
        variable = self.variables.setdefault(source, f'module_{len(self.variables)}')
        self.expect(f'type({variable} := {source})', type(child))
        return variable

    def compile(self) -> Holds:
        state, hooks = ' and '.join(self.conditions) or True, ' and '.join(self.hook_conditions)
        return eval(
            f'lambda block, ignores_hooks: {state} and (ignores_hooks or {hooks})', self.scope
        )
