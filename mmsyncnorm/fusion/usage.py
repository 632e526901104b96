"""What a norm has learnt of how the model uses its output."""

from ..core.clock import clock
from .steps import Pattern

# With gradients off and no call of fuse(), nothing tells that a step has ended.
MOST_WATCHED_CALLS = 32
# A norm that was fused once looks again after so many calls: a hook may be gone by then.
CALLS_BEFORE_RETRY = 100


class Usage:
    """Attributes:
    pattern: What every watched call has shown, or None.
    obstacle: Why the norm is not fused.
    is_learning: Holds for one whole step, since a shared norm may have several uses.
    stays_watched: Whether later outputs are watched too, though nothing more is learnt.
    in_all_modes: The norm's usages with and without gradients, in training and in eval.
    """

    def __init__(self, in_all_modes: list['Usage']) -> None:
        self.in_all_modes, self.was_fused = in_all_modes, False
        self._start()

    def _start(self) -> None:
        self.pattern: Pattern | None = None
        self.obstacle: str | None = None
        self.is_learning, self.stays_watched = True, False
        self.calls = self.started_at = 0

    def count_call(self) -> None:
        """For each call that does not run fused."""
        if self.was_fused and self.calls >= CALLS_BEFORE_RETRY:
            self._start()
        if self.calls == 0:
            self.started_at = clock.ticks
        self.calls += 1
        self.is_learning = self.started_at == clock.ticks and self.calls <= MOST_WATCHED_CALLS

    def accept(self, pattern: Pattern) -> None:
        if self.pattern not in (None, pattern):
            self.reject('its calls are followed by different operations')
        elif self.obstacle is None:
            self.pattern = pattern

    def reject(self, obstacle: str) -> None:
        self.pattern, self.obstacle = None, self.obstacle or obstacle

    def report_use_in_the_graph(self) -> None:
        """If Python has not seen that use, calls that make no graph could not find it."""
        if self.obstacle is None:
            for usage in self.in_all_modes:
                usage.reject('its output is also used outside Python')

    def learn_again(self) -> None:
        self.was_fused = True
        self._start()
