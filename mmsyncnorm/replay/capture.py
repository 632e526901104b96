"""Captures the calls of an earlier step, and lets the graphs serve only if they equal eager code.

It happens between two steps, so the eager run and the pool never need their memory at once.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core import second_order
from . import cuda
from .graphed import CapturedStep, GraphedCall
from .part import Part, Signature, gradients_of, preserving_state
from .pytree import NotTensors, flatten, unflatten

# Kernels that add with atomics differ from run to run, and TF32 or a half type magnifies that. So a
# replay may differ from eager code by a multiple of what two eager runs do. It may also differ by
# the rounding of another kernel, which a library can choose under a capture.
SPREADS_ALLOWED, ROUNDING, HALF_ROUNDING = 4, 2e-3, 3e-2


class Sample:
    """One call of a real step, with its inputs and the gradients that its outputs got."""

    is_unusual = False  # Whether backward came twice, or was differentiated.

    def __init__(self, part: Part, signature: Signature, inputs: list[Tensor]) -> None:
        self.part, self.signature = part, signature
        self.inputs = [x.detach().requires_grad_(x.requires_grad) for x in inputs]
        self.grad_outputs: list[Tensor | None] = []
        self.is_differentiable = False

    @property
    def has_grad_output(self) -> bool:
        return any(dy is not None for dy in self.grad_outputs)

    def pass_on(self, result: Any) -> Any:
        outputs: list[Tensor] = []
        try:
            structure = flatten(result, outputs)
        except NotTensors:
            self.is_unusual = True
            return result
        # Copies get only the gradients that come from outside the part.
        copies = [y.clone() for y in outputs]
        self.grad_outputs = [None] * len(copies)
        for place, y in enumerate(copies):
            if y.requires_grad:
                self.is_differentiable = True
                y.register_hook(lambda dy, place=place: self._receive(place, dy))
        return unflatten(structure, copies)

    def _receive(self, place: int, dy: Tensor | None) -> None:
        if dy is not None and self.grad_outputs:
            self.is_unusual |= self.grad_outputs[place] is not None or second_order.is_needed(dy)
            self.grad_outputs[place] = dy.detach()

    def forget(self) -> None:
        """The hooks hold this sample for as long as the user holds that step's loss."""
        self.inputs, self.grad_outputs = [], []


class Results(NamedTuple):
    outputs: list[Tensor]
    gradients: list[Tensor | None]
    held: int  # Bytes, between its forward and its backward.


def _leaves_reached(outputs: Iterable[Tensor]) -> set[int]:
    waiting, seen = [y.grad_fn for y in outputs], set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [source for source, _ in node.next_functions]
    return {id(node.variable) for node in seen if hasattr(node, 'variable')}


def _run_eagerly(sample: Sample) -> tuple[Results, list[bool], str | None]:
    """Also return which inputs and parameters autograd leads to, and any obstacle."""
    held = -cuda.bytes_in_large_blocks(sample.part.device)
    inputs = [x.detach().clone().requires_grad_(x.requires_grad) for x in sample.inputs]
    with cuda.counting_waits() as waits:
        _, outputs, candidates = sample.part.run_detached(sample.signature, inputs)
        held += cuda.bytes_in_large_blocks(sample.part.device)
        reached = _leaves_reached(outputs)
        leaves = [leaf for leaf in candidates if id(leaf) in reached]
        grad_outputs = [None if dy is None else dy.clone() for dy in sample.grad_outputs]
        gradients = gradients_of(outputs, grad_outputs, leaves, False)
    obstacle = None
    if waits:
        obstacle = 'one of its kernels waits for the GPU'
    elif len(leaves) < len(reached):
        obstacle = 'it trains a tensor that it does not read from its parameters'
    elif any(each is not None and each.layout != torch.strided for each in gradients):
        obstacle = 'it has a sparse gradient'
    is_reached = [id(leaf) in reached for leaf in candidates]
    return Results([y.detach() for y in outputs], gradients, max(held, 0)), is_reached, obstacle


