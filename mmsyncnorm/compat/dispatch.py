"""Seeing every operator at the dispatcher, below Python's tensor functions."""

from collections.abc import Iterator
from typing import Any

from .private import private

_Mode: Any = private('utils._python_dispatch.TorchDispatchMode', object)


class Observer(_Mode):
    """A mode that changes no result."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise a compiled part of the model would stay uncompiled for good.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch's own way would import the compiler. We use `never_compiled`.


def written_arguments(operator: Any, args: tuple, kwargs: dict) -> Iterator[Any]:
    """Yield what an operator declares that it overwrites: tensors, or lists of them."""
    schema = getattr(operator, '_schema', None)
    for position, argument in enumerate(schema.arguments if schema and schema.is_mutable else ()):
        if argument.alias_info is not None and argument.alias_info.is_write:
            yield args[position] if position < len(args) else kwargs.get(argument.name)
