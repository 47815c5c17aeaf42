"""The labelled logs in logs/, and helpers for the tests that use them."""

import csv
from pathlib import Path

from rankwise.doctor.logs.diagnose import diagnose_blocks

SHELL = "/var/spool/slurmd/job71/slurm_script: line 12: "  # how bash starts an error in a job script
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


def diagnose_log(text):
    return diagnose_blocks(iter([text.encode()]))


def advice(found):
    return f"{found.summary} {found.fix}"


def traceback(error, file="/home/u/lm/fit.py", function="<module>", source="main()"):
    """Write the traceback of an exception, with one frame."""
    return f'Traceback (most recent call last):\n  File "{file}", line 9, in {function}\n    {source}\n{error}\n'
