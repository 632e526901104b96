"""Drops the saved tensors that can be made again. Autograd's graph says how each was made.

Each norm, and the model at its end, walks back as far as the last of our nodes. A recipe starts at
a node that keeps its input anyway: our norm, a layer norm, or an activation such as GELU.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..compat.autograd import node_class, peek, saved_arguments, saved_slots
from ..compat.compiler import never_compiled
from ..compat.devices import autocast_off
from ..compat.tensors import base_of, subclasses_ignored, version_of
from ..core import function as core
from .recipes import FromNorm, Kept, Recipe, WriteCheck

# A block's output is made from the previous block's. A chain is remade once and held until its
# backward, so its length bounds that memory.
LONGEST_CHAIN = 8
_OUR_NODE: Any = node_class(core.Normalization)
_REARRANGEMENTS = 'Permute', 'Transpose', 'View', 'Alias', 'Clone', 'ToCopy'
_LAYER_NORMS = {'NativeLayerNormBackward0': 'layer_norm', 'FusedRmsNormBackward0': 'rms_norm'}
# By kind of node: the function that it stands for. The node has saved any further arguments.
_KEEP_THEIR_INPUT: dict[str, Callable] = {
    'GeluBackward0': F.gelu,
    'SiluBackward0': F.silu,
    'MishBackward0': F.mish,
    'HardswishBackward0': F.hardswish,
    'HardtanhBackward0': F.hardtanh,
    'LeakyReluBackward0': F.leaky_relu,
    'EluBackward0': torch.ops.aten.elu,
}
_OPERATIONS: dict[str, Callable] = {
    **_KEEP_THEIR_INPUT,
    'ReluBackward0': torch.relu,
    'LeakyReluBackward1': F.leaky_relu,
    'EluBackward1': torch.ops.aten.elu,
    'AddBackward0': torch.add,
    'CloneBackward0': Tensor.detach,
    'AliasBackward0': Tensor.detach,
}


def attach(y: Tensor, x: Tensor, residual: Recipe | None, check: WriteCheck) -> None:
    """Give our norm's output its recipe, which pays only if the norm keeps its input anyway."""
    node: Any = y.grad_fn
    if node is None or check.has_differed or (record := node.record).works != core.FROM_INPUT:
        return
    if residual is None or residual.depth < LONGEST_CHAIN:
        node.recipe = FromNorm(y, record, x, residual, check)
    # After an add, the node has saved its output if that is enough, and otherwise the residual.
    if residual is not None and not record.plan.output_is_enough:
        residual.take_over(node, core.RESIDUAL_SLOT)
    elif residual is not None and node.recipe is not None:
        node.recipe.take_over(node, core.OUTPUT_SLOT)


@never_compiled
def note_layer_norm(y: Tensor, eps: float | None, check: WriteCheck) -> None:
    """Its node does not save ``eps``. A layer for images permutes its result."""
    node: Any = y.grad_fn
    while type(node).__name__.removesuffix('Backward0') in _REARRANGEMENTS:
        node = node.next_functions[0][0]
    if type(node).__name__ not in _LAYER_NORMS or 'layer_norm' in node.metadata:
        return
    # Copies, since FSDP and its like free a parameter until its own module's backward.
    slots = [slot for slot in saved_slots(type(node)) if slot.name in ('weight', 'bias')]
    vectors = {s.name: t.detach().clone() for s in slots if (t := peek(node, s)) is not None}
    function = getattr(F, _LAYER_NORMS[type(node).__name__])
    function = partial(function, **saved_arguments(node), **vectors, eps=eps)
    node.metadata['layer_norm'] = partial(_without_autocast, function)
    check.count_call()
    drop_upstream([node], check)


def _without_autocast(function: Callable, x: Tensor) -> Tensor:
    with autocast_off():
        return function(x)


def _function_of(node: Any) -> Callable | None:
    function = _OPERATIONS.get(type(node).__name__)
    if function is None:
        return node.metadata.get('layer_norm')
    arguments = saved_arguments(node)
    if function is torch.add:  # Its terms may change places.
        return function if arguments['alpha'] == 1 else None
    return partial(function, **arguments) if arguments else function


def _recipe_on(edge: tuple[Any, int], check: WriteCheck, reach: int = 6 * LONGEST_CHAIN) -> Any:
    """Return what makes a node's output, or None. A recipe lives only while it has users."""
    node, output_number = edge
    if node is None or output_number or not reach:
        return None
    if type(node) is _OUR_NODE and node.recipe is not None:
        return node.recipe
    known = (metadata := node.metadata).get(Recipe)
    if recipe := known and known():
        return recipe if recipe.depth or recipe.writes() == recipe.version else None
    if known is False or not (function := _function_of(node)):
        return None
    edges = node.next_functions
    first = _recipe_on(edges[0], check, reach - 1)
    sources, depth = [first], first.depth if first else 0
    if function is torch.add and first:
        second = _recipe_on(edges[1], check, reach - 1)
        if second and second.writes() <= second.version and first.depth + second.depth:
            # The deeper one is made first, so that few tensors wait at a time.
            sources = [second, first] if second.depth > first.depth else [first, second]
            depth = max(first.depth, 1) + max(second.depth, 1)
        else:
            depth = 0
    if 0 < depth <= LONGEST_CHAIN:
        recipe = Recipe(function, *sources, depth=depth)
        recipe.counter, recipe.version = first.counter, first.version + 1
    elif type(node).__name__ in _KEEP_THEIR_INPUT or 'layer_norm' in metadata:
        x = peek(node, saved_slots(type(node))[0])
        recipe = None if x is None else Recipe(function, Kept(x, check), depth=1)
    metadata[Recipe] = weakref.ref(recipe) if recipe else False
    return recipe or None


