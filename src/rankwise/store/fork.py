"""What the run.json of a branch says about its parent."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DataPosition:
    """Where a run's batches count from. Only a branch that has changed its data or its batch has another than 0.

    A source is the data of one entry of data.weights, or all data if there are no weights.
    """

    step: int = 0
    drawn: tuple[int, ...] = ()  # the sequences that each source had supplied by that step

    def drawn_from(self, source: int) -> int:
        return self.drawn[source] if source < len(self.drawn) else 0


BEGINNING = DataPosition()


@dataclass(frozen=True)
class Fork:
    """The checkpoint of its parent that a branch started from."""

    path: str  # where the parent was then
    run: str  # the parent's id
    step: int
    tokens: int  # that the parent had trained on by that step
    position: DataPosition = BEGINNING
