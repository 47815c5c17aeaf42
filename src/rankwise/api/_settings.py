"""What several commands take or give alike."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Literal

from rankwise.watch.options import STALL_SECONDS


@dataclass(frozen=True, kw_only=True)
class Watching:
    """How a job is watched and profiled. Each field is the flag of that name, as in `memory_limit="64G"`."""

    stall_after: float = STALL_SECONDS
    memory_limit: str | int | None = None
    gpu_metrics_nodes: str | Sequence[int] | None = None
    profile: Literal["nsys", "torch"] | None = None
    profile_ranks: str | Sequence[int] | None = None
    profile_steps: str | None = None


@dataclass(frozen=True)
class Queueing:
    """Where on Slurm a job goes. `site` is a TOML file or a packaged name, and `time` is as in "12:00:00"."""

    site: str | Path
    _: KW_ONLY
    time: str | None = None
    dry_run: bool = False


@dataclass(frozen=True, kw_only=True)
class Submitted:
    script: str
    job_id: str | None  # None for a dry run, and for a run that had already finished
