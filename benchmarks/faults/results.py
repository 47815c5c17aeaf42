"""The file of results, which has one line of JSON for each case, and its summary."""

from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path

from benchmarks.faults.plan import kind_of
from rankwise.core import files


@dataclass(frozen=True)
class Row:
    seed: int
    workload: str
    faults: list[list[str]]  # those that fired, each as its kind, the call at which it struck, and what it hit
    problems: list[str]
    is_exact: bool  # its result was compared bit for bit
    seconds: float
    cpu_seconds: float


def append(path: Path, row: Row) -> None:
    files.append_jsonl(path, asdict(row))


def read(path: Path) -> dict[int, Row]:
    """Return the newest row of each seed."""
    return {record["seed"]: Row(**record) for record in files.read_jsonl(path)}


def count_faults(rows: dict[int, Row]) -> int:
    return sum(len(row.faults) for row in rows.values())


def describe(row: Row) -> str:
    lines = [f"Seed {row.seed}, {row.workload}: {' '.join(row.problems) or 'passed.'}"]
    lines += [f"    {kind} ({detail}) at {call}" for kind, call, detail in row.faults]
    return "\n".join(lines)


def summarize(rows: dict[int, Row]) -> str:
    failed = [row for row in rows.values() if row.problems]
    by_workload = Counter(row.workload for row in rows.values() for _ in row.faults)
    by_kind = Counter(kind for row in rows.values() for kind, _, _ in row.faults)
    calls = {kind_of(call) for row in rows.values() for _, call, _ in row.faults}
    seconds = sum(row.seconds for row in rows.values())
    cpu_seconds = sum(row.cpu_seconds for row in rows.values())
    lines = [describe(row) for row in failed]
    for title, counts in (("job", by_workload), ("kind", by_kind)):
        lines.append(f"Faults by {title}: {', '.join(f'{name} {count}' for name, count in sorted(counts.items()))}.")
    rounded = sum(not row.is_exact for row in rows.values())
    lines.append(f"In {rounded} cases, a fit shared its prompts anew, and was compared only up to rounding.")
    lines.append(f"The cases took {seconds:,.0f} s, and {cpu_seconds:,.0f} s of CPU time.")
    lines.append(
        f"{count_faults(rows):,} faults fired at {len(calls)} kinds of call in {len(rows)} cases. {len(failed)} failed."
    )
    return "\n".join(lines)
