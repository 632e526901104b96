"""Runs the calls of the parts within one forward of the model."""

import zlib
from collections.abc import Hashable
from typing import Any

from ..log import warn_once
from .capture import Sample
from .graphed import CapturedStep, GraphedCall
from .part import Part, Signature, describe_call
from .pytree import NotTensors
from .ranks import Ranks


def report_eager(why: str) -> None:
    warn_once(f'graphs=True runs eagerly, since {why}.')


class Step:
    """Replays each call that it can, and runs the others eagerly.

    Attributes:
        captured: What it may replay.
        was_captured: Whether its key has graphs. Ranks then agree before each call that exchanges.
        earlier_calls: The calls of the last step with its key. Those that come again give samples.
        stale_part: One whose guard has failed.
    """

    captured: CapturedStep | None = None
    was_captured = False
    earlier_calls: set[Hashable] | frozenset = frozenset()
    stale_part: Part | None = None
    next_position = 0

    def __init__(self, key: Hashable, ranks: Ranks) -> None:
        self.key, self.ranks = key, ranks
        self.calls: set[Hashable] = set()
        self.samples: list[Sample] = []

    def call(self, part: Part, args: tuple, kwargs: dict) -> Any:
        try:
            signature, inputs = describe_call(args, kwargs)
        except NotTensors:
            signature = None
        if not part.guard.holds():
            self.stale_part, signature = part, None
        self.calls.add((part.path, signature))
        graphed = self._find_graphed(part, signature)
        if graphed is not None:
            self.next_position = graphed.position + 1
            return graphed.apply(inputs)
        if self.was_captured:
            warn_once(f'{part.name} runs eagerly in steps that are not like the captured one.')
        result = part.forward(*args, **kwargs)
        if signature is None or (part.path, signature) not in self.earlier_calls:
            return result
        self.samples.append(Sample(part, signature, inputs))
        return self.samples[-1].pass_on(result)

    def _find_graphed(self, part: Part, signature: Signature | None) -> GraphedCall | None:
        found = None
        if signature is not None and self.captured is not None:
            found = self.captured.find(part, signature, self.next_position)
        if part.effects.exchanges and self.was_captured:
            (numbers,) = self.ranks.compare(-1 if found is None else found.number_on_all_ranks)
            return found if len(set(numbers)) == 1 else None
        return found

    def fingerprint(self) -> int:
        """Ranks can capture together if theirs are equal. It is 0 until backward has come."""
        samples = self.samples
        if any(each.is_differentiable for each in samples) and not any(
            e.has_grad_output for e in samples
        ):
            return 0
        if any(each.is_unusual for each in samples):
            report_eager('backward runs twice in a step, or is differentiated')
            return 0
        facts = [
            (each.part.path, each.has_grad_output)
            for each in samples
            if each.part.effects.exchanges
        ]
        return 1 + zlib.crc32(repr((self.key, facts)).encode())
