"""Reading torch's records of collectives, from another thread than the one that may be stuck in a collective.

gloo and NCCL each have a "flight recorder", which lists their recent collectives. All the functions of torch that are
used here are private, and older versions lack some of them.
"""

from __future__ import annotations

import json
import sys
from contextlib import suppress
from typing import Any, Dict, NamedTuple, TypedDict

C10D = "torch.distributed.distributed_c10d"
DUMP_FUNCTIONS = {"nccl": "_dump_nccl_trace_json", "gloo": "_dump_fr_trace_json"}  # by backend
NEARBY_CALLS = 6  # so many calls are reported on each side of the first unfinished one
# These two limits make the report fit into the shared state.
MAX_CHANNELS = 10
MAX_SHAPES_CHARACTERS = 200

Entry = Dict[str, Any]  # one collective, in the flight recorder's own format


class Collective(TypedDict):
    """One collective, as it is posted for the watcher."""

    operation: str
    group: str
    channel: str  # the backend and the group, as in "nccl 0"
    number: int  # its position in that channel
    shapes: str
    point_to_point: bool  # a send or a receive


class CollectiveCounts(NamedTuple):
    enqueued: int = 0
    completed: int = 0
    open_in: tuple[str, ...] = ()  # the backends whose last collective has not completed
    recorded: bool = False  # if not, `enqueued` is the default group's sequence number and nothing else is known


class Membership(NamedTuple):
    rank: int
    world_size: int


def find_membership() -> Membership | None:
    """Return the rank and the world size, or None while there is no default process group."""
    c10d = sys.modules.get(C10D)
    with suppress(AttributeError):  # the module is still being imported
        if c10d and c10d.is_initialized():
            return Membership(c10d.get_rank(), c10d.get_world_size())
    return None


def count() -> CollectiveCounts:
    """Count the collectives of all groups. This is cheap enough to call several times a second."""
    enqueued = 0
    completed = 0
    open_in = []
    for backend in DUMP_FUNCTIONS:
        groups = _dump(backend, entries=False).get("pg_status", {})
        for group in groups.values():
            group_enqueued = max(0, int(group["last_enqueued_collective"]))
            group_completed = max(0, int(group["last_completed_collective"]))
            enqueued += group_enqueued
            completed += group_completed
            if group_enqueued > group_completed:
                open_in.append(backend)
    if enqueued:
        return CollectiveCounts(enqueued, completed, tuple(open_in), recorded=True)

    # The flight recorder is off, or nothing has been called yet.
    with suppress(Exception):
        enqueued = sys.modules[C10D].group.WORLD._get_sequence_number_for_group()
    return CollectiveCounts(enqueued, completed=enqueued)


def examine(open_in: tuple[str, ...]) -> dict[str, Any]:
    """Return two fields of `RankState`: the oldest unfinished collective as `pending`, and the `calls` around it.

    This takes a tenth of a second, so it is only for a rank whose collectives have not moved for a long time.
    """
    if not open_in:
        return {"pending": None, "calls": {}}

    entries = []
    for backend in DUMP_FUNCTIONS:
        for entry in _dump(backend, entries=True).get("entries", ()):
            entries.append(dict(entry, backend=backend))
    entries.sort(key=lambda entry: entry["time_created_ns"])

    pending = None
    for entry in entries:
        if entry["backend"] in open_in and not _is_finished(entry):
            pending = _describe(entry)
            break
    return {"pending": pending, "calls": _list_recent_calls(entries)}


def _list_recent_calls(entries: list[Entry]) -> dict[str, list[tuple[int, str, str]]]:
    """Return the calls that matter in each of the channels that were used last."""
    by_channel: dict[str, list[Entry]] = {}
    for entry in entries:
        if not entry.get("is_p2p"):
            by_channel.setdefault(_channel_name(entry), []).append(entry)
    last_used_first = sorted(by_channel, key=lambda channel: -by_channel[channel][-1]["time_created_ns"])
    return {channel: _list_nearby_calls(by_channel[channel]) for channel in last_used_first[:MAX_CHANNELS]}


def _list_nearby_calls(entries: list[Entry]) -> list[tuple[int, str, str]]:
    """Return the number, operation and shapes of the calls around the first unfinished one, and of the newest call."""
    first_unfinished = len(entries)
    for index, entry in enumerate(entries):
        if not _is_finished(entry):
            first_unfinished = index
            break
    start = max(0, first_unfinished - NEARBY_CALLS)
    nearby = entries[start : first_unfinished + NEARBY_CALLS]

    calls = set()
    for entry in [*nearby, entries[-1]]:
        collective = _describe(entry)
        calls.add((collective["number"], collective["operation"], collective["shapes"]))
    return sorted(calls)


def _is_finished(entry: Entry) -> bool:
    return bool(entry["retired"]) or entry["state"] == "completed"


def _channel_name(entry: Entry) -> str:
    """Name the sequence in which a collective is numbered. A group with two backends has a sequence for each."""
    return f"{entry['backend']} {entry['process_group'][0]}"


def _describe(entry: Entry) -> Collective:
    shapes = str(entry["input_sizes"])[1:-1]  # without the outer brackets
    return {
        "operation": entry["profiling_name"].partition(":")[2],  # from "nccl:all_reduce"
        "group": str(entry["process_group"][0]),
        "channel": _channel_name(entry),
        "number": entry.get("collective_seq_id", 0),
        "shapes": shapes[:MAX_SHAPES_CHARACTERS],
        "point_to_point": bool(entry.get("is_p2p")),
    }


def _dump(backend: str, *, entries: bool) -> dict[str, Any]:
    """Return what a backend's flight recorder holds, or {} if this torch has no such recorder."""
    dump = getattr(sys.modules.get("torch._C._distributed_c10d"), DUMP_FUNCTIONS[backend], None)
    if dump is None:
        return {}
    only_active = False
    return json.loads(dump(entries, only_active))
