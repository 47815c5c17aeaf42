"""Why ranks waited for each other, by comparing what each one printed.

A timeout alone names nobody. Each finding here needs a difference between the ranks.
"""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from rankwise.doctor.logs.attempt import LogAttempt
from rankwise.doctor.logs.parse import LogLine
from rankwise.doctor.logs.progress import ProgressLine
from rankwise.doctor.logs.topology import Topology
from rankwise.verdict import CauseId

WORK = re.compile(
    r"WorkNCCL\((?:SeqNum=(\d{1,15}), )?OpType=(\w+)(?:, NumelIn=(\d{1,15}))?(?:, TensorShape=(\[.*?\]))?"
)
COUNTERS = re.compile(r"(?i)last enqueued (?:NCCL )?work: (-?\d{1,15}), last completed (?:NCCL )?work: (-?\d{1,15})")
GROUP = re.compile(r"\[PG (?:ID \d+ PG )?GUID (\w+)")  # unlike the ID, it is the same on all ranks
NAMED_ABSENT = re.compile(r"Ranks? (\d{1,6})[\d, ]* failed to pass monitoredBarrier|\[(\d{1,6})[\d, ]*\] finished coll")
CALL = re.compile(r'distributed_c10d\.py", line \d+, in ([a-z]\w+)|_tensor\.py", line \d+, in (backward)|dist\.(\w+)\(')
UNEQUAL_BY_DESIGN = re.compile(r"ALLTOALL|SEND|RECV|^GATHER|^SCATTER|COALESCED")
TOTAL = re.compile(
    r"(?i)(?<![\d./])(\d[\d,]{0,11}) (?:\w+ )?(?:batches|steps|iterations|iters)\b"
    r"|(?:batches|\bsteps|_steps|iters|len\(\w*(?:loader|dl)\w*\)|loader[ _]len\w*)(?:[ _](?:per|this|in)[ _]epoch)?"
    r"(?: ?[=:] ?| is | )(\d[\d,]{0,11})|(?:batch\w*|step|iter\w*|\|)[ :=]+\d+(?: ?/ ?| of )(\d{1,12})"
)
RAN_OUT = re.compile(r"(?i)exhausted|ran out of|out of (data|batches)|no more (data|batches)|StopIteration|end of data")
LEFT_LOOP = re.compile(
    r"(?i)\b(finished|done|completed?|end(ed)? of|leaving|left)\b.{0,20}\b(epoch|train|loop)"
    r"|(\bepoch|\btrain(ing)?|loader)\b.{0,12}\b(finished|done|completed?|end(ed)?)\b"
)
VALIDATING = re.compile(r"(?i)\b(start\w*|enter\w*|running) (val|eval)")
DONE_WITH = re.compile(r"(?i)\b(saved|wrote|written|done|finished|completed?|took|loss|ppl|acc\w*)\b|100%")
FROZEN_VALIDATION = re.compile(r"Validation( DataLoader \d)?: +\d%")
MANY_RANKS = 4096


@dataclass
class Finding:
    cause: CauseId
    rank: int | None
    evidence: list[LogLine]
    summary: str | None = None
    suspects: list[CauseId] = field(default_factory=list)


@dataclass
class _Wait:
    line: LogLine
    number: int | None = None  # of the collective
    call: str = ""  # what must be the same on every rank
    size: int = 0


def explain(story: LogAttempt, places: Topology) -> Finding:
    """The cause is `unknown` if the ranks do not differ."""
    waits, idle = _waits(story)
    camps = _camps(story, waits)
    doings = {line.rank or 0: line for line in _last_doings(story)}
    sides = sorted(camps.values(), key=lambda ranks: (len(ranks), ranks[0] not in doings, waits[ranks[0]].size))
    shown = [waits[ranks[0]].line for ranks in sides[:3]] or [wait.line for wait in waits.values()][:1]
    odd = sides[0] if len(sides) > 1 else []
    if uneven := _uneven_totals(story) or _left_early(story, waits, odd):
        uneven.evidence += shown or story.ending("timeout", "peer")[:1]
        return uneven
    if odd:
        doing = [doings[rank] for rank in odd if rank in doings][:1]
        summary = f"{_ranks(odd)} called a different collective from the others at the same point."
        return Finding(CauseId.COLLECTIVE_MISMATCH, odd[0] if len(odd) == 1 else None, doing + shown, summary)
    return _absent(story, places, waits, idle, shown)


