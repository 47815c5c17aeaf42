"""Everything about Slurm: its programs (client.py), their output (records.py), site files and sbatch scripts.

The most used names are available from the package itself, as in `slurm.queue()`.
"""

from rankwise.slurm.client import (
    JOB_ID,
    Absent,
    Refused,
    Unreachable,
    accounted,
    cancel,
    check,
    exclude_nodes,
    job,
    jobs,
    nodes,
    partitions,
    queue,
    queued_with,
    requeue,
    settings,
    submit,
)
from rankwise.slurm.parse import format_memory, format_time, parse_memory, parse_time
from rankwise.slurm.records import ENDED, Partition, QueueEntry, SlurmJob, SlurmNode

__all__ = [
    "ENDED",
    "JOB_ID",
    "Absent",
    "Partition",
    "QueueEntry",
    "Refused",
    "SlurmJob",
    "SlurmNode",
    "Unreachable",
    "accounted",
    "cancel",
    "check",
    "exclude_nodes",
    "format_memory",
    "format_time",
    "job",
    "jobs",
    "nodes",
    "parse_memory",
    "parse_time",
    "partitions",
    "queue",
    "queued_with",
    "requeue",
    "settings",
    "submit",
]
