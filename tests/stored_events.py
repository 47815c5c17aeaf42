"""attempts.jsonl as other programs see it: plain JSON, without our classes."""

from datetime import UTC, datetime

from rankwise.core import files


def events(run):
    return list(files.read_jsonl(run / "attempts.jsonl"))


def add_event(run, name, **fields):
    time = datetime.now(UTC).isoformat(timespec="seconds")
    files.append_jsonl(run / "attempts.jsonl", {"event": name, "time": time, **fields})
