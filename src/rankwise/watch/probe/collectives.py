"""Reading torch's counts of collectives, from a thread beside the one that may be stuck in one.

Every entry point is private and some are absent from older versions. gloo and NCCL have a flight recorder each.
"""

from __future__ import annotations

import json
import sys
from contextlib import suppress
from typing import Any, NamedTuple

RECORDERS = {"nccl": "_dump_nccl_trace_json", "gloo": "_dump_fr_trace_json"}
NEARBY_CALLS = 6  # of a group, that are reported on each side of the first unfinished one
MOST_GROUPS = 10  # so that all of it fits on the board
SHAPES_CHARACTERS = 200


class Counts(NamedTuple):
    enqueued: int
    completed: int
    open_in: tuple[str, ...]  # the backends whose last collective has not completed
    recorded: bool  # if not, `enqueued` is the default group's sequence number and nothing else is known


def membership() -> tuple[int, int] | None:
    """The rank and the world size, once the default group exists."""
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    with suppress(AttributeError):  # still being imported
        if c10d and c10d.is_initialized():
            return c10d.get_rank(), c10d.get_world_size()
    return None


def count() -> Counts:
    enqueued, completed, open_in = 0, 0, []
    for backend in RECORDERS:
        for group in _dump(backend, entries=False).get("pg_status", {}).values():
            sent, done = (max(0, int(group[f"last_{key}_collective"])) for key in ("enqueued", "completed"))
            enqueued, completed = enqueued + sent, completed + done
            if sent > done:
                open_in.append(backend)
    if enqueued:
        return Counts(enqueued, completed, tuple(open_in), True)
    with suppress(Exception):
        enqueued = sys.modules["torch.distributed.distributed_c10d"].group.WORLD._get_sequence_number_for_group()
    return Counts(enqueued, enqueued, (), False)


def examine(open_in: tuple[str, ...]) -> dict[str, Any]:
    """Return the oldest unfinished collective as `pending`, and the `calls` around it, as the supervisor's `Rank` has.

    This takes a tenth of a second, so it is for a rank that has long been quiet.
    """
    if not open_in:
        return {"pending": None, "calls": {}}
    entries = [
        dict(entry, backend=backend)
        for backend in RECORDERS
        for entry in _dump(backend, entries=True).get("entries", ())
    ]
    entries.sort(key=lambda entry: entry["time_created_ns"])
    unfinished = [entry for entry in entries if entry["backend"] in open_in and not _is_finished(entry)]
    return {"pending": _describe(unfinished[0]) if unfinished else None, "calls": _recent_calls(entries)}


def _recent_calls(entries: list[dict[str, Any]]) -> dict[str, list[tuple[int, str, str]]]:
    channels: dict[str, list[dict[str, Any]]] = {}
    for entry in entries:
        if not entry.get("is_p2p"):
            channels.setdefault(_channel(entry), []).append(entry)
    last_used_first = sorted(channels, key=lambda channel: -channels[channel][-1]["time_created_ns"])
    calls = {}
    for channel in last_used_first[:MOST_GROUPS]:
        own = channels[channel]
        reached = next((index for index, entry in enumerate(own) if not _is_finished(entry)), len(own))
        nearby = own[max(0, reached - NEARBY_CALLS) : reached + NEARBY_CALLS]
        described = map(_describe, [*nearby, own[-1]])
        calls[channel] = sorted({(each["number"], each["operation"], each["shapes"]) for each in described})
    return calls


def _is_finished(entry: dict[str, Any]) -> bool:
    return bool(entry["retired"]) or entry["state"] == "completed"


def _channel(entry: dict[str, Any]) -> str:
    """Name what collectives are numbered in. A group with two backends counts each one's by itself."""
    return f"{entry['backend']} {entry['process_group'][0]}"


def _describe(entry: dict[str, Any]) -> dict[str, Any]:
    return {
        "operation": entry["profiling_name"].partition(":")[2],
        "group": str(entry["process_group"][0]),
        "channel": _channel(entry),
        "number": entry.get("collective_seq_id", 0),
        "shapes": str(entry["input_sizes"])[1:-1][:SHAPES_CHARACTERS],
        "point_to_point": bool(entry.get("is_p2p")),
    }


def _dump(backend: str, *, entries: bool) -> dict[str, Any]:
    dump = getattr(sys.modules.get("torch._C._distributed_c10d"), RECORDERS[backend], None)
    return json.loads(dump(entries, False)) if dump else {}
