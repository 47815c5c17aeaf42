"""Why a job never took its first step: too few processes, or nodes that cannot reach each other."""

import re
from collections import Counter

from rankwise.doctor.logs.attempt import LogAttempt
from rankwise.doctor.logs.hangs import Finding
from rankwise.doctor.logs.parse import LogLine
from rankwise.doctor.logs.topology import Topology
from rankwise.verdict import CauseId

MEMBER = re.compile(r"MEMBER: (\d{1,6})/(\d{1,6})")
JOINED = re.compile(
    r"(\d{1,6})/(\d{1,6}) clients joined|world_size=(\d{1,6}), (?:worker_count|num_workers_joined)=(\d{1,6})"
)
ANNOUNCED = re.compile(r"(?i)\brank\W{1,2}\d+(?: of |/|\W+world[ _]?size\W{1,2})(\d{1,6})\b")
TASKS = re.compile(r"(?i)(?:SLURM_NTASKS|\bntasks|\btasks)(?: ?[=:] ?)(\d{1,6})\b|\b(\d{1,6}) tasks?\b(?! per)")
NODES = re.compile(r"(?i)SLURM_(?:JOB_NUM_NODES|NNODES) ?[=:] ?(\d{1,6})|(?<!expect )\b(\d{1,6}) nodes?\b")
WANTED_NODES = re.compile(r"(?:(?<!\w)nnodes|min_nodes|num_machines)[ =:]+(\d{1,6})\b")
BOOTSTRAP = re.compile(r"Bootstrap ?: Using (?:\[0\])?([\w.-]+):([\w.:%]+)")
LOCAL_INTERFACE = re.compile(r"lo$|docker|virbr|br-|veth|cni|flannel|lxc|podman|usb|idrac")


def missing_members(story: LogAttempt, places: Topology) -> Finding | None:
    """Each rank announces itself before it waits for the others, so the announcements can be counted."""
    if any(
        "All distributed processes registered" in line.message or "WorkNCCL(" in line.message for line in story.lines
    ):
        return None
    members = [(int(found[1]), int(found[2]), line) for line in story.lines if (found := MEMBER.search(line.message))]
    if not members:
        return _too_few(story, places)
    counts, wanted = Counter(member for member, _, _ in members), max(size for _, size, _ in members)
    repeated = [line for member, _, line in members if counts[member] > 1]
    # A logger with two handlers repeats every line, but in two forms.
    if len({line.shape for line in repeated}) == 1 and (len(counts) < wanted or story.ending(CauseId.PORT_IN_USE)):
        summary = "Several processes took the same rank, so more were started than the program expects."
        return Finding(CauseId.TASK_COUNT_MISMATCH, None, repeated[:4], summary)
    if len(counts) < wanted:
        summary = f"Only {len(counts)} of the {wanted} processes that the program expects ever started."
        shown = [line for _, _, line in members[:3]] + story.ending("timeout")[:1]
        return Finding(CauseId.TASK_COUNT_MISMATCH, None, shown, summary)
    if joined := [line for line in story.ending("timeout") if JOINED.search(line.message)]:
        summary = f"All {wanted} processes started, but not all of them reached the first."
        return Finding(CauseId.RENDEZVOUS_FAILED, None, joined[:1], summary)
    return None


def wrong_interface(story: LogAttempt) -> Finding | None:
    chosen = {
        line.host: (found[1], found[2], line) for line in story.lines if (found := BOOTSTRAP.search(line.message))
    }
    addresses = Counter(address for _, address, _ in chosen.values())
    wrong = [line for name, address, line in chosen.values() if LOCAL_INTERFACE.match(name) or addresses[address] > 1]
    return Finding(CauseId.NETWORK_INTERFACE, None, wrong[:2]) if wrong and len(chosen) > 1 else None


def _too_few(story: LogAttempt, places: Topology) -> Finding | None:
    gave_up = next((line for line in story.end if re.search("RendezvousTimeoutError(:|$)", line.message)), None)
    short = next(((found, line) for line in story.end if (found := JOINED.search(line.message))), None)
    if not (short or gave_up) or any("client socket has timed out" in line.message for line in story.end):
        return None
    tasks, said = _number(TASKS, story)
    tasks = tasks or len(places.task_hosts)
    nodes, asked = _number(WANTED_NODES, story)
    announced = [line for line in story.lines if line.kind != "timeout" and ANNOUNCED.search(line.message)]
    if places.launcher:
        allocated, where = _number(NODES, story)
        unspread = [line for line in asked if re.match(r"\++ (torchrun|python)", line.message)]  # run without srun
        started = 1 if unspread else tasks or allocated
        wanted = nodes or (int(short[0][2] or short[0][3]) if short else 0)
        said += [*([] if said else where), *asked]
        mismatch = started and wanted and (started < wanted or (bool(nodes) and started > wanted))
    else:
        wanted = int(short[0][2] or short[0][3]) if short else 0
        started = tasks or len({line.rank for line in announced})
        mismatch = started and started < wanted
    failure = short[1] if short else gave_up
    if not mismatch or not failure:
        return None
    summary = f"The program expects {wanted} {'launchers' if places.launcher else 'processes'}, and {started} started."
    return Finding(CauseId.TASK_COUNT_MISMATCH, None, [*said, *announced[:2], failure], summary)


def _number(pattern: re.Pattern[str], story: LogAttempt) -> tuple[int, list[LogLine]]:
    for line in story.lines:
        if line.kind in ("", "start", "advice") and (found := pattern.search(line.message)):
            return int(next(filter(None, found.groups()))), [line]
    return 0, []
