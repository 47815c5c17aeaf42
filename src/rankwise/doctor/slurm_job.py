"""From a job id to a verdict: what Slurm remembers of the job, read together with its log."""

import glob
import os
import re
from dataclasses import replace
from pathlib import Path

from rankwise import slurm
from rankwise.doctor.causes import verdict
from rankwise.doctor.log_folder import LOG_NAME
from rankwise.doctor.logs.diagnose import LogFile, diagnose_logs
from rankwise.errors import UserError, ignore
from rankwise.verdict import CauseId, Verdict

STATES = {
    "TIMEOUT": CauseId.TIME_LIMIT,
    "DEADLINE": CauseId.TIME_LIMIT,
    "PREEMPTED": CauseId.PREEMPTED,
    "NODE_FAIL": CauseId.NODE_FAILURE,
    "BOOT_FAIL": CauseId.NODE_FAILURE,
    "OUT_OF_MEMORY": CauseId.HOST_OOM,
    "CANCELLED": CauseId.CANCELLED,
    "COMPLETED": CauseId.HEALTHY,
}
LAUNCH_FAILED = 53  # the signal that Slurm records when it cannot open a job's files


def diagnose_job(job_id: str) -> Verdict:
    """Of an array, the first task that failed."""
    try:
        job, problem = _chosen(job_id), f"Slurm does not know job {job_id}, or has forgotten it"
    except (slurm.Unreachable, slurm.Refused) as error:
        job, problem = None, f"Job {job_id} cannot be looked up ({str(error).partition('. ')[0][:200].rstrip('.')})"
    if job is None:
        if logs := _named_after(job_id, Path.cwd()):
            return diagnose_logs(map(LogFile, logs))
        raise UserError(f"{problem}, and no log in this folder has that id in its name. Give the log's path instead.")
    word = _word_of(job)
    logs = _logs_of(job) if job.state != "PENDING" or job.restarts else []
    if word.cause == CauseId.MISSING_LOG_DIR:
        return word
    if not any(log.stat().st_size for log in logs):
        where = f"Its log, {job.stdout}, is" if job.stdout else "Its log is"
        note = f" {where} empty, gone or not on this host." * (job.state != "PENDING")
        return replace(word, summary=word.summary + note)
    found = diagnose_logs(map(LogFile, logs), slurm_says=word if job.state in slurm.ENDED else None)
    if found.cause == CauseId.UNKNOWN and not found.evidence and word.cause == CauseId.HEALTHY:  # a quiet program
        found = word
    evidence = [*found.evidence, *(line for line in word.evidence if line not in found.evidence)]
    host = found.host or (word.host if found.cause == word.cause else None)
    return replace(found, host=host, evidence=[*evidence, f"read from {', '.join(map(str, logs[:4]))}"])


def from_state(job_id: str) -> Verdict | None:
    """Slurm's word alone: `healthy` while the job is queued or running. None if Slurm is absent or does not know."""
    with ignore(UserError):
        if job := _chosen(job_id):
            return _word_of(job)
    return None


def _chosen(job_id: str) -> slurm.SlurmJob | None:
    jobs = slurm.jobs(job_id)
    jobs = [job for job in jobs if job.id == job_id] or jobs
    jobs.sort(key=lambda job: [int(number) for number in re.findall(r"\d+", job.id)])
    job = min(
        jobs, key=lambda job: (job.state not in slurm.ENDED - {"COMPLETED"}, job.state == "PENDING"), default=None
    )
    if job and job.state in slurm.ENDED and not job.step_states:
        # Only accounting knows who cancelled a job, and that one of its steps ran out of memory.
        for row in slurm.accounted(job.id):
            if row.id == job.id:
                job = replace(job, cancelled_by=row.cancelled_by, step_states=row.step_states)
    return job


