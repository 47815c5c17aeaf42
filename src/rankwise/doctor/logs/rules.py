"""The first event that explains the rest. docs/failures.md gives these rules in words."""

import re
from collections import Counter
from dataclasses import replace

from rankwise.doctor.causes import verdict
from rankwise.doctor.logs import no_fault, progress, startup, tracebacks
from rankwise.doctor.logs.attempt import LogAttempt
from rankwise.doctor.logs.hangs import Finding
from rankwise.doctor.logs.parse import LogLine
from rankwise.doctor.logs.patterns import DEATHS, ENDINGS, FAULTS, SIGNALS, SYMPTOMS
from rankwise.doctor.logs.topology import Topology
from rankwise.verdict import CauseId, Verdict

# A dead or missing peer produces these too.
HEARSAY = re.compile(r"Got (completion|CQE)|IBV_WC_|got completion")
OF_A_CONNECTION = {CauseId.RENDEZVOUS_FAILED, CauseId.NETWORK_INTERFACE}
REPORTED_LATE = {CauseId.HOST_OOM, CauseId.NODE_FAILURE}
OF_NO_RANK = {
    CauseId.TASK_COUNT_MISMATCH,
    CauseId.CRLF_SCRIPT,
    CauseId.SBATCH_DIRECTIVE_IGNORED,
    CauseId.MISSING_LOG_DIR,
    CauseId.NODE_FAILURE,
}
# What a process prints as it dies of the cause, often with the rank that the cause's own line lacks.
ECHOES = {
    CauseId.HOST_OOM: ("killed", "worker"),
    CauseId.TOKEN_OUT_OF_RANGE: ("cuda",),
    CauseId.GPU_HARDWARE: ("cuda",),
    CauseId.USER_EXCEPTION: (),
    CauseId.SHM_EXHAUSTED: ("worker", "crashed", "nccl"),
    CauseId.TOO_MANY_OPEN_FILES: ("worker",),
    CauseId.DISK_FULL: ("write",),
}
SIZE = r"([\d.]{1,12}) ?(bytes|[KMGT]i?B)"
DEAD_NODE = re.compile(r"(?:Node failure on|failure of node|on failed node) ([\w.-]*\w)")
LONGEST_EVIDENCE = 400
MOST_ALIKE = 50


def choose(story: LogAttempt) -> Verdict:
    places = Topology(story.lines)
    finding, host = _find(story, places)
    if host is None and finding.rank is not None:
        host = places.host_of(finding.rank)
    evidence = [entry for line in dict.fromkeys(finding.evidence) for entry in _shown(line, finding.cause)]
    found = verdict(
        finding.cause,
        rank=finding.rank,
        host=host,
        evidence=evidence,
        summary=finding.summary,
        suspects=finding.suspects,
    )
    return replace(found, symptoms=no_fault.false_alarms(story)) if finding.cause == CauseId.HEALTHY else found


def _find(story: LogAttempt, places: Topology) -> tuple[Finding, str | None]:
    fault = _first_fault(story)
    ended = bool(story.ending("finished", CauseId.USER_EXCEPTION)) or progress.at_last_step(story.marks)
    diverged = progress.divergence(story.marks, story.lines, ended=ended)
    if diverged and (fault is None or fault.kind in (CauseId.USER_EXCEPTION, CauseId.LOSS_DIVERGED)):
        return Finding(CauseId.LOSS_DIVERGED, None, diverged + ([fault] if fault else [])), None
    doubtful = fault is None or fault.kind in (*OF_A_CONNECTION, CauseId.PORT_IN_USE)
    if doubtful and not story.marks and not _died_first(story) and not no_fault.finished(story):
        early = startup.missing_members(story, places)
        if early and (fault is None or fault.kind != CauseId.PORT_IN_USE or "same rank" in str(early.summary)):
            return early, None
        stuck = story.ending(CauseId.NETWORK_INTERFACE) or story.ending(*SYMPTOMS, *ENDINGS)
        if stuck and (fault is None or fault in stuck) and (early := startup.wrong_interface(story)):
            early.evidence.append(stuck[0])
            return early, early.evidence[0].host
    return _describe(fault, story, places) if fault else no_fault.without_fault(story, places)


