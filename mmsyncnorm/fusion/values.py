"""What a traced forward sees in place of a tensor, and the code that would tell the two apart."""

import dis
import operator
from collections.abc import Callable
from functools import cache, partialmethod
from types import CodeType
from typing import Any, NoReturn

from torch import Tensor, fx

# Not `data`: a write through it needs the activation's own node in autograd.
_TENSOR_ATTRIBUTES = 'shape', 'ndim', 'dtype', 'device', 'requires_grad', 'is_cuda', 'T', 'mT'
_STATEMENTS = {
    **dict.fromkeys(('PUSH_EXC_INFO', 'SETUP_FINALLY', 'SETUP_WITH'), 'it has a try or a with'),
    **dict.fromkeys(('STORE_GLOBAL', 'DELETE_GLOBAL'), 'it sets a global'),
    **dict.fromkeys(('MATCH_SEQUENCE', 'MATCH_MAPPING'), 'it has a match'),
}


class Untraceable(Exception):
    pass


class Value(fx.Proxy):
    """An argument of the forward, or what an operation or a child gave."""

    __rpow__ = None  # fx writes a negative base without its brackets.

    def __getattr__(self, name: str) -> Any:
        record = self.tracer.create_proxy
        if name in _TENSOR_ATTRIBUTES:
            return record('call_function', getattr, (self, name), {})
        if name.startswith('_') or not callable(getattr(Tensor, name, None)):
            raise AttributeError(f'it reads .{name} of a tensor')
        return lambda *args, **kwargs: record('call_method', name, (self, *args), kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ('node', 'tracer'):
            raise Untraceable(f'it sets .{name} of a tensor')
        vars(self)[name] = value

    def __bool__(self) -> NoReturn:
        raise Untraceable('it branches on a tensor')

    def in_place(self, function: Callable, other: Any) -> Any:
        return self.tracer.create_proxy('call_function', function, (self, other), {})


def _trace_in_place(name: str) -> Callable:
    """fx would make ``a += b`` out of place, or else rebind ``a`` for its other users."""

    def apply(first: Any, second: Any) -> Any:
        return getattr(operator, name)(first, second)

    apply.__name__ = apply.__qualname__ = name
    setattr(Value, f'__{name}__', partialmethod(Value.in_place, apply))
    return apply


_OPERATORS = 'add sub mul truediv floordiv mod pow matmul and or xor lshift rshift'
IN_PLACE = {name: _trace_in_place(f'i{name}') for name in _OPERATORS.split()}


@cache
def obstacle_in(code: CodeType) -> str | None:
    """Find what a traced value cannot notice, such as ``is None`` on what a child returns."""
    unassigned = set(code.co_varnames[: code.co_argcount])
    earlier: list[dis.Instruction] = []
    for each in dis.get_instructions(code):
        if each.opname in _STATEMENTS:
            return _STATEMENTS[each.opname]
        if each.opname == 'IS_OP' or each.opname.endswith(('_IF_NONE', '_IF_NOT_NONE')):
            has_constant = each.opname != 'IS_OP' or earlier.pop().opname == 'LOAD_CONST'
            operand = earlier[-1]
            is_argument = operand.opname.startswith('LOAD_FAST') and operand.argval in unassigned
            if not (has_constant and (operand.opname == 'LOAD_ATTR' or is_argument)):
                return "it tests a variable with 'is'"
        if each.opname.startswith('STORE_FAST'):
            unassigned -= {each.argval} if isinstance(each.argval, str) else set(each.argval)
        if each.opname != 'EXTENDED_ARG':
            earlier.append(each)
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return next(filter(None, map(obstacle_in, inner)), None)
