"""What Slurm tells a process through its environment."""

import os


def text(name: str) -> str:
    """Return SLURM_<name>, or "" if it is not set."""
    return os.environ.get(f"SLURM_{name}", "")


def number(name: str, default: int = 0) -> int:
    """Return SLURM_<name> as a number, or `default` if it is not set or is not a number."""
    value = text(name)
    return int(value) if value.isdecimal() else default


def job_id() -> str | None:
    """Return the id of the job that this process runs in. For a task of an array, that is ARRAY_TASK."""
    if in_array():
        return f"{text('ARRAY_JOB_ID')}_{text('ARRAY_TASK_ID')}"
    return text("JOB_ID") or None


def in_array() -> bool:
    """Tell whether this process runs in a task of a job array."""
    return bool(text("ARRAY_JOB_ID") and text("ARRAY_TASK_ID"))


def in_step() -> bool:
    """Tell whether srun started this process."""
    return bool(text("STEP_ID"))
