"""Decides whether a layer may save its output in place of its input."""

import threading
import weakref
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..activations import ACTIVATIONS, LEAKY_RELU, NONE
from ..compat.autograd import direct_apply, is_in_backward, saved_tensors_hooks
from ..compat.devices import is_capturing
from ..compat.tensors import base_of, lazy_clone, version_of
from ..host_copy import host_reads_allowed
from ..log import warn_once
from ..ops.options import AMPLIFICATION, INVSTD, Options, Saved, State
from ..ops.reference import input_from_output

# How much inversion may magnify the output's rounding, and leave gradients within their tolerance.
MOST_AMPLIFICATION = {
    torch.float16: 2.0,
    torch.bfloat16: 2.0,
    torch.float32: 32.0,
    torch.float64: 1e4,
}


def _keeps_input(reason: str) -> None:
    warn_once(f'An in-place layer keeps its input for backward, and saves no memory: {reason}.')


def _obstacle(x: Tensor, options: Options) -> str | None:
    if lazy_clone is None:
        return 'that needs the copy-on-write tensors of torch 2.4 or later'
    if not options.batch_statistics:
        return 'with running statistics, the output may vary too little to be inverted'
    if is_capturing(x):
        return 'a CUDA graph cannot check the weights when it is replayed'
    if saved_tensors_hooks():
        return "under saved-tensor hooks, a checkpoint's replay must save what its forward saved"
    is_leaky = options.activation == LEAKY_RELU and 1e-6 <= options.activation_param <= 1
    if options.activation == NONE or is_leaky:
        return None
    name = ACTIVATIONS[options.activation].name
    return f'{name} cannot be inverted exactly; leaky_relu with a slope in (0, 1] can'


def offer(
    inversion: 'Inversion', x: Tensor, state: State, options: Options
) -> tuple['Inversion | None', Tensor | None]:
    """Return the inversion if this call may use it, and a handle if ``x`` needs a gradient."""
    trains = any(tensor is not None and tensor.requires_grad for tensor in state[:2])
    if not (trains or (x.requires_grad and options.batch_statistics)) or x.numel() == 0:
        return None, None
    obstacle = _obstacle(x, options)
    if obstacle is not None:
        _keeps_input(obstacle)
        return None, None
    return inversion, _make_handle(x) if x.requires_grad else None


def reading_is_free(tensor: Tensor) -> bool:
    return tensor.is_cpu


class Evidence(NamedTuple):
    """A layer's last call: its parameters, and how much its input varied."""

    parameters: tuple[weakref.ref | None, ...]
    invstd: Tensor
    kind: tuple[torch.device, torch.dtype, float, float]  # With eps and the slope.


def _stamp(parameters: Any) -> tuple:
    return Inversion.backward_passes, *(
        None if p is None else (id(p), version_of(p)) for p in parameters
    )


class Inversion:
    """One layer's judgement. On a GPU, all layers' parameters are judged in one wait a step.

    A verdict serves one call, and none after a backward, since a write through ``.data`` leaves
    no other trace.
    """

    backward_passes = 0  # Of all our layers.
    _judged_together: 'weakref.WeakSet[Inversion]' = weakref.WeakSet()
    _lock = threading.Lock()

    def __init__(self) -> None:
        self.evidence: Evidence | None = None
        self.stamp: tuple | None = None
        self.is_exact = False

    def __reduce__(self) -> tuple:
        return Inversion, ()

    def keep(
        self, y: Tensor, coefficients: Tensor, state: State, options: Options
    ) -> Tensor | None:
        """Return what to save, which shares ``y``'s memory until either is written, or None."""
        if reading_is_free(y):
            is_exact = coefficients[AMPLIFICATION].max().item() <= MOST_AMPLIFICATION[y.dtype]
        else:
            with self._lock:
                is_exact = self._judge(y, coefficients, state, options)
        if not is_exact:
            _keeps_input(f'a weight is too small beside its bias to invert {y.dtype} exactly')
            return None
        assert lazy_clone is not None
        return lazy_clone(y)

    def _judge(self, y: Tensor, coefficients: Tensor, state: State, options: Options) -> bool:
        slope = options.activation_param if options.activation == LEAKY_RELU else 1.0
        references = tuple(None if p is None else weakref.ref(p) for p in state[:2])
        earlier, stamp = self.evidence, _stamp(state[:2])
        kind = y.device, y.dtype, options.eps, slope
        self.evidence = Evidence(references, coefficients[INVSTD], kind)
        # A checkpoint replays with the parameters of its forward, while backward passes go by.
        first = int(is_in_backward())
        if earlier is None or earlier.kind != kind or (self.stamp or ())[first:] != stamp[first:]:
            self._judged_together.add(self)
            # A replica's weight, or one that is computed, is new at every call.
            is_alone = earlier is None or not (state.weight is None or state.weight.is_leaf)
            _judge_all([self] if is_alone else list(self._judged_together))
        if not first:
            self.stamp = None
        return self.is_exact


def _judge_all(inversions: list[Inversion]) -> None:
    """Bounds the coefficients' AMPLIFICATION, from today's parameters and the last variances."""
    kinds = defaultdict(list)
    for inversion in inversions:
        assert inversion.evidence is not None
        references, invstd, kind = inversion.evidence
        parameters: list[Any] = [reference and reference() for reference in references]
        weight, bias = parameters
        if all(
            reference is None or (p is not None and (p.shape, p.device) == (invstd.shape, kind[0]))
            for reference, p in zip(references, parameters)
        ):
            inversion.stamp = _stamp(parameters)
            weight = torch.ones_like(invstd) if weight is None else weight
            bias = torch.zeros_like(invstd) if bias is None else bias
            kinds[kind].append((inversion, weight, bias, invstd))
    for (device, dtype, eps, slope), members in kinds.items():
        judged, *vectors = zip(*members)
        weight, bias, invstd = (torch.cat(parts).double().abs() for parts in vectors)
        spread = (1 - eps * invstd.square()).clamp(min=0).sqrt()
        smallest = 2**-14 if dtype == torch.float16 else 2**-40
        amplification = (torch.where(bias == 0, 0, bias / spread) + smallest / slope) / weight
        with host_reads_allowed(device):
            is_exact = (amplification <= MOST_AMPLIFICATION[dtype]).tolist()
        end = 0
        for inversion, part in zip(judged, vectors[0]):
            start, end = end, end + len(part)
            inversion.is_exact = all(is_exact[start:end])


class Overwriting(Inversion):
    """For one call whose output is then copied into its input, and should be kept only there."""

    def __init__(self, judge: Inversion) -> None:
        self.judge = judge
        self.kept: Tensor | None = None

    def keep(
        self, y: Tensor, coefficients: Tensor, state: State, options: Options
    ) -> Tensor | None:
        self.kept = self.judge.keep(y, coefficients, state, options)
        return self.kept

    def overwrite(self, x: Tensor, y: Tensor) -> Tensor:
        x.copy_(y)
        if self.kept is not None and lazy_clone is not None and base_of(x) is x:
            self.kept.data = lazy_clone(x.detach())
        return x


class Handle(torch.autograd.Function):
    """Zeros that take no memory and stand where ``x`` stands in the graph."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.new_zeros(()).expand_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


_make_handle = direct_apply(Handle)


def recover_input(saved: Saved, options: Options, handle: Tensor | None) -> Saved:
    """Second derivatives need the input, and its place in the graph."""
    x = input_from_output(options, saved)
    return Saved(x if handle is None else x + handle, saved.coefficients)
