"""The inputs that both ways of computing a Jacobian share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

# Receives the fraction of the work that is done. It may raise an exception to abandon the rest.
OnProgress = Callable[[float], None]


def ignore_progress(fraction: float) -> None:
    """Do nothing. This is the callback for work that is too short to report."""


@dataclass(frozen=True)
class ScoredWindow:
    """A prompt's tokens. The positions from `start` on are scored, except the last."""

    tokens: Sequence[int]
    start: int

    @property
    def scored(self) -> int:
        """The number of scored positions."""
        return len(self.tokens) - 1 - self.start


@dataclass(frozen=True)
class Layers:
    """Each Jacobian is that of the target block's output with respect to one source block's output."""

    sources: Sequence[int]  # ascending, and all below the target
    target: int
