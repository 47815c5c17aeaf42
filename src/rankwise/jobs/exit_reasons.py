"""Why an attempt inside a Slurm job has ended, from Slurm's view of the job and from what its tasks left behind."""

import re
from dataclasses import replace

from rankwise import slurm
from rankwise.core.files import read_tail
from rankwise.doctor.causes import CAUSES, verdict
from rankwise.doctor.logs.diagnose import LogFile
from rankwise.errors import UserError, ignore
from rankwise.slurm import env
from rankwise.store.history import Attempt
from rankwise.store.single_job import SingleJobFolder
from rankwise.verdict import CauseId, Verdict
from rankwise.watch.postmortem import read_logs

LOST_NODE_STATES = frozenset({"DOWN", "NOT_RESPONDING"})
LOST_OR_FAILING_NODE_STATES = LOST_NODE_STATES | {"FAIL"}
# Slurm writes this line to the log whenever it ends a job. The reason is empty if somebody ran scancel.
CANCELLED_LINE = re.compile(r"\*\*\* JOB \S+ ON \S+ CANCELLED AT \S+(.*)\*\*\*")
SLURMS_OWN_REASON = re.compile(r"PREEMPTION|TIME LIMIT|NODE FAILURE|REQUEUE")
LOG_TAIL_BYTES = 2**20


def was_requeued(job: slurm.SlurmJob) -> bool:
    """Tell whether Slurm has requeued the job since this process started."""
    return job.restarts > env.number("RESTART_COUNT")


def diagnose_interruption(job: slurm.SlurmJob, nodes: list[str], log: LogFile, *, warned: bool) -> Verdict:
    """Diagnose a job that Slurm is ending.

    `nodes` are the nodes that the job had. `warned` says that it has been warned of its time limit.
    """
    description = f"Slurm: job {job.id} is {job.state}"
    if job.reason:
        description += f", reason {job.reason}"
    evidence = [description]
    is_requeued = was_requeued(job)

    if not is_requeued and _log_shows_scancel(log):
        return verdict(CauseId.CANCELLED, evidence=evidence)
    node_failure = _find_node_failure(nodes, LOST_NODE_STATES)
    if node_failure:
        return node_failure
    if job.preempted:
        return verdict(CauseId.PREEMPTED, evidence=evidence)
    if job.state == "TIMEOUT" or job.reason == "TimeLimit" or (warned and is_requeued):
        return verdict(CauseId.TIME_LIMIT, evidence=evidence)
    if is_requeued:
        summary = "Slurm requeued the job, either for a job of higher priority or at an administrator's request."
        return verdict(CauseId.PREEMPTED, summary=summary, evidence=evidence)
    return verdict(CauseId.CANCELLED, evidence=evidence)


def diagnose_failure(
    folder: SingleJobFolder, attempt: Attempt | None, status: int, log: LogFile, nodes: list[str]
) -> Verdict:
    """Diagnose an attempt whose srun failed with `status`. `attempt` is None if no task recorded its start."""
    if attempt is not None and attempt.verdict is not None:
        found: Verdict | None = attempt.verdict
    else:
        found = folder.declared_verdict()
    if found is None or found.cause == CauseId.UNKNOWN:
        # srun's own messages, such as an out-of-memory kill, are only in the log.
        from_log = read_logs([log])
        if from_log and from_log.cause not in (CauseId.HEALTHY, CauseId.UNKNOWN, CauseId.CANCELLED):
            found = from_log
    if found is None:
        found = verdict(CauseId.UNKNOWN, summary=f"srun ended with status {status}, and no task recorded a reason.")

    if CAUSES[found.cause].secondary:  # it may be only the effect of a lost node
        node_failure = _find_node_failure(nodes, LOST_OR_FAILING_NODE_STATES)
        if node_failure:
            return replace(node_failure, evidence=[*node_failure.evidence, *found.evidence])
    return found


def diagnose_unrecorded_attempt(log: LogFile, nodes: list[str]) -> Verdict:
    """Diagnose the attempt before a requeue, when its driver died and so recorded nothing."""
    from_log = read_logs([log])
    node_failure = _find_node_failure(nodes, LOST_NODE_STATES)
    if node_failure:
        return node_failure
    if from_log and from_log.cause in (CauseId.PREEMPTED, CauseId.TIME_LIMIT, CauseId.NODE_FAILURE):
        return from_log
    summary = "The job's first node stopped without any message, and Slurm requeued the job."
    return verdict(CauseId.NODE_FAILURE, summary=summary)


def can_exclude(host: str, nodes: list[str], excluded: list[str]) -> bool:
    """Tell whether the partition has enough other nodes like `host`. If not, a job that avoids it would never start.

    If that cannot be found out, assume that it has.
    """
    partition = env.text("JOB_PARTITION")
    all_nodes = {}
    with ignore(UserError):
        all_nodes = slurm.nodes()
    if not partition or host not in all_nodes:
        return True
    gpu_types = set(all_nodes[host].gpus)
    similar = {name for name, node in all_nodes.items() if partition in node.partitions and gpu_types <= set(node.gpus)}
    available = similar - {host, *excluded}
    return len(available) >= len(nodes)


def _log_shows_scancel(log: LogFile) -> bool:
    """Tell whether somebody cancelled the job. While a job is COMPLETING, only Slurm's line in its log shows that."""
    reasons = CANCELLED_LINE.findall(read_tail(log.path, LOG_TAIL_BYTES, start=log.start))
    if not reasons:
        return False
    return not SLURMS_OWN_REASON.search(reasons[-1])


def _find_node_failure(nodes: list[str], states: frozenset[str]) -> Verdict | None:
    """Return a verdict for the first of `nodes` that is in one of `states`."""
    if not nodes:
        return None
    with ignore(UserError):
        for node in slurm.nodes(nodes).values():
            if states.intersection(node.state):
                evidence = [f"Slurm: {node.name} is {'+'.join(node.state)}: {node.reason or 'no reason given'}"]
                return verdict(CauseId.NODE_FAILURE, host=node.name, evidence=evidence)
    return None
