"""From a token folder to a verdict. The merge does what any task has left, so its ending is that of the whole."""

from pathlib import Path

from rankwise import lock, tokendir
from rankwise.doctor.causes import verdict
from rankwise.doctor.job import from_state
from rankwise.doctor.logs import Source
from rankwise.doctor.shardlog import from_log, under_way, with_fix
from rankwise.jobsfile import read_jobs
from rankwise.verdict import Verdict

FIXES = {
    "host-oom": "Ask for more memory in the site's `sbatch`, as in --mem=16G.",
    "time-limit": "Raise --time if no shard was finished in it.",
}


def diagnose_tokenizing(out: Path) -> Verdict:
    if (out / tokendir.MANIFEST).exists():
        return verdict("healthy", summary="The tokenizing finished.")
    if lock.is_claimed(out):
        return verdict("healthy", summary="The tokenizing is running.")
    if (out / tokendir.STOPPED).exists():
        return verdict("healthy", summary="The tokenizing was stopped by `rankwise stop`.")
    jobs = read_jobs(out / tokendir.JOBS)
    merge = from_state(jobs[-1]) if jobs else None
    if found := under_way(merge):
        return found
    if jobs:
        log = out / tokendir.MERGE_LOG
        found = from_log(Source(log), merge, None if log.exists() else f"Its merge, job {jobs[-1]}, has not started.")
    else:
        found = verdict("unknown", summary="The tokenizing ended early. Outside Slurm, only its terminal was told why.")
    return with_fix(found, FIXES, "The same command goes on from the last whole shard.")
