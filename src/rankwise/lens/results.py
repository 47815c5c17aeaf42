"""Ending a fit or a merge: checking that nothing is missing, writing the lens, and what to tell the user."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from rankwise.core.console import log
from rankwise.doctor.job_folder import diagnose_task
from rankwise.errors import JobFailed, UserError, ignore
from rankwise.jobs.local import stopped
from rankwise.jobs.supervisor import StopSignals
from rankwise.jobs.task import diagnose_error
from rankwise.lens import checkpoint
from rankwise.lens.accumulator import JacobianSums
from rankwise.lens.folder import FitFolder, FitPlan
from rankwise.lens.outcomes import Fitted
from rankwise.lens.planning import load_sums
from rankwise.store.events import EndState
from rankwise.verdict import CauseId

ASKED = 8  # failed shards about which Slurm is asked; of any more, only the log is read


def finish(folder: FitFolder, plan: FitPlan) -> Fitted:
    """Merge the shards and write the lens. Raise JobFailed if a shard has prompts left."""
    sums = load_sums(folder)
    settled = sums.settled
    missing = {number: len({prompt.id for prompt in shard} - settled) for number, shard in enumerate(plan.shards)}
    if any(missing.values()) and not folder.enough.exists():
        raise _unfinished(folder, plan, missing, sums.count)
    if not sums.count:
        error = JobFailed(f"No prompt gave a Jacobian: {next(iter(sums.rejected.values()))}. Try other --data.")
        folder.record_end(EndState.FAILED, diagnose_error(error))
        raise error
    if folder.shard_checkpoints() and not _holds(folder.checkpoint, sums):
        checkpoint.save_checkpoint(sums, folder.checkpoint)
    sums.rejected |= plan.too_long
    if not _holds(folder.lens, sums):
        checkpoint.save_lens(sums, folder.lens)
    folder.record_finished(sums.count)
    fitted = _outcome(sums, folder.lens)
    if plan.until_error and (worst := max(fitted.errors.values(), default=0)) > plan.until_error:
        needed = sums.count * (worst / plan.until_error) ** 2
        way_out = "The same command goes on." if any(missing.values()) else "Raise --num-prompts and run it again."
        log.warning(
            f"The error is {worst:.3f}, above --until-error {plan.until_error}. "
            f"That takes about {needed:,.0f} prompts. {way_out}"
        )
    return fitted


def _unfinished(folder: FitFolder, plan: FitPlan, missing: Mapping[int, int], saved: int) -> JobFailed:
    """Record why shards have prompts left, and build the exception that says so."""
    lines: list[str] = []
    verdicts = []
    for number, count in missing.items():
        if not count:
            continue
        task = folder.task(str(number))
        found = diagnose_task(task, ask_slurm=len(lines) < ASKED)
        line = f"Shard {number} has {count} of its {len(plan.shards[number])} prompts left. {found.summary}"
        verdicts.append(replace(found, summary=line))
        if found.cause is not CauseId.UNKNOWN:
            line += f" Cause: {found.cause}."
        lines.append(line)
    found = min(verdicts, key=lambda each: each.cause is CauseId.UNKNOWN)
    if folder.stop_file.exists():
        return stopped(folder, StopSignals())
    folder.record_end(EndState.FAILED, found)
    return JobFailed("\n".join([*lines, f"{saved:,} prompts are saved. {found.fix}"]), found)


def merge(inputs: Sequence[Path], output: Path) -> Fitted:
    if output.is_dir():
        raise UserError(f"--output {output} is a folder. Give a file, such as {output / 'lens-bf16.pt'}.")
    if output.exists() and (output.resolve() in map(Path.resolve, inputs) or not checkpoint.is_lens(output)):
        raise UserError(f"--output {output} is an input, or not a lens, and would be lost. Give another name.")
    sums = checkpoint.merge(inputs, _read)
    if not sums.count:
        raise UserError(f"{inputs[0]} has no prompts yet. Merge it once its fit has saved some.")
    if sums.imported:
        log.warning(
            f"{sums.count - len(sums.prompts):,} of the prompts come from another program's files, which name "
            "neither model nor prompts. Only their sizes and layers could be checked, and not for an overlap."
        )
    if len(sums.origin.corpora) > 1:
        log.info(f"The lens mixes corpora: {', '.join(corpus.name for corpus in sums.origin.corpora)}.")
    output.parent.mkdir(parents=True, exist_ok=True)
    checkpoint.save_lens(sums, output)
    return _outcome(sums, output)


def _read(path: Path) -> JacobianSums:
    """The checkpoint at the top of a folder lags behind its shards until the fit has finished."""
    if not path.is_dir():
        return checkpoint.load(path)
    folder = FitFolder(path)
    return load_sums(folder) if folder.shard_checkpoints() else checkpoint.load(folder.checkpoint)


def _outcome(sums: JacobianSums, path: Path) -> Fitted:
    if len(dtypes := sums.dtypes) > 1:
        counts = " and ".join(f"{count:,} in {dtype}" for dtype, count in sorted(dtypes.items()))
        log.warning(f"The lens mixes prompts of two --dtype values, {counts}. Those in bf16 are less exact.")
    return Fitted(path=path, prompts=sums.count, left_out=list(sums.rejected.values()), errors=sums.errors())


def _holds(path: Path, sums: JacobianSums) -> bool:
    with ignore(UserError):  # absent or damaged
        found = checkpoint.load(path)
        return (found.prompts.keys(), found.rejected) == (sums.prompts.keys(), sums.rejected)
    return False