def _camps(story: LogAttempt, waits: dict[int, _Wait]) -> dict[str, list[int]]:
    """Sort the ranks by their call, at the collective that most of them wait in. Each group has its own numbers."""
    groups: dict[int | None, str] = {}
    for line in story.ending("timeout"):
        if (group := GROUP.search(line.message)) and "dump signal" not in line.message:
            groups.setdefault(line.rank, group[1])
    calling = {rank: wait for rank, wait in waits.items() if wait.call}
    if not calling.keys() <= groups.keys():  # the log does not say it of every rank
        groups = {}
    points = {rank: (wait.number or 0, groups.get(rank, "")) for rank, wait in calling.items()}
    counts = Counter(points.values())
    common = max(counts, key=lambda point: (counts[point], point), default=None)
    camps = defaultdict(list)
    for rank, wait in calling.items():
        if points[rank] == common:
            camps[wait.call].append(rank)
    return camps


def without_timeout(story: LogAttempt) -> Finding | None:
    """For a job that only fell silent."""
    return _uneven_totals(story) or _left_early(story, {}, [])


def _uneven_totals(story: LogAttempt) -> Finding | None:
    """Ranks that announce, in the same words, different numbers of batches."""
    said: dict[str, dict[int, tuple[int, LogLine]]] = defaultdict(dict)
    for line in story.lines:
        if line.rank is not None and line.kind in ("", "busy", "start") and (found := TOTAL.search(line.message)):
            shape = re.sub(r"[^A-Za-z]+", "", line.message[max(found.start() - 12, 0) : found.end()])
            said[shape + "/" * bool(found[3])][line.rank] = (
                int((found[1] or found[2] or found[3]).replace(",", "")),
                line,
            )
    last = story.marks[-1] if story.marks else None
    for mark in story.marks[-16:]:  # every rank draws a bar, and none says whose it is
        if last and mark.elapsed is not None and mark.total and mark.epoch == last.epoch and mark.line.rank is None:
            said["%/"][-mark.total] = (mark.total, mark.line)
    for shape, totals in said.items():
        counts = sorted((count, rank) for rank, (count, _) in totals.items())
        if len(counts) < 2 or counts[0][0] == counts[-1][0] or not _got_as_far(story, counts[0][0], counts[-1][0]):
            continue
        (least, first), (most, final) = counts[0], counts[-1]
        if shape.endswith("/") and most > 1.25 * least:  # two different loops, such as training and validation
            continue
        rank = final if counts[-2][0] == least and len(counts) > 2 else first
        summary = f"The ranks had from {least} to {most} batches. Some went on training after another had run out."
        return Finding(
            CauseId.UNEVEN_BATCHES, rank if rank >= 0 else None, [totals[first][1], totals[final][1]], summary
        )
    return None


