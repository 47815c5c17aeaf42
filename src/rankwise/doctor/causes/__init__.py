"""The table of the causes that a diagnosis can name. One row holds everything that is known about a cause.

The rows are in this package's modules, by subject. docs/architecture.md explains how to add a cause.
"""

from collections.abc import Iterable

from rankwise.doctor.causes import cluster, environment, files, memory, network, program, ranks, script, software
from rankwise.doctor.causes.row import Case, Cause, Effect, IfLogHas, Recovery, Trait
from rankwise.verdict import CauseId, Verdict

__all__ = ["CAUSES", "Case", "Effect", "IfLogHas", "Recovery", "Trait", "causes_with", "verdict"]

# The order matters, because a line of a log gets the first cause whose pattern it matches.
CAUSES: dict[CauseId, Cause] = {
    **ranks.ROWS,
    **memory.ROWS,
    **network.ROWS,
    **cluster.ROWS,
    **files.ROWS,
    **script.ROWS,
    **software.ROWS,
    **environment.ROWS,
    **program.ROWS,
}


def causes_with(trait: Trait) -> frozenset[CauseId]:
    """Return the causes that have this trait."""
    return frozenset(cause for cause, row in CAUSES.items() if trait in row.traits)


def verdict(
    cause: CauseId,
    *,
    rank: int | None = None,
    host: str | None = None,
    evidence: Iterable[str] = (),
    summary: str | None = None,
    suspects: Iterable[CauseId] = (),
) -> Verdict:
    """Build a verdict with the texts of the cause's row. The cause may also be given as a plain string.

    The fix of a verdict with suspects says how to check each of them.
    """
    cause = CauseId(cause)
    row = CAUSES[cause]
    suspects = list(suspects)
    checks = dict.fromkeys(CAUSES[CauseId(suspect)].check for suspect in suspects)  # each text once, in order
    fix = " ".join(check for check in checks if check) or row.fix
    return Verdict(cause, summary or row.summary, fix, rank, host, list(evidence), row.symptoms, suspects)
