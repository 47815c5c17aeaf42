"""The commands of a job's own processes: `rankwise _job ROLE ...`.

Stored sbatch scripts hold these commands, so a role and its arguments may never change.
"""

from rankwise.core import processes
from rankwise.store.task import TaskFolder

COMMAND = "_job"
CHECK = "check"  # the batch step of `rankwise site check`
DRIVER = "driver"  # the batch step: it runs srun for each attempt
RANK = "rank"  # one of srun's tasks for a third-party job
TASK = "task"  # the supervisor of a task
WORK = "work"  # the process that does a task's work


def role_command(role: str, *words: object) -> list[str]:
    return processes.python("rankwise", COMMAND, role, *words)


def command(role: str, task: TaskFolder) -> list[str]:
    """Return the command of a role for this task."""
    return role_command(role, "--out", task.owner.path.absolute(), "--task", task.key)
