"""From a lens fit's folder to a verdict. Its shards share nothing, so each is judged by its own log and its own job."""

from dataclasses import replace

from rankwise.doctor.causes import verdict
from rankwise.doctor.job import from_state
from rankwise.doctor.logs import Source, diagnose_text
from rankwise.doctor.shardlog import from_log, from_message, under_way, with_fix
from rankwise.errors import JobFailed, UserError, first_line
from rankwise.jobsfile import read_jobs
from rankwise.lensdir import LensDir
from rankwise.verdict import Verdict

FIXES = {
    **dict.fromkeys(("cuda-oom", "cuda-fragmentation"), "Lower --dim-batch, or add --skip-longer-than."),
    "host-oom": "Lower --ranks or --dim-batch, or raise the site's memory_per_gpu.",
    "time-limit": "Raise --time if no prompt was finished in it.",
}


def diagnose_fit(folder: LensDir) -> Verdict:
    attempt, jobs = folder.attempt(), read_jobs(folder.jobs_file)
    if attempt.ending == "finished":
        return verdict("healthy", summary=f"The fit finished with {attempt.prompts:,} prompts.")
    if folder.is_alive():
        return verdict("healthy", summary="The fit is running.")
    if folder.stop_file.exists():
        return verdict("healthy", summary="The fit was stopped by `rankwise stop`.")
    if attempt.ending:
        return attempt.verdict or _for_lens(verdict("cancelled", summary="A signal stopped the fit while it was well."))
    merge = from_state(jobs[-1]) if jobs else None
    if found := under_way(merge):
        return found
    if unfinished := [number for number, dealt in enumerate(attempt.shards) if folder.saved(number) < dealt]:
        killed = None if jobs else "The fit ended without a word, as SIGKILL or a dead machine ends it."
        return diagnose_shard(folder, unfinished[0], killed)
    unwritten = "Every prompt is saved, but the lens was not written."
    return _for_lens(from_log(Source(folder.log("merge")), merge, unwritten))


def diagnose_shard(folder: LensDir, number: int, ending: str | None, *, ask_slurm: bool = True) -> Verdict:
    """`ending` is how its launcher saw it end, if one did."""
    starts = folder.attempt().log_starts if folder.is_ours() else []
    source = Source(folder.log(f"shard-{number}"), starts[number] if number < len(starts) else 0)
    jobs = read_jobs(folder.jobs_file) if ask_slurm else []
    found = from_log(source, from_state(f"{jobs[0]}_{number}") if jobs else None, ending)
    return replace(_for_lens(found), rank=number)


def diagnose_error(error: Exception) -> Verdict:
    """For a shard that ran in the process of the command itself."""
    if isinstance(error, UserError | JobFailed):
        return _for_lens(from_message(str(error)))
    return _for_lens(diagnose_text(f"{type(error).__name__}: {first_line(error)}"))


def _for_lens(found: Verdict) -> Verdict:
    return with_fix(found, FIXES, "The same command finishes the fit.")