def _got_as_far(story: LogAttempt, least: int, most: int) -> bool:
    """Unequal totals do no harm before the smallest is reached."""
    steps = [mark.step for mark in story.marks[-64:] if mark.step is not None]
    if any(RAN_OUT.search(line.message) or LEFT_LOOP.search(line.message) for line in story.end if line.rank):
        return True
    if not steps:
        return most < 2 * least or not story.marks
    earlier = max((step for step in steps if step < steps[-1]), default=0)
    return max(steps) + max(2 * (steps[-1] - earlier), least // 20) >= least


def _waits(story: LogAttempt) -> tuple[dict[int, _Wait], dict[int, LogLine]]:
    """The ranks that waited in a collective, and those that say they had none outstanding."""
    waits: dict[int, _Wait] = {}
    idle: dict[int, LogLine] = {}
    for line in story.ending("timeout"):
        if line.rank is None or "dump signal from another rank" in line.message:
            continue
        if work := WORK.search(line.message):
            call = "point to point" if re.search("SEND|RECV", work[2]) else work[2]
            call += "" if UNEQUAL_BY_DESIGN.search(work[2]) else f" {work[3] or work[4]}"
            if not (line.rank in waits and waits[line.rank].call):
                waits[line.rank] = _Wait(line, int(work[1]) if work[1] else None, call, int(work[3] or 0))
        elif counters := COUNTERS.search(line.message):
            if counters[1] == counters[2]:
                idle.setdefault(line.rank, line)
            else:
                waits.setdefault(line.rank, _Wait(line, int(counters[2]) + 1))
        elif "Timed out waiting" in line.message or "timeout caused pair" in line.message:
            waits.setdefault(line.rank, _gloo_wait(line))
        elif "DataLoader" not in line.message and "watchdog got stuck" not in line.message:
            waits.setdefault(line.rank, _Wait(line))
    # The first rank to time out hangs up on any that is about to. One in the same call may only have come late.
    if timed_out := {wait.call for wait in waits.values() if wait.call and wait.number is None}:
        for line in story.ending("peer"):
            if (
                line.rank is not None
                and "gloo" in line.message
                and (wait := _gloo_wait(line)).call not in {"", *timed_out}
            ):
                waits.setdefault(line.rank, wait)
    return waits, {rank: line for rank, line in idle.items() if rank not in waits}


def _gloo_wait(line: LogLine) -> _Wait:
    """gloo waits inside the call, so unlike NCCL's its traceback shows the collective."""
    calls = ["".join(found) for found in CALL.findall("\n".join(line.frames))]
    call = calls[0].replace("monitored_", "") if calls else ""
    return _Wait(line, None, call, int(call == "backward"))


def _last_doings(story: LogAttempt) -> list[LogLine]:
    """Work that a rank began at or after its last step, and did not say it had finished."""
    latest: dict[int, LogLine] = {}
    longest = max((mark.total or 0 for mark in story.marks), default=0)
    training = {mark.line for mark in story.marks if mark.loss is not None or (mark.total or 0) == longest}
    timeouts = story.ending("timeout")
    for line in [*story.past[-200:], *(story.before(timeouts[0]) if timeouts else story.end)]:
        over = not line.kind and line.rank is not None and DONE_WITH.search(line.message)
        if line.kind == "busy" or line in training or over:
            latest[line.rank or 0] = line
    for line in story.ending("busy"):  # its words may reach the log late
        latest.setdefault(line.rank or 0, line)
    return [line for line in latest.values() if line.kind == "busy"]


def _left_early(story: LogAttempt, waits: dict[int, _Wait], odd: list[int]) -> Finding | None:
    """One rank says that its data or its epoch has ended, and the others do not."""
    recent = [line for line in [*story.past[-40:], *story.end] if line.kind in ("", "busy", "finished")]
    last = story.marks[-1] if story.marks else None
    steps = {mark.line for mark in story.marks[-80:]}
    left: dict[int, LogLine] = {}
    for line in recent:
        if line.rank is not None and any(words.search(line.message) for words in (RAN_OUT, LEFT_LOOP, VALIDATING)):
            left.setdefault(line.rank, line)
        elif line in steps and (line.rank or 0) in left:
            left.clear()  # that epoch's end was got through
    training = {line.rank for line in steps} - {None, *left}
    others = ({line.rank for line in story.ending("timeout", "peer")} | training) - {None, *left}
    busy = {line.rank for line in _last_doings(story)} - set(waits)
    for rank, line in left.items():
        # Rank 0 often speaks for all, and may be the only one to evaluate.
        evaluating = rank in busy and (rank == 0 or not LEFT_LOOP.search(line.message))
        if others and (RAN_OUT.search(line.message) or (not evaluating and (training or set(left) != {0}))):
            summary = f"{_ranks(list(left))} left the training loop while the others went on and waited."
            return Finding(CauseId.UNEVEN_BATCHES, rank, [line], summary)
    return _parted_at_epoch_end(story, last, waits, odd) if last and odd else None


def _parted_at_epoch_end(
    story: LogAttempt, last: ProgressLine, waits: dict[int, _Wait], odd: list[int]
) -> Finding | None:
    """Only rank 0 draws a bar, but the sizes show that some ranks still reduce gradients and others no longer do."""
    if last.epoch is None or not last.step or not last.total:
        return None
    if waits[odd[0]].size * 100 > max(wait.size for wait in waits.values()):
        return None
    frozen = [line for line in _last_doings(story) if FROZEN_VALIDATION.search(line.message)]
    if (last.step == last.total and frozen) if 0 in odd else 0.98 < last.step / last.total < 1:
        summary = f"{_ranks(odd)} had reached the end of the epoch while the others went on training."
        return Finding(CauseId.UNEVEN_BATCHES, odd[0], [last.line, *frozen[:1]], summary)
    return None


def _absent(
    story: LogAttempt, places: Topology, waits: dict[int, _Wait], idle: dict[int, LogLine], shown: list[LogLine]
) -> Finding:
    timeouts = story.ending("timeout")
    for line in timeouts:
        if named := NAMED_ABSENT.search(line.message):
            return Finding(CauseId.RANK_STALLED, int(named[1] or named[2]), [line])
        if "DataLoader timed out" in line.message and line.rank is not None and set(waits) - {line.rank}:
            return Finding(
                CauseId.RANK_STALLED, line.rank, [line, *shown], f"Rank {line.rank} waited for its data loader."
            )
    seen = {line.rank for line in story.end if line.rank is not None and line.kind} | set(places.exit_codes)
    world = places.world or max(seen, default=-1) + 1
    absent = [rank for rank in range(min(world, MANY_RANKS)) if rank not in waits]
    doings = {line.rank or 0: line for line in _last_doings(story) if (line.rank or 0) in absent}
    together = len({wait.number for wait in waits.values()}) == 1
    late = list(idle) if len(idle) <= len(waits) else []
    if not late and len(doings) == 1 and (len(absent) == 1 or next(iter(doings.values())).rank is not None):
        late = list(doings)
    if not late and len(absent) == 1 and len(waits) > 1 and places.exit_codes.get(absent[0]) == "-15":
        late = absent  # it was alive when torchrun ended it
    if late and waits and (together or idle):
        rank = next((rank for rank in late if rank in doings), late[0])
        own = [line for line in (doings.get(rank), idle.get(rank)) if line]
        summary = f"{_ranks(late)} was alive but never entered the collective that the others waited in."
        return Finding(CauseId.RANK_STALLED, rank, own + shown, summary if len(late) == 1 else None)
    suspects = [CauseId.RANK_STALLED, CauseId.COLLECTIVE_MISMATCH, CauseId.UNEVEN_BATCHES]
    if waits and absent:
        summary = f"{_ranks(list(waits))} timed out. The log does not show what became of {_ranks(absent).lower()}."
        suspects = [CauseId.RANK_STALLED, CauseId.HOST_OOM, CauseId.NODE_FAILURE, CauseId.UNEVEN_BATCHES]
    elif len(waits) > 1 and together:
        summary = "All ranks timed out in the same operation, and nothing in the log tells them apart."
        suspects = [CauseId.INFINIBAND_ERROR, CauseId.GPU_HARDWARE, CauseId.COLLECTIVE_MISMATCH]
    else:
        summary = "Ranks timed out waiting for each other, and the log does not show why."
    return Finding(CauseId.UNKNOWN, None, [*_last_doings(story)[-1:], *(shown or timeouts[:1])], summary, suspects)


def _ranks(ranks: list[int]) -> str:
    listed = ", ".join(map(str, sorted(ranks)[:8])) + (f" and {len(ranks) - 8} more" if len(ranks) > 8 else "")
    return f"Rank{'s' * (len(ranks) > 1)} {listed}"