def _first_fault(story: LogAttempt) -> LogLine | None:
    counts: Counter[tuple[str, bool]] = Counter()
    faults = []
    for line in story.ending(*FAULTS):
        counts[line.kind, line.handled] += 1
        faults += [line] * (counts[line.kind, line.handled] <= MOST_ALIKE)
    if story.marks:  # the ranks had met, so a connection that fails now was broken by something else
        faults = [line for line in faults if line.kind not in OF_A_CONNECTION]
    if stop := next(iter(story.ending(*ENDINGS, "term", "interrupt")), None):
        before = set(story.before(stop))
        # After a signal, programs raise all sorts of things. But srun also ends a step because a task has failed.
        told = stop.kind in ENDINGS and "*** STEP" not in stop.message
        after = (
            REPORTED_LATE
            if told or story.ending(CauseId.TIME_LIMIT, CauseId.PREEMPTED)
            else set(FAULTS) - {CauseId.USER_EXCEPTION}
        )
        if any(line.kind == "exit" for line in before) and not story.ending(CauseId.TIME_LIMIT, CauseId.PREEMPTED):
            after = set(FAULTS)
        faults = [line for line in faults if line in before or line.kind in after]
    faults = [line for line in faults if line.kind != CauseId.USER_EXCEPTION or not _is_aftermath(line, story)]
    certain = [line for line in faults if not line.handled]
    firsthand = [line for line in certain if line.kind not in OF_A_CONNECTION and not HEARSAY.search(line.message)]
    if firsthand:
        return _earliest(firsthand, story)
    if no_fault.finished(story):
        return None
    if revived := _printed_early(story):
        return revived
    if _died_first(story):
        return None
    # A warning counts only if the job got no further.
    stuck = bool(story.ending(*SYMPTOMS)) and not no_fault.ended_from_outside(story)
    warnings = [
        line for line in faults if line.handled and (line.kind != CauseId.USER_EXCEPTION or _mattered(line, story))
    ]
    waiting = set() if story.marks else {*OF_A_CONNECTION, CauseId.NO_INTERNET, CauseId.PORT_IN_USE}
    warnings = [line for line in warnings if stuck or line.raised or line.kind in waiting]
    if story.ending("timeout") and story.marks:
        warnings = [line for line in warnings if line.kind != CauseId.NO_INTERNET]
    taken = [line for line in warnings if line.kind == CauseId.PORT_IN_USE]
    if any(re.search(r"NCCL INFO|processes registered", line.message) for line in story.end):
        taken, warnings = (
            [],
            [line for line in warnings if line.kind not in (CauseId.PORT_IN_USE, CauseId.RENDEZVOUS_FAILED)],
        )
    return next(iter(taken + certain + warnings), None)


def _is_aftermath(raised: LogLine, story: LogAttempt) -> bool:
    """An exception of a rank that had already timed out, or after a process was killed."""
    for line in story.end:
        if line is raised or line.kind in FAULTS:
            return False
        lost = line.kind == "timeout" or (line.kind == "peer" and line.raised and line.rank is not None)
        if not line.handled and (line.kind == "killed" or (lost and line.rank == raised.rank)):
            return True
    return False


def _mattered(raised: LogLine, story: LogAttempt) -> bool:
    """An exception that was caught, or ended only a thread, and after which the ranks waited for ever."""
    aside = re.search("wandb|__del__|atexit|logging/", " ".join(raised.frames))
    return not aside and bool(story.ending("timeout"))


def _earliest(faults: list[LogLine], story: LogAttempt) -> LogLine:
    first = faults[0]
    if first.kind != CauseId.USER_EXCEPTION:
        return first
    # A process that loses its worker or its GPU raises something unforeseen, and the reason is reported after it.
    lost = any(line.kind in ("killed", "worker", "timeout", "peer", "cuda") for line in story.before(first))
    for line in faults:
        if line.kind == CauseId.GPU_HARDWARE and "CUDA" in first.message:
            return line
        if line.kind != CauseId.USER_EXCEPTION and lost and (line.kind in REPORTED_LATE or line.raised):
            return line
    return first


def _printed_early(story: LogAttempt) -> LogLine | None:
    """A fault that seems survived only because steps reached the log after it, from a buffer or another rank."""
    failures = story.ending(*SYMPTOMS)
    if not failures or no_fault.ended_from_outside(story):
        return None
    faults = [line for line in story.past if line.kind in FAULTS - OF_A_CONNECTION and not line.handled]
    if not faults:
        return None
    later = set(story.past[story.past.index(faults[-1]) :])
    steps = [mark for mark in story.marks if mark.line in later]
    before = set(story.past) - later
    earlier = [mark.line for mark in story.marks if mark.line in before]
    fatal = faults[-1].raised and failures[0].kind in ("exit", "peer") and not story.ending("killed", "crashed")
    close = len(steps) == 1 and faults[-1].kind in (
        CauseId.GPU_HARDWARE,
        CauseId.INFINIBAND_ERROR,
        CauseId.HOST_OOM,
        CauseId.DISK_FULL,
    )
    if not (close or (fatal and (len(steps) < 3 or not earlier or len(later) < 400))):
        return None
    since = set(story.past[story.past.index(earlier[-1]) if earlier else 0 :])
    return next(line for line in faults if line in since)


def _died_first(story: LogAttempt) -> bool:
    """A process died by itself, before anything else went wrong or without being told to."""
    explained = bool(story.ending("timeout", *FAULTS))
    for line in story.end:
        if line.kind in ("killed", "crashed"):
            return True
        if line.kind in DEATHS:
            waited = (FAULTS | SYMPTOMS) - {"shell", "cuda"}
            return not any(earlier.kind in waited for earlier in story.before(line))
        if line.kind in ENDINGS | SIGNALS or (line.kind == "cleanup" and explained):
            return False
    return False


