"""Why an attempt inside a Slurm job has ended, from Slurm's view of the job and what its tasks left in the folder."""

import os
import re
from dataclasses import replace

from rankwise import slurm
from rankwise.doctor.causes import verdict
from rankwise.doctor.logs.diagnose import LogFile
from rankwise.errors import UserError, ignore
from rankwise.store.history import Attempt
from rankwise.store.single_job import SingleJobFolder
from rankwise.verdict import CauseId, Verdict
from rankwise.watch.postmortem import SECONDARY, read_logs


def was_requeued(job: slurm.SlurmJob) -> bool:
    return job.restarts > int(os.environ.get("SLURM_RESTART_COUNT", 0))


def taken_away(job: slurm.SlurmJob, nodes: list[str], log: LogFile, *, warned: bool) -> Verdict:
    """For a job that Slurm is ending. `nodes` are those that it had."""
    evidence = [f"Slurm: job {job.id} is {job.state}{f', reason {job.reason}' * bool(job.reason)}"]
    if not was_requeued(job) and _says_scancel(log):
        return verdict(CauseId.CANCELLED, evidence=evidence)
    if lost := lost_node(nodes, ("DOWN", "NOT_RESPONDING")):
        return lost
    if job.preempted:
        return verdict(CauseId.PREEMPTED, evidence=evidence)
    if job.state == "TIMEOUT" or job.reason == "TimeLimit" or (warned and was_requeued(job)):
        return verdict(CauseId.TIME_LIMIT, evidence=evidence)
    if was_requeued(job):
        summary = "Slurm took the job back, for one of higher priority or on an admin's word."
        return verdict(CauseId.PREEMPTED, summary=summary, evidence=evidence)
    return verdict(CauseId.CANCELLED, evidence=evidence)


def failure(run: SingleJobFolder, attempt: Attempt | None, status: int, log: LogFile, nodes: list[str]) -> Verdict:
    """`attempt` is None if the tasks did not get as far as noting their start."""
    found = (attempt and attempt.verdict) or run.declared_verdict()
    if found is None or found.cause == CauseId.UNKNOWN:  # srun's own messages, such as an OOM kill, are only in the log
        read = read_logs([log])
        found = read if read and read.cause not in (CauseId.HEALTHY, CauseId.UNKNOWN, CauseId.CANCELLED) else found
    found = found or verdict(CauseId.UNKNOWN, summary=f"srun ended with status {status}, and no task said why.")
    if found.cause in SECONDARY and (lost := lost_node(nodes, ("DOWN", "NOT_RESPONDING", "FAIL"))):
        return replace(lost, evidence=[*lost.evidence, *found.evidence])
    return found


def unseen(log: LogFile, nodes: list[str]) -> Verdict:
    """For the attempt before a requeue, if its driver died with it."""
    read = read_logs([log])
    if lost := lost_node(nodes, ("DOWN", "NOT_RESPONDING")):
        return lost
    if read and read.cause in (CauseId.PREEMPTED, CauseId.TIME_LIMIT, CauseId.NODE_FAILURE):
        return read
    summary = "The job's first node ended without a word, and Slurm requeued the job."
    return verdict(CauseId.NODE_FAILURE, summary=summary)


def can_spare(host: str, nodes: list[str], excluded: list[str]) -> bool:
    """Whether the partition has enough other nodes like it. If not, a job that excludes it would wait for ever."""
    with ignore(UserError, KeyError):
        known = slurm.nodes()
        partition, kinds = os.environ["SLURM_JOB_PARTITION"], known[host].gpus.keys()
        alike = {name for name, node in known.items() if partition in node.partitions and kinds <= node.gpus.keys()}
        return len(alike - {host, *excluded}) >= len(nodes)
    return True


def _says_scancel(log: LogFile) -> bool:
    """While a job is completing, only the line that Slurm writes to its log says why."""
    with ignore(OSError), log.path.open("rb") as file:
        file.seek(max(log.start, log.path.stat().st_size - 2**20))
        reasons = re.findall(rb"\*\*\* JOB \S+ ON \S+ CANCELLED AT \S+(.*)\*\*\*", file.read())
        return bool(reasons) and not re.search(rb"PREEMPTION|TIME LIMIT|NODE FAILURE|REQUEUE", reasons[-1])
    return False


def lost_node(nodes: list[str], states: tuple[str, ...]) -> Verdict | None:
    with ignore(UserError):
        for node in slurm.nodes(nodes).values() if nodes else ():
            if set(states) & set(node.state):
                evidence = [f"Slurm: {node.name} is {'+'.join(node.state)}: {node.reason or 'no reason given'}"]
                return verdict(CauseId.NODE_FAILURE, host=node.name, evidence=evidence)
    return None
