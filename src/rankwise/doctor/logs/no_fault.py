"""What to say of a log in which no line names a fault: it finished, was ended, hung, or shows only symptoms."""

import re

from rankwise.doctor.causes import CAUSES
from rankwise.doctor.logs import hangs, progress
from rankwise.doctor.logs.attempt import TEARDOWN_SECONDS, LogAttempt
from rankwise.doctor.logs.hangs import Finding
from rankwise.doctor.logs.parse import LogLine, seconds_between
from rankwise.doctor.logs.patterns import DEATHS, ENDINGS, FAULTS, HARMLESS, SIGNALS, SYMPTOMS
from rankwise.doctor.logs.topology import Topology
from rankwise.verdict import CauseId

JOINING = re.compile(r"(?i)MEMBER: |NCCL INFO|init_process_group|process group|rendezvous|distributed|\[c10d\]")
SUSPECTS = (
    (r"ALLOC_FAILED|NOT_INITIALIZED", [CauseId.CUDA_OOM, CauseId.TOKEN_OUT_OF_RANGE]),
    (r"device-side assert|CUBLAS_STATUS", [CauseId.TOKEN_OUT_OF_RANGE, CauseId.USER_EXCEPTION]),
    (r"--gpu-metrics", [CauseId.NSYS_PERMISSION, CauseId.NSYS_BUSY]),
    (r"Bus error|SIGBUS|: -7\b", [CauseId.SHM_EXHAUSTED, CauseId.DISK_FULL]),
    (r"shared memory object|Pin memory", [CauseId.TOO_MANY_OPEN_FILES, CauseId.SHM_EXHAUSTED, CauseId.HOST_OOM]),
    (r"clients joined|initializing process group", [CauseId.TASK_COUNT_MISMATCH, CauseId.RENDEZVOUS_FAILED]),
)
BY_KIND = {
    "killed": (
        "A process was killed with SIGKILL, and the log does not say by whom.",
        [CauseId.HOST_OOM, CauseId.CANCELLED],
    ),
    "crashed": ("A process crashed without a Python traceback.", [CauseId.USER_EXCEPTION, CauseId.GPU_HARDWARE]),
    "exit": ("A process failed without saying why.", [CauseId.USER_EXCEPTION]),
    "shell": ("A command of the job's script could not be run.", [CauseId.CRLF_SCRIPT]),
    "worker": ("A loader's worker died, and the log does not say of what.", [CauseId.HOST_OOM, CauseId.SHM_EXHAUSTED]),
    "write": (
        "A checkpoint could not be written, which may be a passing fault of the file system.",
        [CauseId.DISK_FULL],
    ),
    "cuda": (
        "A CUDA call failed, and the log does not show what led to it.",
        [CauseId.GPU_HARDWARE, CauseId.USER_EXCEPTION],
    ),
    "peer": ("A rank lost a peer, whose own last words are not in this log.", [CauseId.HOST_OOM, CauseId.NODE_FAILURE]),
    "nccl": (
        "NCCL failed, and says why only with NCCL_DEBUG=INFO.",
        [CauseId.NETWORK_INTERFACE, CauseId.INFINIBAND_ERROR],
    ),
}
STALE_SECONDS = 3600


def without_fault(story: LogAttempt, places: Topology) -> tuple[Finding, str | None]:
    last = [mark.line for mark in story.marks[-1:]]
    if done := finished(story):
        return Finding(CauseId.HEALTHY, None, [*last, done], "The job reached its end."), None
    if ending := ended_from_outside(story):
        return _judge_ending(ending, story), None
    failures = story.ending(*SYMPTOMS)
    if not failures:
        return _judge_quiet(story), None
    own = _own_death(story)
    if not own and story.ending("timeout") and not any(re.search(SUSPECTS[-1][0], line.message) for line in failures):
        return hangs.explain(story, places), None
    if not own and story.ending("peer") and (uneven := hangs.explain(story, places)).cause == CauseId.UNEVEN_BATCHES:
        return uneven, None
    first = own or failures[0]
    if (raised := story.ending("cuda")) and raised[0].raised and story.ending("assertion"):
        rank, host = places.culprit(raised[:1], story.end)
        return Finding(CauseId.USER_EXCEPTION, rank, [story.ending("assertion")[0], raised[0]]), host
    summary, suspects = BY_KIND.get(first.kind, (None, []))
    suspects = next((names for pattern, names in SUSPECTS if re.search(pattern, first.message)), suspects)
    rank, host = places.culprit([line for line in failures if line.kind == own.kind][:3], []) if own else (None, None)
    said = [line for line in story.before(first) if line.kind in ("", "signed")][-2:] if first.kind == "exit" else []
    return Finding(CauseId.UNKNOWN, rank, [*last, *said, first, *story.ending(*ENDINGS)[:1]], summary, suspects), host