def _describe(fault: LogLine, story: LogAttempt, places: Topology) -> tuple[Finding, str | None]:
    cause = CauseId(fault.kind)
    rest = story.lines[story.lines.index(fault) :]
    same = [line for line in rest if line.kind == cause]
    echoes = [line for line in (story.end if fault in story.end else rest) if line.kind in ECHOES.get(cause, ())]
    others = [line for line in same if line.shape != fault.shape][-1:] if cause != CauseId.USER_EXCEPTION else []
    finding = Finding(cause, None, [fault, *others, *echoes[:1]])
    if cause in OF_NO_RANK:
        named = [found[1] for line in same if (found := DEAD_NODE.search(line.message))]
        return finding, next(iter(named), None)
    witnesses = [*echoes[:1], *same, *echoes[1:3]] if cause == CauseId.HOST_OOM else [*same[:20], *echoes[:3]]
    if not fault.raised:  # NCCL's own line comes just before the exception that it causes
        witnesses += [line for line in rest[:30] if line.kind == "nccl" and line.raised][:1]
    finding.rank, host = places.culprit(witnesses, story.end)
    if cause == CauseId.CUDA_OOM:
        _weigh_memory(finding, same, rest)
    elif cause == CauseId.USER_EXCEPTION:
        finding.summary = f"The program raised {fault.message.strip()[:200].rstrip('.:')}."
        finding.evidence = [*(line for line in story.before(fault) if line.kind == "assertion"), fault][-2:]
        waiting = {line.rank for line in story.ending("timeout", "peer")} - {line.rank for line in same}
        if fault.message.startswith("StopIteration") and waiting:
            finding.cause, finding.summary = CauseId.UNEVEN_BATCHES, None
    elif cause == CauseId.COLLECTIVE_MISMATCH:
        finding.rank, host = _odd_fingerprint(same), None
    elif cause == CauseId.DUPLICATE_GPU and (pair := re.search(r"rank (\d{1,6}) and rank (\d{1,6})", fault.message)):
        finding.rank = max(int(pair[1]), int(pair[2]))  # the one that is not on its own GPU
        host = fault.host or places.host_of(finding.rank) or host
    elif cause == CauseId.INFINIBAND_ERROR:
        return _blame_fabric(finding, same, story, host)
    return finding, host


def _weigh_memory(finding: Finding, errors: list[LogLine], rest: list[LogLine]) -> None:
    """Fragmentation is memory reserved and unused, beyond both the request and a tenth of the card."""
    line = next((line for line in errors if "Tried to allocate" in line.message), errors[0])
    text = " ".join(each.message.strip() for each in rest[rest.index(line) :][:6])  # a pasted message may be wrapped

    def size(*patterns: str) -> float | None:
        for found in filter(None, (re.search(pattern.format(SIZE), text) for pattern in patterns)):
            if re.fullmatch(r"\d+\.?\d*", found[1]):
                return float(found[1]) * 1024.0 ** ("bKMGT".index(found[2][0]) - 3)
        return None

    wanted, card = size("Tried to allocate {}"), size("total capaci?ty of {}", "{} total capacity")
    unused = size("{} is reserved by PyTorch but unallocated", "{} cached")
    reserved, used = size("{} reserved in total"), size("{} already allocated")
    if reserved is not None and used is not None:
        unused = reserved - used
    if wanted is None or card is None or unused is None:
        return
    finding.evidence = [line]
    figures = f"It asked for {wanted:.2f} GiB, with {unused:.2f} of the card's {card:.2f} GiB reserved and unused."
    if unused > max(wanted, card / 10):
        finding.cause = CauseId.CUDA_FRAGMENTATION
    finding.summary = f"{verdict(finding.cause).summary} {figures}"


def _odd_fingerprint(errors: list[LogLine]) -> int | None:
    """With TORCH_DISTRIBUTED_DEBUG=DETAIL each rank reports its own collective and one that differs."""
    pattern = r"Rank (\d{1,6}) is running (?:inconsistent )?collective: CollectiveFingerPrint\(([^)]*)"
    calls = {int(rank): call for line in errors for rank, call in re.findall(pattern, line.message)}
    counts = Counter(calls.values())
    odd = [rank for rank, call in calls.items() if counts[call] == 1]
    return odd[0] if len(odd) == 1 else None


def _blame_fabric(
    finding: Finding, errors: list[LogLine], story: LogAttempt, host: str | None
) -> tuple[Finding, str | None]:
    """A port's error names its own host. Completions that fail on several hosts point at the peer they share."""
    if not HEARSAY.search(finding.evidence[0].message):
        return finding, finding.evidence[0].host or host
    peers = [(line.host, found[1]) for line in errors if (found := re.search(r"from peer ([\w.-]+)<", line.message))]
    for peer, reporters in Counter(peer for _, peer in set(peers)).most_common(1):
        if reporters > 1:
            owners = (line.host for line in story.lines if f":{peer}<" in line.message and "Using" in line.message)
            finding.rank = None
            return finding, next(owners, peer)
    return finding, host


def _shown(line: LogLine, cause: str) -> list[str]:
    text = line.text.strip()
    text = text if len(text) <= LONGEST_EVIDENCE else f"{text[: LONGEST_EVIDENCE - 100]} ... {text[-95:]}"
    return [*tracebacks.place(line), text] if cause == CauseId.USER_EXCEPTION else [text]
