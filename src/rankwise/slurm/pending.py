"""The reasons for which Slurm leaves a job pending for ever, although it has accepted the job."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from rankwise.errors import UserError, ignore
from rankwise.slurm import client
from rankwise.slurm.limits import read_accounts
from rankwise.slurm.records import QueueEntry, SlurmJob

RELEASE = "`scontrol release {job}` lets it start."
SHOW_LIMITS = "`sacctmgr show qos` and `sacctmgr show associations user=$USER` list the limits."
SHOW_PARTITION = "`scontrol show partition` lists the limits."
SHORTER = "Lower --time, or max_time in the site file."
SMALLER = "Lower --ranks, or cpus_per_gpu or memory_per_gpu in the site file."

# Each row has a pattern of Slurm's reasons, what they mean, and the way out. The first row that matches counts.
HOLDS = (
    (r"JobHeldUser", "it is held, as after `scontrol hold` or `sbatch --hold`", RELEASE),
    (r"JobHeldAdmin", "an administrator has held it", "Ask the cluster's support why."),
)
LIMITS = (
    (
        r"(QOS|Assoc)MaxWallDurationPerJob(Limit)?",
        "its time limit is longer than its QOS or its account allows",
        f"{SHORTER} {SHOW_LIMITS}",
    ),
    (
        r"(QOS|Assoc)Max\w+Minutes?PerJob(Limit)?",
        "its size times its time limit is more than its QOS or its account allows",
        f"{SHORTER} {SHOW_LIMITS}",
    ),
    (
        r"(QOS|Assoc)Max\w+Per(Job|Node)(Limit)?",
        "it asks for more GPUs, CPUs, memory or nodes than its QOS or its account allows",
        f"{SMALLER} {SHOW_LIMITS}",
    ),
    (
        r"QOSMin\w+",
        "it asks for fewer GPUs, CPUs or nodes, or less memory, than its QOS requires",
        f"Ask for more, or choose another qos. For jobs without GPUs, add [cpu] to the site file. {SHOW_LIMITS}",
    ),
    (r"PartitionTimeLimit", "its time limit is longer than its partition allows", f"{SHORTER} {SHOW_PARTITION}"),
    (
        r"PartitionNodeLimit",
        "it asks for a number of nodes that its partition does not allow, or does not have in service",
        f"Change --ranks, or choose another partition. {SHOW_PARTITION}",
    ),
    (
        r"PartitionConfig|MaxMemPerLimit",
        "it asks for more than its partition allows",
        f"{SMALLER} {SHOW_PARTITION}",
    ),
    (
        r"BadConstraints",
        "no nodes have all that it asks for",
        "Compare its GPUs, CPUs, memory and --constraint with `sinfo -o '%P %G %c %m %f'`.",
    ),
    (
        r"InvalidAccount|AccountNotAllowed|Job's account not permitted to use this partition.*",
        "it may not use its account there",
        "Choose another account. `sacctmgr show associations user=$USER` lists yours.",
    ),
    (
        r"InvalidQOS|QOSNotAllowed|Job's QOS not permitted to use this partition.*",
        "it may not use its QOS there",
        "Choose another qos. `sacctmgr show associations user=$USER` lists yours.",
    ),
)
DEAD_ENDS = (
    (
        r"DependencyNeverSatisfied",
        "it waits for another job, which has ended in another way than --dependency asks",
        "`scontrol update JobId={job} Dependency=` lets it start.",
    ),
    (
        r"JobHoldMaxRequeue|.*requeued (held|in held state)",
        "Slurm has requeued and held it, as it does when a node cannot launch a job",
        RELEASE,
    ),
)


@dataclass(frozen=True)
class Obstacle:
    """Why a pending job will not start until somebody acts."""

    summary: str
    fix: str
    is_hold: bool  # a person has held the job on purpose, and may release it
    is_limit: bool  # the job asks for something that the site does not allow

    def __str__(self) -> str:
        return f"{self.summary} {self.fix}"


def foresee_obstacle(job: SlurmJob) -> Obstacle | None:
    """Do what `find_obstacle` does, and also compare the job with the limits in the accounting database.

    A job behind others only gets the reason Priority at first. And a limit for each user usually clears, but not for
    a job that exceeds it alone.
    """
    obstacle = find_obstacle(job)
    if obstacle or job.state != "PENDING" or len(job.partitions) != 1 or not job.qos:
        return obstacle
    with ignore(UserError, KeyError):
        partition = client.partitions()[job.partitions[0]]
        why = read_accounts(client.settings()).why_too_large(partition, job)
        if why:
            summary = f"Job {job.id} will not start, because {why}."
            return Obstacle(summary, f"{SMALLER} {SHOW_LIMITS}", is_hold=False, is_limit=True)
    return None


def first_obstacle(jobs: Iterable[QueueEntry]) -> Obstacle | None:
    """Return the obstacle of the first of these jobs that has one."""
    return next(filter(None, map(find_obstacle, jobs)), None)


def find_obstacle(job: QueueEntry | SlurmJob) -> Obstacle | None:
    """Return what keeps the job from ever starting, or None if it has started or only has to wait."""
    if job.state != "PENDING":
        return None
    rows = [*HOLDS, *DEAD_ENDS]
    if len(job.partitions) <= 1:  # otherwise Slurm shows the reason for one of them, and another may take the job
        rows += LIMITS
    for row in rows:
        pattern, meaning, fix = row
        # scontrol writes _ where squeue writes a space.
        if not re.fullmatch(pattern, job.reason.replace("_", " ")):
            continue
        summary = f"Job {job.id} will not start, because {meaning} ({job.reason})."
        return Obstacle(summary, fix.format(job=job.id), is_hold=row in HOLDS, is_limit=row in LIMITS)
    return None
