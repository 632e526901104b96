"""Proves from a module's data flow which norms feed only an activation, or an add and one."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import fx, nn

from ..layers.base import ActivatedNorm
from .operations import (
    ADDITIONS,
    INPLACE_ADDITIONS,
    Activation,
    activation_of_call,
    activation_of_module,
)
from .trace import trace, usual_arguments


class Site(NamedTuple):
    """A norm whose work may wait. Paths start at the analysed module."""

    producer: str  # The norm, or a submodule that returns the norm's output.
    norm: str
    watched: tuple[
        str, ...
    ]  # The modules that its output passes through. Hooks there would see it.
    fused: str  # What joins the norm. Empty where the output is returned, for the caller to decide.


class UnprovenError(Exception):
    """Says why a norm is left alone."""


@dataclass
class Plan:
    sites: list[Site] = field(default_factory=list)
    tail: Site | None = None
    left: dict[str, str] = field(default_factory=dict)  # The reason, by the norm's path.
    added: set[str] = field(default_factory=set)  # Norms whose output goes straight into an add.
    failure: str | None = None


def _is_addition(node: fx.Node) -> bool:
    return node.op != 'call_module' and (
        node.target in ADDITIONS or node.target in INPLACE_ADDITIONS
    )


class Analysis:
    def __init__(self, module: nn.Module, graph: fx.Graph, attributes: Mapping[str, Any]) -> None:
        self.module, self.attributes = module, attributes
        self.nodes: list[fx.Node] = list(graph.nodes)
        self.places = {node: place for place, node in enumerate(self.nodes)}
        self.owners = Counter(id(m) for _, m in module.named_modules(remove_duplicate=False))
        self.claimed: set[fx.Node] = set()
        self.plan = Plan()

    def submodule(self, node: fx.Node) -> nn.Module | None:
        return self.module.get_submodule(str(node.target)) if node.op == 'call_module' else None

    def norm_behind(self, node: fx.Node) -> str | None:
        producer = self.submodule(node)
        if isinstance(producer, ActivatedNorm):
            return str(node.target)
        if producer is None or not any(isinstance(m, ActivatedNorm) for m in producer.modules()):
            return None
        tail = analyse(producer, attributes=self.attributes).tail
        return None if tail is None else f'{node.target}.{tail.norm}'

    def only_user(self, node: fx.Node, watched: list[str]) -> tuple[fx.Node, fx.Node]:
        """Return the value's last name and its one user, looking through ``nn.Identity``."""
        while True:
            if len(node.users) != 1:
                raise UnprovenError(f'its output is used {len(node.users)} times')
            (user,) = node.users
            if type(self.submodule(user)) is not nn.Identity:
                return node, user
            watched.append(str(user.target))
            node = user

    def activation(self, value: fx.Node, user: fx.Node, watched: list[str]) -> Activation:
        module, found = self.submodule(user), None
        if user.args and user.args[0] is value:
            if module is None:
                found = activation_of_call(user.target, user.args[1:], user.kwargs)
            else:
                found = activation_of_module(module)
                watched.append(str(user.target))
        if found is None:
            name = (
                type(module).__name__ if module else getattr(user.target, '__name__', user.target)
            )
            raise UnprovenError(f'no activation follows (next: {name})')
        return found

    def check_addition(self, value: fx.Node, addition: fx.Node) -> None:
        others = [argument for argument in addition.args if argument is not value]
        if addition.kwargs or len(addition.args) != 2 or [type(o) for o in others] != [fx.Node]:
            raise UnprovenError('what is added to it is not one plain tensor')
        into_other = addition.target in INPLACE_ADDITIONS and addition.args[0] is not value
        if into_other or addition in self.claimed:
            raise UnprovenError('it is the residual of an add')

    def check_wait(self, first: fx.Node, consumer: fx.Node, last: fx.Node) -> None:
        """The norm moves from ``first`` to ``last``, so nothing between may affect it."""
        steps = self.nodes[self.places[first] : self.places[last] + 1]
        for node in steps:
            if 'obstacle' in node.meta:
                raise UnprovenError(node.meta['obstacle'])
        if first.meta['grad_enabled'] != last.meta['grad_enabled']:
            raise UnprovenError('gradients are switched on or off after it')
        for node in steps[1:-1]:
            if type(self.submodule(node)) is nn.Identity or node is consumer:
                continue
            if self.places[node] > self.places[consumer]:
                raise UnprovenError('other work lies between the add and the activation')
            if node.target == first.target or set(node.all_input_nodes) & set(
                first.all_input_nodes
            ):
                raise UnprovenError('it, or its input, is used again before the activation')

    def site(self, node: fx.Node, norm: str) -> Site:
        watched: list[str] = []
        value, consumer = self.only_user(node, watched)
        last, fused = consumer, ''
        layer = self.module.get_submodule(norm)
        if _is_addition(consumer):
            self.plan.added.add(norm)
        if consumer.op != 'output' or consumer.args[0] is not value:
            if layer.has_activation:
                raise UnprovenError('it has an activation of its own')
            if _is_addition(consumer):
                self.check_addition(value, consumer)
                value, last = self.only_user(consumer, watched)
            activation = self.activation(value, last, watched)
            if last is not consumer and not activation.may_follow_an_add():
                raise UnprovenError(
                    f'this {activation.name} cannot be differentiated from its output'
                )
            fused = activation.name if last is consumer else f'add + {activation.name}'
        if self.owners[id(layer)] > 1:
            raise UnprovenError('several modules share it')
        self.check_wait(node, consumer, last)
        self.claimed.add(consumer)
        return Site(str(node.target), norm, tuple(watched), fused)

    def run(self) -> Plan:
        sites = []
        for node in self.nodes:
            norm = self.norm_behind(node)
            try:
                sites += [] if norm is None else [self.site(node, norm)]
            except UnprovenError as reason:
                self.plan.left[str(norm)] = str(reason)
        calls = Counter(site.norm for site in sites)
        for site in sites:
            if not site.fused and calls[site.norm] > 1:
                self.plan.left[site.norm] = 'one of its calls has no activation'
        for site in sites:
            if site.norm not in self.plan.left:  # Every call of a norm must be proven.
                if site.fused:
                    self.plan.sites.append(site)
                else:
                    self.plan.tail = site
        return self.plan


def analyse(
    module: nn.Module,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    attributes: Mapping[str, Any] | None = None,
) -> Plan:
    """Analyse a call like this one, by default the usual one, with these attributes overridden."""
    name = type(module).__name__
    if 'forward' in vars(module):
        return Plan(failure=f'the forward of its {name} was replaced')
    try:
        args = usual_arguments(module) if args is None else args
        graph = trace(module, args, kwargs or {}, attributes or {})
    except Exception as error:  # The user's code met a stand-in for a tensor.
        detail = str(error).partition('\n')[0][:100]
        return Plan(failure=f'{name}.forward cannot be followed without data ({detail})')
    return Analysis(module, graph, attributes or {}).run()