def finished(story: LogAttempt) -> LogLine | None:
    """The line that shows it, unless something failed before it, or after it in more than closing connections."""
    # Lightning's bar is printed after its last word.
    done = story.ending("finished") or [line for line in story.past[-4:] if "`Trainer.fit` stopped" in line.message]
    done = done[:1] or ([story.marks[-1].line] if progress.at_last_step(story.marks) else [])
    if not done:
        return None
    trouble = SYMPTOMS | ENDINGS | SIGNALS
    before = [line for line in story.before(done[0]) if line.kind in trouble]
    after = [line for line in story.end if line.kind in trouble and line not in before[:100]]
    if any(line.kind != "peer" or not progress.at_last_step(story.marks) for line in before if not line.handled):
        return None
    if any(line.kind in FAULTS and not line.handled for line in story.before(done[0])):
        return None  # the script went on after the program had failed
    if (after or story.ending(*FAULTS)) and not story.marks and "train" not in done[0].message.lower():
        return None  # only some earlier stage has finished
    if after and not progress.at_last_step(story.marks) and hangs.without_timeout(story):
        return None
    if any(line.kind in ("killed", "crashed", "timeout", "write", "cuda") and not line.handled for line in after):
        return None
    if any(re.search(r"\bbackward\b|training_step", " ".join(line.frames)) for line in after):
        return None  # one rank has finished, and another has not
    if after and any(mark.total and (mark.step or 0) < 0.9 * mark.total for mark in story.marks[-1:]):
        return None
    if story.ending(*ENDINGS) and not (done[0].kind == "finished" and progress.at_last_step(story.marks)):
        return None
    store = any(line.kind in ("peer", CauseId.RENDEZVOUS_FAILED) for line in story.end)
    return done[0] if store or not any(line.kind in DEATHS for line in after) or story.ending(*ENDINGS) else None


def ended_from_outside(story: LogAttempt) -> LogLine | None:
    """Slurm's line, or the signal, if the job had shown no failure until then."""
    stops = story.ending(*ENDINGS, *SIGNALS)
    if not stops:
        return None
    order = (CauseId.TIME_LIMIT, CauseId.PREEMPTED, CauseId.CANCELLED, "interrupt", "warned", "requeue", "term")
    ending = min(
        stops, key=lambda line: ("DUE TO" not in line.message or line.kind == "requeue", order.index(line.kind))
    )
    for line in story.before(stops[0]):
        if line.kind in SYMPTOMS - {"shell"} and (not line.handled or line.kind == "timeout"):
            # The signal reaches the ranks a moment before Slurm's line reaches the log.
            lead = seconds_between(line, ending)
            harmless = line.kind in ("peer", "worker", "nccl") and (lead or 0) < TEARDOWN_SECONDS
            if not (
                ending.kind in (CauseId.TIME_LIMIT, CauseId.PREEMPTED)
                and (harmless or (lead is not None and lead <= 2))
            ):
                return None
    return ending


def false_alarms(story: LogAttempt) -> str:
    names = [
        name
        for name, pattern in HARMLESS.items()
        if any(line.kind == "harmless" and re.search(pattern, line.message) for line in story.lines)
    ]
    names += ["store errors after the end"] * bool(story.ending("peer", CauseId.RENDEZVOUS_FAILED))
    survived = dict.fromkeys(line.kind for line in story.lines if line.kind in FAULTS - {CauseId.RENDEZVOUS_FAILED})
    names += [f"an error that the job survived ({cause})" for cause in survived]
    return f"These can be ignored: {'; '.join(names)}." if names else ""


def _own_death(story: LogAttempt) -> LogLine | None:
    """A failure that is not a reaction to another."""
    kinds = ("killed", "crashed", "worker", "write", "cuda", "shell")
    for line in story.end:
        if line.kind in kinds and not (line.handled and line.kind != "killed"):
            return next(iter(story.ending("killed")), line) if line.kind == "worker" else line
        if line.kind == "exit" and not any(earlier.kind in SYMPTOMS for earlier in story.before(line)):
            return line
        if line.kind in ENDINGS | {"exit", "term"} or (line.kind == "timeout" and not line.handled):
            break
    return None