def _word_of(job: slurm.SlurmJob) -> Verdict:
    state = job.state + (f" by {job.cancelled_by}" if job.cancelled_by else "")
    facts = f"Slurm: job {job.id} is {state}"
    facts += f", exit code {job.exit_status}:{job.exit_signal}" * (job.state in slurm.ENDED)
    facts += f", reason {job.reason}" * bool(job.reason)
    facts += f", on {','.join(job.nodes[:8])}{',...' * (len(job.nodes) > 8)}" * bool(job.nodes)
    only_node = job.nodes[0] if len(job.nodes) == 1 else None
    if job.state not in slurm.ENDED:
        return verdict(CauseId.HEALTHY, summary=f"The job has not ended: it is {job.state.lower()}.", evidence=[facts])
    if "OUT_OF_MEMORY" in job.step_states and job.state != "OUT_OF_MEMORY":
        return verdict(CauseId.HOST_OOM, host=only_node, evidence=[f"{facts}, and one of its steps is OUT_OF_MEMORY"])
    if job.state == "FAILED" and (problem := _log_problem(job)):
        return verdict(CauseId.MISSING_LOG_DIR, evidence=[facts, problem])
    cause = CauseId.PREEMPTED if job.preempted and job.state != "COMPLETED" else STATES.get(job.state)
    if cause is None:
        killed = job.exit_signal == 9 or job.exit_status == 137
        how = f"was ended by signal {job.exit_signal}" if job.exit_signal else f"exited with status {job.exit_status}"
        return verdict(
            CauseId.UNKNOWN, summary=f"The job {how}.", evidence=[facts], suspects=[CauseId.HOST_OOM] * killed
        )
    host = {CauseId.NODE_FAILURE: job.failed_node or only_node or _down(job), CauseId.HOST_OOM: only_node}.get(cause)
    return verdict(cause, host=host, evidence=[facts])


def _down(job: slurm.SlurmJob) -> str | None:
    with ignore(UserError):
        down = [name for name, node in slurm.nodes(job.nodes).items() if not node.usable] if job.nodes else []
        return down[0] if len(down) == 1 else None
    return None


def _log_problem(job: slurm.SlurmJob) -> str | None:
    """Some versions record only status 1, and then the folder tells."""
    launch_failed = job.exit_signal == LAUNCH_FAILED or f"RaisedSignal:{LAUNCH_FAILED}" in job.reason
    for pattern in filter(None, (job.stdout, job.stderr)):
        folder = ((job.workdir or Path()) / pattern).parent
        if "%" in str(folder) or not (launch_failed or (job.exit_status, job.exit_signal) == (1, 0)):
            continue
        if not os.path.isdir(folder):  # noqa: PTH112, which unlike Path.is_dir survives a closed parent
            return f"{folder} does not exist"
        if launch_failed and not os.access(folder, os.W_OK):
            return f"{folder} is not writable"
    return "it never wrote a line" if launch_failed else None


def _logs_of(job: slurm.SlurmJob) -> list[Path]:
    array, _, task = job.id.partition("_")
    known = {"j": job.number, "A": array, "a": task or "4294967294", "u": job.user, "x": job.name, "%": "%"}

    def fill(piece: re.Match[str]) -> str:
        if not piece[2]:
            return glob.escape(piece[0])
        return glob.escape(known[piece[2]].zfill(int(piece[1] or 0))) if piece[2] in known else "*"

    logs: list[Path] = []
    for pattern in filter(None, (job.stdout, job.stderr)):
        literal = (job.workdir or Path()) / pattern  # scontrol has filled in most of the patterns already
        wild = re.sub(r"%(\d?\d?)([A-Za-z%])|[^%]+", fill, str(literal))
        logs += [literal] if _readable(literal) else sorted(map(Path, glob.glob(wild)))  # noqa: PTH207
    if logs := [log for log in dict.fromkeys(logs) if _readable(log)]:
        return logs
    # Accounting keeps the log's path only from 24.05.
    folder = job.workdir or Path.cwd()
    return _named_after(job.id, folder) or _named_after(job.number, folder)


def _named_after(job_id: str, folder: Path) -> list[Path]:
    whole = re.compile(rf"(?<!\d){re.escape(job_id)}(?!\d)")
    for depth in ("", "*/"):
        with ignore(OSError):
            named = [path for path in folder.glob(f"{depth}*{job_id}*") if whole.search(path.name)]
            if logs := sorted(path for path in named if LOG_NAME.search(path.name) and _readable(path)):
                return logs
    return []


def _readable(path: Path) -> bool:
    return os.access(path, os.R_OK) and path.is_file()