def _difference(found: Sequence[Any], expected: Sequence[Any]) -> float:
    """Return the largest relative error among the tensors."""
    if [each is None for each in found] != [each is None for each in expected]:
        return math.inf
    errors, sizes = [], []
    for first, second in zip(found, expected):
        if first is None or torch.equal(first, second):
            continue
        if not second.is_floating_point() or not first.isfinite().equal(second.isfinite()):
            return math.inf
        errors.append(_size(first - second))
        sizes.append(_size(second))
    # A gradient that should be zero, as of a bias before a norm, is all rounding.
    floor = 0.1 * sum(sizes) / max(len(sizes), 1) or math.ulp(0)
    return max((error / (size + floor) for error, size in zip(errors, sizes)), default=0)


def _size(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.nan_to_num(0, 0, 0), dtype=torch.float64))


def _limits_of(sample: Sample, expected: Results) -> list[float]:
    """Run the call once more, and return what its outputs and its gradients may differ by."""
    is_half = any(y.is_floating_point() and y.element_size() == 2 for y in expected.outputs)
    rounding = HALF_ROUNDING if is_half or sample.signature.autocast.enabled else ROUNDING
    again = _run_eagerly(sample)[0]
    spreads = (
        _difference(again.outputs, expected.outputs),
        _difference(again.gradients, expected.gradients),
    )
    return [max(rounding, SPREADS_ALLOWED * spread) for spread in spreads]


@torch.no_grad()
def _find_wrong_parts(
    captured: CapturedStep,
    samples: list[Sample],
    expected: list[Results],
    limits: list[list[float]],
) -> set[Part]:
    calls, wrong = list(zip(captured.calls, samples, expected, limits)), set()
    for graphed, sample, results, (limit, _) in calls:
        if _difference(graphed.replay_forward(sample.inputs), results.outputs) >= limit:
            wrong.add(sample.part)
    for graphed, sample, results, (_, limit) in reversed(calls):
        if graphed.backward is not None:
            gradients = graphed.replay_backward(sample.grad_outputs)
            if _difference(gradients, results.gradients) >= limit:
                wrong.add(sample.part)
    return wrong


def capture_and_check(captured: CapturedStep, samples: list[Sample]) -> dict[str, str]:
    """Fill the captured step, and return why parts cannot serve on some rank, by path.

    It stays empty if this step cannot prove anything.
    """
    parts, ranks = list(dict.fromkeys(each.part for each in samples)), captured.ranks
    device = parts[0].device
    changed = [part.path for part in parts if not part.guard.holds()]
    if obstacles := ranks.merged(dict.fromkeys(changed, 'its caller changes its attributes')):
        return obstacles
    with preserving_state(parts):
        expected, reached, reasons = map(list, zip(*map(_run_eagerly, samples)))
        buffers = {part: [tensor.clone() for tensor in part.buffers] for part in parts}
        random_state = cuda.random_state(device)
    obstacles = ranks.merged({e.part.path: why for e, why in zip(samples, reasons) if why})
    if obstacles:
        return obstacles
    # A loss scaler begins with gradients that overflow.
    gradients = [each for results in expected for each in results.gradients if each is not None]
    if not ranks.all(all(bool(each.isfinite().all()) for each in gradients)):
        return {}
    with preserving_state(parts):
        limits = list(map(_limits_of, samples, expected))
        spreads = {part: _difference(part.buffers, buffers[part]) for part in parts}

    for sample, is_reached in zip(samples, reached):
        captured.calls.append(GraphedCall(captured, sample.part, sample.signature, is_reached))
        captured.calls[-1].capture_forward(sample.inputs, sum(each.held for each in expected))
    for graphed, sample in reversed(list(zip(captured.calls, samples))):
        graphed.capture_backward(sample.grad_outputs)

    with preserving_state(parts):
        wrong = _find_wrong_parts(captured, samples, expected, limits)
        for part, spread in spreads.items():
            if _difference(part.buffers, buffers[part]) >= max(ROUNDING, SPREADS_ALLOWED * spread):
                wrong.add(part)
        if not cuda.random_state(device).equal(random_state):
            wrong |= {part for part in parts if part.effects.draws} or set(parts)
    return ranks.merged({part.path: 'its replay differs from eager code' for part in wrong})
