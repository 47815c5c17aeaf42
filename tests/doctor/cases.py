"""The labelled logs in logs/, and helpers for the tests that use them."""

import csv
from pathlib import Path

LOGS = Path(__file__).parent / "logs"
with (LOGS / "expected.tsv").open() as table:
    CASES = list(csv.DictReader(table, delimiter="\t"))


def content(name):
    """Return the bytes of a labelled log."""
    return (LOGS / name).read_bytes()


def saved(folder, data, name="job.log"):
    """Write a log and return its path. Tests need a fresh copy, because doctor looks at a log's age."""
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def essence(found):
    """Return the parts of a verdict that do not depend on its wording."""
    return found.cause, found.rank, found.host
