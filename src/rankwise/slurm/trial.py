"""Asking Slurm whether it would accept a script, without running it."""

import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

from rankwise.slurm import client
from rankwise.slurm.script import SbatchSpec, render
from rankwise.slurm.site import Site

# `sbatch --test-only` says these also about a valid job, while the nodes that it needs are drained or down.
CANNOT_START_NOW = re.compile(
    r"node configuration is not available|Required node not available|nodes are busy|partition (\w+ )?not available"
)
# How the reasons begin for which such a job then waits. An impossible job has another one, such as PartitionConfig.
PASSING_REASONS = ("ReqNodeNotAvail", "Nodes", "Resources", "BeginTime", "PartitionDown", "PartitionInactive")
NEVER_START = ("--begin=now+52weeks", "--mail-type=NONE")  # with --hold, sbatch would not look at the nodes at all


@dataclass(frozen=True)
class Acceptance:
    """What Slurm says about a job that it accepts."""

    estimate: str = ""  # as in "to start at 2026-05-01T12:00:00"
    partition: str | None = None  # where the job would run
    lacks_nodes: bool = False  # the job cannot start until some nodes are back in service


def try_script(script: Path) -> Acceptance:
    """Raise Refused if sbatch would refuse the script. This leaves no job in the queue."""
    try:
        reply = client.check(script)
    except client.Refused as refusal:
        if not CANNOT_START_NOW.search(refusal.reason) or _is_impossible(script):
            raise
        return Acceptance(lacks_nodes=True)
    partition = re.search(r" in partition (\S+)", reply)
    return Acceptance(reply.partition(" using ")[0], partition[1] if partition else None)


def try_site(site: Site, ranks: int) -> Acceptance:
    """Raise Refused if sbatch would refuse a job of this site with so many ranks and the site's max_time."""
    spec = SbatchSpec("rankwise-trial", ranks, Path("/dev/null"), Path.cwd(), ["true"], warning=60)
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "trial.sbatch")
        script.write_text(render(site, spec), encoding="utf-8")
        return try_script(script)


def _is_impossible(script: Path) -> bool:
    """Let the real sbatch decide, with a job that is cancelled at once. Raise Refused if it refuses the job."""
    job_id = client.submit(script, *NEVER_START)
    try:
        job = client.job(job_id)
    finally:
        client.cancel(job_id)
    if job is None or not job.reason:
        return False
    return not job.reason.startswith(PASSING_REASONS)
