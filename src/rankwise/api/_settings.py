"""The settings and results that several public functions share, and their conversion to the internal types."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from rankwise.core.files import user_path
from rankwise.watch.options import STALL_SECONDS, WatchOptions, check_options

if TYPE_CHECKING:
    from rankwise.jobs.scripts import SubmitOptions
    from rankwise.jobs.submit import SubmitResult


@dataclass(frozen=True, kw_only=True)
class Watching:
    """How a job is watched and profiled. Each field matches the flag of that name, as in `memory_limit="64G"`."""

    stall_after: float = STALL_SECONDS
    memory_limit: str | int | None = None
    gpu_metrics_nodes: str | Sequence[int] | None = None
    profile: Literal["nsys", "torch"] | None = None
    profile_ranks: str | Sequence[int] | None = None
    profile_steps: str | None = None


@dataclass(frozen=True)
class Queueing:
    """Where a job goes on Slurm. `site` is a TOML file or a packaged name. `time` is a limit such as "12:00:00"."""

    site: str | Path
    _: KW_ONLY
    time: str | None = None
    dry_run: bool = False


@dataclass(frozen=True, kw_only=True)
class Submitted:
    """The result of a submission to Slurm."""

    script: str
    job_id: str | None  # None for a dry run, and for a run that had already finished


def read_watching(watching: Watching | None) -> WatchOptions:
    """Check the user's settings for watching."""
    return check_options(**vars(watching or Watching()))


def read_queueing(queueing: Queueing, watching: Watching | None = None) -> "SubmitOptions":
    """Check the user's settings for a Slurm job, and load the site."""
    from rankwise.jobs.scripts import SubmitOptions
    from rankwise.slurm.script import parse_limit
    from rankwise.slurm.site import load_site

    site = load_site(user_path(queueing.site))
    return SubmitOptions(site, parse_limit(queueing.time), queueing.dry_run, read_watching(watching))


def to_submitted(result: "SubmitResult") -> Submitted:
    """Build the public result of a submission. For an array with a merge job, the id is the merge job's."""
    job_id = result.job_ids[-1] if result.job_ids else None
    return Submitted(script="".join(result.scripts), job_id=job_id)


def as_list(paths: str | Path | Sequence[str | Path]) -> list[str | Path]:
    """Turn an argument that takes one path or several into a list."""
    if isinstance(paths, str | Path):
        return [paths]
    return list(paths)


def optional_path(path: str | Path | None) -> Path | None:
    """Apply `user_path` to an argument that may be None."""
    if path is None:
        return None
    return user_path(path)


def optional_name(name: str | Path | None) -> str | None:
    """Return a hub name or a folder as a string, or None if it is missing or empty."""
    if not name:
        return None
    return str(name)
