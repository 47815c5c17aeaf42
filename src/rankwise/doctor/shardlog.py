"""Why one process of a lens fit or of tokenizing ended, from its log and Slurm's word on its job."""

from collections.abc import Mapping
from dataclasses import replace

from rankwise.doctor.causes import verdict
from rankwise.doctor.logs import Source, diagnose_logs, diagnose_text
from rankwise.doctor.story import SIGNED
from rankwise.verdict import Verdict

# Words of those processes' own messages.
FORESEEN = {
    "does not fit on cuda": "cuda-oom",
    "does not fit on cpu": "host-oom",
    "Stopped by the time limit": "time-limit",
    "Stopped by SIG": "cancelled",
}
ONLY_GO_ON = ("unknown", "user-exception", "cancelled", "preempted", "node-failure")
TAIL_BYTES = 2**14


def under_way(merge: Verdict | None) -> Verdict | None:
    """For work that has noted no ending: a merge that is well has then yet to run."""
    if merge and merge.cause == "healthy":
        return replace(merge, summary="Its jobs are queued or running.")
    return None


def from_log(source: Source, slurm_says: Verdict | None, ending: str | None) -> Verdict:
    """`ending` is how somebody saw it end, if anybody did."""
    slurm_says = slurm_says if slurm_says and slurm_says.cause != "healthy" else None
    if not (last := _last_line(source)):
        if slurm_says and slurm_says.cause != "unknown":
            return slurm_says
        return verdict("unknown", summary=ending or "It has not started.")
    found = diagnose_logs([source], slurm_says)
    if last.startswith(SIGNED) and not ending and (slurm_says is None or slurm_says.cause == "unknown"):
        found = from_message(last.removeprefix(SIGNED).strip())
    elif found.cause in ("unknown", "healthy", "user-exception"):
        cause = "user-exception" if found.cause == "user-exception" else "unknown"
        found = replace(found, cause=cause, summary=ending or f"Its log, {source.path}, ends: {last:.400}")
    return replace(found, evidence=[*found.evidence, f"read from {source.path}"])


def from_message(message: str) -> Verdict:
    """One of ours, which says more than the table's summary, and gives the way out itself."""
    cause = next((cause for words, cause in FORESEEN.items() if words in message), None)
    return Verdict(cause or diagnose_text(message).cause, f"{message:.400}", fix="")


def with_fix(found: Verdict, fixes: Mapping[str, str], go_on: str) -> Verdict:
    """The table's fixes and symptoms are those of training."""
    fix = "" if found.cause in ONLY_GO_ON or not found.fix else fixes.get(found.cause, found.fix)
    return replace(found, fix=f"{fix} {go_on}".strip(), symptoms="")


def _last_line(source: Source) -> str:
    try:
        with source.path.open("rb") as file:
            file.seek(max(source.start, source.path.stat().st_size - TAIL_BYTES))
            return file.read().decode(errors="replace").strip().rpartition("\n")[2]
    except OSError:
        return ""
