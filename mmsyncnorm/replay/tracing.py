"""Traces what each module does in one step, for anything that a replay would not repeat."""

import pickle
import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..compat.autograd import is_in_a_custom_function
from ..compat.compiler import never_compiled
from ..compat.dispatch import Observer, written_arguments
from ..compat.tensors import (
    has_plain_memory,
    is_wrapper,
    memory_of,
    pin_identity,
    subclasses_ignored,
    tensors_in,
    version_of,
)
from ..exchange.ranks import count_exchanges
from ..layers.base import Layer
from .guard import Attributes
from .part import ForwardPatch, Signature, describe_call
from .pytree import NotTensors, flatten

_HOST_FUNCTIONS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.register_hook}
_HOST_FUNCTIONS |= {Tensor.retain_grad, torch.autograd.grad, torch.autograd.backward}
_HOST_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def plain_tensors_in(value: Any) -> list[Tensor]:
    return [t for t in tensors_in(value) if has_plain_memory(t) and not is_wrapper(t)]


def _host_random_state() -> tuple:
    return random.getstate(), pickle.dumps(np.random.get_state(legacy=False))


def _scalars_in(value: Any) -> Iterator[Any]:
    if isinstance(value, (tuple, list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _scalars_in(item)
    elif isinstance(value, (bool, int, float, complex, str, torch.dtype)):
        yield value if value == value else 'nan'


def _obstacle_in(operator: Any, name: str, args: tuple, kwargs: dict) -> str | None:
    if name in ('index', 'index_put', 'index_put_'):  # Only a mask gives a size that varies.
        is_masked = any(i is not None and i.dtype in (torch.bool, torch.uint8) for i in args[1])
        return 'it indexes with a mask, which the host must count' if is_masked else None
    if _HOST_TAGS.intersection(getattr(operator, 'tags', ())):
        return f'the host reads a value, in {name}'
    if name == 'lift_fresh':
        return 'it makes a tensor from values on the host'
    if 'c10d' in getattr(operator, 'namespace', ''):
        return f'it calls {name} across ranks'
    if any(isinstance(each, torch.Generator) for each in (*args, *kwargs.values())):
        return 'it draws from a generator of its own'
    return None


class TracedCall:
    """One call of a module.

    Attributes:
        callers: The paths of the modules that were running.
        first, end: Its range among the trace's operators.
        kernels, allocated: About how many it launches, and the bytes of the tensors that it makes.
        inputs, outputs: The memories of its arguments, and once it has ended of its result.
        read, written: The memories that it reads and writes.
        attributes: Those that it used, of the ones that the trace was told to watch.
    """

    signature: Signature | None = None
    result: Any = None  # Its structure.
    obstacle: str | None = None
    outputs: set[int] | None = None
    end = kernels = allocated = 0
    exchanges = draws = False

    def __init__(self, path: str, members: set[int], callers: tuple[str, ...], first: int) -> None:
        self.path, self.members, self.callers, self.first = path, members, callers, first
        self.inputs: list[int] = []
        self.read: set[int] = set()
        self.attributes: set[tuple[nn.Module, str]] = set()
        self.written: set[int] = set()

    def reject(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle


class Trace:
    """The modules' calls and the operators of one forward.

    Args:
        holders: For the memory of each tensor that modules hold, the ids of those modules.
        is_on_all_ranks: Whether all ranks run this forward together.

    Attributes:
        operators: Each one's name and scalars. Our layers' have no name, since their work on the
            host differs between steps, and is left out of a capture.
    """

    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        holders: dict[int, set[int]],
        is_on_all_ranks: bool,
    ) -> None:
        self.model, self.device, self.holders, self.is_on_all_ranks = (
            model,
            device,
            holders,
            is_on_all_ranks,
        )
        self.parameters = set(map(memory_of, plain_tensors_in(list(model.parameters()))))
        self.calls: defaultdict[str, list[TracedCall]] = defaultdict(list)
        self.operators: list[tuple[str, tuple]] = []
        self.made_at: dict[int, int] = {}  # By memory, the operator that allocated it.
        self.makers: dict[int, tuple[list[TracedCall], object]] = {}  # The calls running then.
        self.running: list[TracedCall] = []
        self.is_in_our_code = False

    def run(
        self, forward: Callable, args: tuple, kwargs: dict, attributes: set[tuple[nn.Module, str]]
    ) -> Any:
        with ExitStack() as stack:
            for cls, name in {(type(module), name) for module, name in attributes}:
                setattr(cls, name, self._spy_on(name))
                stack.callback(delattr, cls, name)
            for path, module in list(self.model.named_modules())[1:]:
                patch = ForwardPatch(module, partial(self._call, path, module, module.forward))
                patch.start()
                stack.callback(patch.stop)
            with _Operators(self), _Functions(self):
                return self._call('', self.model, forward, *args, **kwargs)

    def _spy_on(self, name: str) -> property:
        def attributes_of(module: nn.Module) -> dict[str, Any]:
            for call in self.running:
                call.attributes.add((module, name))
            return vars(module)

        def read(module: nn.Module) -> Any:
            if name not in attributes_of(module):
                raise AttributeError(name)
            return vars(module)[name]

        return property(
            read,
            lambda module, value: attributes_of(module).update({name: value}),
            lambda module: attributes_of(module).pop(name),
        )

    def reject_all(self, obstacle: str) -> None:
        for call in self.running:
            call.reject(obstacle)

    @contextmanager
    def _looking(self) -> Iterator[None]:
        """Our own questions to a tensor are no work of the model's."""
        was_in_our_code, self.is_in_our_code = self.is_in_our_code, True
        try:
            with subclasses_ignored():
                yield
        finally:
            self.is_in_our_code = was_in_our_code

    @never_compiled
    def _call(
        self, path: str, module: nn.Module, forward: Callable, /, *args: Any, **kwargs: Any
    ) -> Any:
        callers = tuple(call.path for call in self.running)
        call = TracedCall(path, set(map(id, module.modules())), callers, len(self.operators))
        self.calls[path].append(call)
        for caller in self.running:
            if id(module) not in caller.members:
                caller.reject(f'it calls {path!r}, which it does not hold')
        with self._looking():
            self.check_reads((args, kwargs))
            before = self._look_at_arguments(call, args, kwargs)
        attributes = list(map(Attributes, module.modules()))
        random_state, exchanges = _host_random_state(), count_exchanges()
        self.running.append(call)
        if is_in_a_custom_function() or (call.signature and call.signature.is_under_hooks):
            self.reject_all('it is, or holds, a checkpoint')
        was_in_our_code, self.is_in_our_code = self.is_in_our_code, isinstance(module, Layer)
        try:
            result = forward(*args, **kwargs)
        finally:
            self.is_in_our_code = was_in_our_code
            self.running.pop()
        call.end = len(self.operators)
        if isinstance(module, Layer):
            call.read.update(call.inputs)
            for each in (*self.running, call):
                each.kernels += 1  # The dispatcher does not see ours.
        # A ConvModule that folds its norm sets and deletes its convolution's forward.
        for name in {name for each in attributes for name in each.changed()} - {'forward'}:
            call.reject(f'it changes the attribute {name}')
        if _host_random_state() != random_state:
            call.reject("it draws from Python's or NumPy's generator")
        among_all, among_some = (now > then for now, then in zip(count_exchanges(), exchanges))
        call.exchanges = among_all
        if among_some or (among_all and not self.is_on_all_ranks):
            call.reject('it synchronises in a subgroup, or outside our layers')
        with self._looking():
            if self._look_at_arguments(TracedCall(path, set(), (), 0), args, kwargs) != before:
                call.reject('it overwrites an argument')
            self._look_at_result(call, result)
            self.check_escapes(plain_tensors_in(result))
        return result

    def _look_at_arguments(self, call: TracedCall, args: tuple, kwargs: dict) -> Any:
        try:
            call.signature, inputs = describe_call(args, kwargs)
        except NotTensors as found:
            return call.reject(f'it takes a {found}')
        if any(x.device != self.device or x.is_inference() for x in inputs):
            return call.reject('it takes a tensor from another device, or from inference mode')
        call.inputs = list(map(memory_of, plain_tensors_in(inputs)))
        return call.signature.structure, call.inputs, [(id(x), version_of(x)) for x in inputs]

    def _look_at_result(self, call: TracedCall, result: Any) -> None:
        outputs: list[Tensor] = []
        try:
            call.result = flatten(result, outputs)
        except NotTensors as found:
            return call.reject(f'it gives a {found}')
        memories = call.outputs = set(map(memory_of, plain_tensors_in(outputs)))
        if not outputs:
            call.reject('it gives no tensor')
        if len(memories) < len(outputs) or any(
            self.made_at.get(m, -1) < call.first for m in memories
        ):
            call.reject('its outputs share memory with each other, or with what it was given')

    def check_escapes(self, tensors: list[Tensor]) -> None:
        """A replay would not hand out what a call leaves in a global list, say."""
        for memory in map(memory_of, tensors):
            for call in self.makers.get(memory, ([],))[0]:
                if call.outputs is not None and memory not in call.outputs:
                    call.reject('it hands out a tensor that is not in its result')

    def check_reads(self, arguments: Any) -> None:
        tensors = plain_tensors_in(arguments)
        self.check_escapes(tensors)
        for memory in map(memory_of, tensors):
            for call in reversed(self.running):
                if self.made_at.get(memory, -1) >= call.first:
                    break
                call.read.add(memory)
                if memory not in call.inputs and call.members.isdisjoint(
                    self.holders.get(memory, ())
                ):
                    call.reject('it reads a tensor that is neither its argument nor its own')

    def note(self, operator: Any, args: tuple, kwargs: dict, result: Any) -> None:
        name = getattr(operator, '__name__', str(operator)).partition('.')[0]
        inputs, outputs = plain_tensors_in((args, kwargs)), plain_tensors_in(result)
        given = set(map(memory_of, inputs))
        for tensor in outputs:
            if (memory := memory_of(tensor)) not in given:
                self.made_at[memory] = len(self.operators)
                self.makers[memory] = self.running.copy(), pin_identity(tensor)
                for call in self.running:
                    call.allocated += tensor.untyped_storage().nbytes()
        written = set(
            map(memory_of, plain_tensors_in([*written_arguments(operator, args, kwargs)]))
        )
        for call in self.running:
            call.kernels += not ('empty' in name or getattr(operator, 'is_view', False))
            if written.intersection(call.inputs):
                call.reject('it overwrites an argument')
        if self.is_in_our_code:
            return self.operators.append(('', ()))
        self.operators.append((name, tuple(_scalars_in((args, kwargs)))))
        if obstacle := _obstacle_in(operator, name, args, kwargs):
            self.reject_all(obstacle)
        # Attention gives its seeds on the host, beside its result.
        if any(tensor.device != self.device for tensor in (*inputs, *outputs[:1])):
            self.reject_all(f'{name} works on the host or on another device')
        if written & self.parameters:
            self.reject_all('it writes a parameter')
        self.check_reads(inputs)
        for call in self.running:
            call.written |= written
            call.draws |= torch.Tag.nondeterministic_seeded in getattr(operator, 'tags', ())


class _Operators(Observer):
    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace = trace

    @never_compiled
    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = operator(*args, **(kwargs or {}))
        with subclasses_ignored():
            self.trace.note(operator, args, kwargs or {}, result)
        return result


class _Functions(TorchFunctionMode):
    """Sees what the dispatcher does not: hooks on tensors, and reads by NumPy."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace = trace

    @never_compiled
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in _HOST_FUNCTIONS and not self.trace.is_in_our_code:
            self.trace.reject_all(f'it calls {function.__name__}')
        return function(*args, **(kwargs or {}))
