"""Finds each norm -> (add ->) activation in a traced forward, and makes it one call."""

import inspect
import operator
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from ..activations import ACTIVATIONS, NUMBERS
from .norm_fusion import Pattern
from .values import IN_PLACE

NO_ACTIVATION = 'no activation that fuses follows it in its block'
OWN_ACTIVATION = 'it has an activation of its own'
ACTIVATED_BEFORE_AN_ADD = 'its own activation lands before an add'
# An operation is one of these, or an activation's number and parameter.
TIMES_INPUT, SIGMOID, PLUS_3, OVER_6 = 'times input', 'sigmoid', 'plus 3', 'over 6'
Operation = str | tuple[int, float]
_RELU6, _SILU, _HARDSWISH = ((NUMBERS[name], 0.0) for name in ('relu6', 'silu', 'hardswish'))
# Activations as mmcv and timm write them out.
FORMULAS: dict[tuple[Operation | None, ...], tuple[int, float]] = {
    (SIGMOID, TIMES_INPUT): _SILU,
    (PLUS_3, _RELU6, OVER_6, TIMES_INPUT): _HARDSWISH,
    (PLUS_3, _RELU6, TIMES_INPUT, OVER_6): _HARDSWISH,
}


def _spellings(name: str, symbol: str) -> set[Callable]:
    methods = getattr(Tensor, name), getattr(Tensor, f'{name}_')
    return {getattr(torch, name), *methods, getattr(operator, symbol), IN_PLACE[symbol]}


_SUMS, _PRODUCTS = _spellings('add', 'add'), _spellings('mul', 'mul')
_QUOTIENTS, _SIGMOIDS = _spellings('div', 'truediv'), {torch.sigmoid, Tensor.sigmoid}
_DROPOUTS = {F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout}
_ACTIVATIONS = [
    (number, partial(spelling))
    for number, row in enumerate(ACTIVATIONS)
    for spelling in row.spellings
]


def _function_of(node: fx.Node) -> Any:
    return getattr(Tensor, str(node.target)) if node.op == 'call_method' else node.target


def _options_of(node: fx.Node) -> dict[str, Any]:
    """Return the arguments after the first by name, where the function tells their names."""
    function = _function_of(node)
    if not isinstance(function, FunctionType):
        return {**{f'#{i}': value for i, value in enumerate(node.args[1:])}, **node.kwargs}
    arguments = inspect.signature(function).bind(*node.args, **node.kwargs)
    arguments.apply_defaults()
    return dict(list(arguments.arguments.items())[1:])


def _is_in_place(node: fx.Node) -> bool:
    function = _function_of(node)
    is_named_so = function in IN_PLACE.values() or function.__name__.endswith('_')
    return is_named_so or bool(_options_of(node).get('inplace'))


def _past_idle_dropouts(node: fx.Node) -> fx.Node:
    while node.next.target in _DROPOUTS and node.next.args[:1] == (node,):
        options = _options_of(node.next)
        if options['p'] != 0 and options['training'] is not False:
            break
        node = node.next
    return node


def _operation_of(node: fx.Node, z: fx.Node) -> Operation | None:
    """Say what a node does to the result of the one before it. ``z`` is the activation's input."""
    function, is_plain = _function_of(node), not node.kwargs
    if function in _PRODUCTS and is_plain and node.args in ((z, node.prev), (node.prev, z)):
        return TIMES_INPUT
    if node.args[:1] != (node.prev,) or len(node.all_input_nodes) > 1:
        return None
    for number, spelling in _ACTIVATIONS:
        if function is spelling.func:
            row, options = ACTIVATIONS[number], _options_of(node)
            options.pop('inplace', None)
            param = options.pop(row.parameter or '', options.pop('#0', row.default_param))
            if options == spelling.keywords and isinstance(param, (int, float)):
                return number, float(param)
    terms = (SIGMOID, _SIGMOIDS, ()), (PLUS_3, _SUMS, (3,)), (OVER_6, _QUOTIENTS, (6,))
    for term, functions, constants in terms:
        if function in functions and node.args[1:] == constants and is_plain:
            return term
    return None


def _activation_after(z: fx.Node) -> tuple[Pattern, fx.Node] | None:
    """Return the activation that the next nodes apply to ``z``, and the last of those nodes."""
    node = z = _past_idle_dropouts(z)
    formula: tuple[Operation | None, ...] = ()
    while any(each[: len(formula)] == formula for each in FORMULAS):
        node = node.next
        formula += (operation := _operation_of(node, z),)
        is_whole = len(formula) == 1 and isinstance(operation, tuple)
        found: Any = operation if is_whole else FORMULAS.get(formula)
        if found is not None:
            # torch saves the output of a ReLU, and of a leaky one that works in place.
            number, param = found
            saves_output = _is_in_place(node) or ACTIVATIONS[number].parameter is None
            return Pattern((number, param, saves_output)), node
        if operation is None or (node.args[0] is z and _is_in_place(node)):
            break
    return None


def _is_add_of(node: fx.Node, term: fx.Node) -> bool:
    has_two_terms = len(node.all_input_nodes) == len(node.args) == 2 and not node.kwargs
    return _function_of(node) in _SUMS and has_two_terms and term in node.args


def fuse_after(norm: fx.Node, block: nn.Module) -> str | None:
    """Fuse a norm's call with the nodes right after it, or say why not.

    Nothing moves, so ranks that fuse differently still exchange in one order.
    """
    if block.get_submodule(str(norm.target)).has_activation:
        feeds_an_add = any(_is_add_of(user, norm) for user in norm.users)
        return ACTIVATED_BEFORE_AN_ADD if feeds_an_add else OWN_ACTIVATION
    if not norm.meta['is_bypassable'] or len(norm.args) != 1 or norm.kwargs:
        return 'it has a hook, or a forward of its own'
    z = _past_idle_dropouts(norm)
    add, residual = (z.next if _is_add_of(z.next, z) else None), None
    found = _activation_after(add or z)
    if found is None:
        return NO_ACTIVATION
    pattern, last = found
    if add is not None:
        is_first = add.args[0] is z
        residual = add.all_input_nodes[is_first]
        is_a_shortcut = residual.meta.get('is_bypassable')
        if _is_in_place(add) and not is_first and not (is_a_shortcut and len(residual.users) == 1):
            return 'it is added into another tensor'
        add_function = operator.iadd if _is_in_place(add) else operator.add
        pattern = pattern._replace(add=add_function, residual_is_first=not is_first)
    chain = [norm]
    while chain[-1] is not last:
        chain.append(chain[-1].next)
    if residual in chain or any(user not in chain for node in chain[:-1] for user in node.users):
        return 'its output is also used elsewhere'
    graph, path = norm.graph, norm.target  # timm's layers are their own block, and have no path.
    with graph.inserting_before(norm if path else next(iter(graph.nodes))):
        layer = graph.create_node('get_attr', path) if path else graph.placeholder('self')
    with graph.inserting_before(norm):
        operands = layer, norm.args[0], residual
        last.replace_all_uses_with(graph.call_function(_call_with(pattern), operands))
    for node in reversed(chain):
        graph.erase_node(node)
    return None


def _call_with(pattern: Pattern) -> Callable:
    def call(norm: Any, x: Tensor, residual: Tensor | None) -> Tensor:
        return norm.forward_fused(x, pattern, residual)

    call.__name__ = 'norm_' + str(pattern).replace(' + ', '_')  # As the printed forward shows it.
    return call