def _recipe_of(tensor: Tensor, check: WriteCheck) -> Recipe | None:
    """Return what gives this tensor's values, as far as versions and the write check can tell."""
    node: Any = tensor.grad_fn
    if type(node) is _OUR_NODE and (recipe := node.recipe):
        if version_of(tensor) == recipe.version and recipe.check.confirms(recipe, tensor):
            return recipe
        if recipe.check.has_differed and node.record.plan.activation_saves_output:
            node.written_output = tensor.detach()
        return None
    if (base := base_of(tensor)) is not tensor:  # A linear layer saves a view of its input.
        source = _recipe_of(base, check) if base.dtype == tensor.dtype else None
        layout = tensor.shape, tensor.stride(), tensor.storage_offset()
        return source and Recipe(lambda base: base.as_strided(*layout), source)
    if type(node).__name__ == 'ToCopyBackward0':  # Under autocast it saves a copy in a half type.
        source = _recipe_on(node.next_functions[0], check)
        recipe = source and source.writes() <= source.version and Recipe(Tensor.detach, source)
    else:
        recipe = _recipe_on((node, tensor.output_nr), check)
    if not (recipe and recipe.explains(version_of(tensor))):
        return None
    recipe.layout = tensor.stride(), tensor.dtype, tensor.device
    return recipe if not recipe.depth or recipe.check.confirms(recipe, tensor) else None


def source_of(residual: Tensor, check: WriteCheck) -> Recipe | None:
    """Return how a recipe gets the residual of a fused add at no cost in memory, if it can."""
    if type(residual.grad_fn) is not _OUR_NODE:
        drop_upstream([residual.grad_fn], check)
    return _recipe_of(residual, check)


def _recipe_of_copy(copy: Tensor, node: Any, check: WriteCheck) -> Recipe | None:
    """For an operation in place, which has saved a copy of what it overwrote."""
    recipe = _recipe_on(node.next_functions[0], check)
    is_intact = recipe and recipe.depth and recipe.writes() <= recipe.version + 1
    return recipe if is_intact and recipe.check.confirms(recipe, copy) else None


def _drop_saved(node: Any, check: WriteCheck) -> None:
    for slot in saved_slots(type(node)):
        tensor = peek(node, slot)
        if isinstance(tensor, Tensor) and (maker := tensor.grad_fn) is not None:
            is_a_clone = slot.name == 'self' and type(maker).__name__ == 'CloneBackward0'
            if is_a_clone and maker is not node.next_functions[0][0]:
                recipe = _recipe_of_copy(tensor, node, check)
            else:
                recipe = _recipe_of(tensor, check)
            if recipe and recipe.depth:
                recipe.take_over(node, slot)


def drop_upstream(waiting: list[Any], check: WriteCheck) -> None:
    """Visit each node once, as far back as our own, which have done the same."""
    with subclasses_ignored():
        for node in waiting:
            # A leaf's node may outlive the step, so it gets no mark.
            is_new = node and type(node) is not _OUR_NODE and (edges := node.next_functions)
            if is_new and 'visited' not in (metadata := node.metadata):
                metadata['visited'] = True
                waiting += dict(edges)
                _drop_saved(node, check)


def drop_before(x: Tensor, check: WriteCheck) -> None:
    """Drop what the nodes before our norm have saved. As a rule, that is one convolution."""
    node: Any = x.grad_fn
    while type(node).__name__ == 'AliasBackward0':  # A tensor subclass wraps each result in one.
        node = node.next_functions[0][0]
    slots = saved_slots(type(node))
    tensor = peek(node, slots[0]) if slots and slots[0].name in ('input', 'self') else None
    if type(tensor) is Tensor and (recipe := _recipe_of(tensor, check)) and recipe.depth:
        recipe.take_over(node, slots[0])
        maker: Any = tensor.grad_fn
        if type(maker).__name__ == 'ReluBackward0':  # The usual case. It has saved the same tensor.
            recipe.take_over(maker, saved_slots(type(maker))[0])
            maker = maker.next_functions[0][0]
        return None if type(maker) is _OUR_NODE else drop_upstream([maker], check)
    drop_upstream([node], check)
    with subclasses_ignored():
        # If the convolution still holds its input, the recipe of a later add may start there.
        if tensor is not None and tensor.grad_fn and not tensor.output_nr:
            kept = Kept(tensor, check)
            if kept.take_over(node, slots[0]):
                tensor.grad_fn.metadata[Recipe] = weakref.ref(kept)