def _judge_ending(ending: LogLine, story: LogAttempt) -> Finding:
    evidence = [*(mark.line for mark in story.marks[-1:]), ending]
    stops = story.ending(*ENDINGS, *SIGNALS)
    clock = next((line for line in (ending, *stops) if line.time is not None), ending)
    if quiet := _silence(story, clock):
        if uneven := hangs.without_timeout(story):
            uneven.evidence += evidence
            return uneven
        summary = f"The job had been silent for {_span(quiet)} when it was ended, so it had hung."
        return Finding(
            CauseId.UNKNOWN,
            None,
            evidence,
            summary,
            [CauseId.RANK_STALLED, CauseId.UNEVEN_BATCHES, CauseId.COLLECTIVE_MISMATCH],
        )
    said = [line for line in story.before(stops[0]) if line.kind != "harmless" and not line.handled][-2:]
    if not story.marks and any(JOINING.search(line.message) for line in said) and ending.kind != CauseId.PREEMPTED:
        waited = seconds_between(next((line for line in reversed(said) if line.time), ending), clock)
        if ending.kind == CauseId.TIME_LIMIT or not waited or waited > TEARDOWN_SECONDS:
            summary = "The job was ended while its ranks were still meeting, before any step."
            suspects = [CauseId.NETWORK_INTERFACE, CauseId.RENDEZVOUS_FAILED, CauseId.TASK_COUNT_MISMATCH]
            return Finding(CauseId.UNKNOWN, None, [*said, ending], summary, suspects)
    retrying = [line for line in story.before(stops[0])[-1:] if line.kind == "harmless" and "wandb" in line.message]
    if retrying and not story.marks:
        return Finding(CauseId.NO_INTERNET, None, [*retrying, ending])
    if ending.kind in CAUSES:
        return Finding(CauseId(ending.kind), None, evidence)
    if ending.kind == "interrupt":
        return Finding(CauseId.CANCELLED, None, evidence, "Somebody interrupted the job, as with Ctrl-C.")
    if ending.kind == "warned":
        summary = "The job got Slurm's early warning of its time limit, and stopped."
        return Finding(CauseId.TIME_LIMIT, None, evidence + story.ending("requeue")[:1], summary)
    how = "put back in the queue" if ending.kind == "requeue" else "sent SIGTERM"
    suspects = [
        CauseId.PREEMPTED,
        CauseId.TIME_LIMIT,
        CauseId.NODE_FAILURE if ending.kind == "requeue" else CauseId.CANCELLED,
    ]
    return Finding(CauseId.UNKNOWN, None, evidence, f"The job was {how}, and the log does not say why.", suspects)


def _silence(story: LogAttempt, ending: LogLine) -> int | None:
    """The seconds from the last sign of work to the end, if they are too many."""
    marked = {mark.line for mark in story.marks}
    working = [line for line in story.lines if (line in marked or line.kind == "busy") and line.time is not None]
    if story.marks and working and any(line in marked for line in working):
        quiet = seconds_between(working[-1], ending) or 0
        # A save or an evaluation that was under way may take longer than a step.
        return quiet if quiet > progress.patience(story.marks) * (1 if working[-1] in marked else 2) else None
    bars = [mark for mark in story.marks if mark.elapsed is not None]
    if not bars or bars[0].epoch != bars[-1].epoch or bars[-1].epoch or not bars[-1].elapsed:
        return None
    # One bar has run from the start, so its own clock says when it stopped, give or take the start-up.
    first = story.lines.index(bars[0].line)
    began = next((line for line in reversed(story.lines[:first]) if line.time is not None), None)
    quiet = ((began and seconds_between(began, ending)) or 0) - bars[-1].elapsed
    restarted = any((b.elapsed or 0) + 5 < (a.elapsed or 0) for a, b in zip(bars, bars[1:], strict=False))  # noqa: RUF007
    return quiet if quiet > 8 * progress.LEAST_SILENCE and not restarted else None


def _judge_quiet(story: LogAttempt) -> Finding:
    last = [line for line in story.lines[-50:] if line.kind != "harmless"][-3:]
    suspects = [CauseId.RANK_STALLED, CauseId.DISK_FULL, CauseId.NODE_FAILURE]
    if not story.marks:
        summary = "The log shows no error, no step and no end." if story.lines else "The log is empty."
        return Finding(CauseId.UNKNOWN, None, last, summary, [] if story.lines else [CauseId.DISK_FULL])
    step = story.marks[-1].line
    if (story.idle_seconds or 0) > max(STALE_SECONDS, progress.patience(story.marks)):
        summary = f"The log stops without an error or an end, and is {_span(story.idle_seconds or 0)} old."
        return Finding(CauseId.UNKNOWN, None, last, summary, suspects)
    whole, final = story.marks[-2:][0].line.shape, story.lines[-1]
    if story.cut_short and "%|" not in final.message and whole.startswith(final.shape) and whole != final.shape:
        return Finding(
            CauseId.UNKNOWN,
            None,
            last,
            "The log stops in the middle of a line.",
            [CauseId.DISK_FULL, CauseId.NODE_FAILURE],
        )
    if last and re.search(r"(?i)\b(saving|writing)\b", last[-1].message) and last[-1] is not step:
        summary = "The log stops during a save. If the job is still running, look again in some minutes."
        return Finding(
            CauseId.UNKNOWN, None, last, summary, [CauseId.DISK_FULL, CauseId.HOST_OOM, CauseId.COLLECTIVE_MISMATCH]
        )
    return Finding(CauseId.HEALTHY, None, [step], "The job was advancing at its last line, and shows no error.")


def _span(seconds: float) -> str:
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:.0f} hours"
