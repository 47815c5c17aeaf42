"""The end of a fit or a merge: checking that no prompt is missing, writing the lens, and reporting the result."""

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
from rankwise.verdict import CauseId, Verdict

MAX_SLURM_QUERIES = 8  # Slurm is asked about this many failed shards. For any others, only the log is read


def finish(folder: FitFolder, plan: FitPlan) -> Fitted:
    """Merge the shards and write the lens. Raise JobFailed if a shard has prompts left."""
    sums = load_sums(folder)
    prompts_left = _count_prompts_left(plan, sums)
    if prompts_left and not folder.enough.exists():
        raise _unfinished_error(folder, plan, prompts_left, sums.count)
    if not sums.count:
        first_reason = next(iter(sums.rejected.values()))
        error = JobFailed(f"No prompt gave a Jacobian: {first_reason}. Try other --data.")
        folder.record_end(EndState.FAILED, diagnose_error(error))
        raise error

    if folder.shard_checkpoints() and not _is_up_to_date(folder.checkpoint, sums):
        checkpoint.save_checkpoint(sums, folder.checkpoint)
    sums.rejected |= plan.too_long  # only the lens lists these, so that a later start can still add them
    if not _is_up_to_date(folder.lens, sums):
        checkpoint.save_lens(sums, folder.lens)
    folder.record_finished(sums.count)

    fitted = _summarise(sums, folder.lens)
    if plan.until_error:
        _warn_if_goal_missed(fitted, plan.until_error, has_prompts_left=bool(prompts_left))
    return fitted


def merge(inputs: Sequence[Path], output: Path) -> Fitted:
    """Write one lens from several checkpoints, lenses or folders of fits."""
    _check_output(output, inputs)
    sums = checkpoint.merge(inputs, _load_file_or_folder)
    if not sums.count:
        raise UserError(f"{inputs[0]} has no prompts yet. Merge it once its fit has saved some.")
    if sums.imported:
        log.warning(
            f"{sums.count - len(sums.prompts):,} of the prompts come from another program's files, which name neither "
            "model nor prompts. Their sizes and layers were checked, but an overlap of prompts would not be noticed."
        )
    if len(sums.origin.corpora) > 1:
        names = ", ".join(corpus.name for corpus in sums.origin.corpora)
        log.info(f"The lens mixes corpora: {names}.")
    output.parent.mkdir(parents=True, exist_ok=True)
    checkpoint.save_lens(sums, output)
    return _summarise(sums, output)


def _count_prompts_left(plan: FitPlan, sums: JacobianSums) -> dict[int, int]:
    """Return the number of prompts that each unfinished shard has left."""
    done_ids = sums.done_ids
    prompts_left = {}
    for shard, prompts in enumerate(plan.shards):
        missing_ids = {prompt.id for prompt in prompts} - done_ids
        if missing_ids:
            prompts_left[shard] = len(missing_ids)
    return prompts_left


def _unfinished_error(folder: FitFolder, plan: FitPlan, prompts_left: Mapping[int, int], saved: int) -> JobFailed:
    """Record why shards have prompts left, and build the exception that says so."""
    if folder.stop_file.exists():
        return stopped(folder, StopSignals())
    lines = []
    verdicts: list[Verdict] = []
    for shard, count in prompts_left.items():
        task = folder.task(str(shard))
        verdict = diagnose_task(task, ask_slurm=len(verdicts) < MAX_SLURM_QUERIES)
        line = f"Shard {shard} has {count} of its {len(plan.shards[shard])} prompts left. {verdict.summary}"
        verdicts.append(replace(verdict, summary=line))
        if verdict.cause is not CauseId.UNKNOWN:
            line += f" Cause: {verdict.cause}."
        lines.append(line)

    with_known_cause = [verdict for verdict in verdicts if verdict.cause is not CauseId.UNKNOWN]
    main_verdict = with_known_cause[0] if with_known_cause else verdicts[0]
    folder.record_end(EndState.FAILED, main_verdict)
    lines.append(f"{saved:,} prompts are saved. {main_verdict.fix}")
    return JobFailed("\n".join(lines), main_verdict)


def _warn_if_goal_missed(fitted: Fitted, goal: float, *, has_prompts_left: bool) -> None:
    error = max(fitted.errors.values(), default=0)
    if error <= goal:
        return
    needed = fitted.prompts * (error / goal) ** 2  # the error falls with the square root of the number of prompts
    if has_prompts_left:
        fix = "Run the same command to resume."
    else:
        fix = "Raise --num-prompts and run the command again."
    log.warning(
        f"The error is {error:.3f}, above --until-error {goal}. Reaching it takes about {needed:,.0f} prompts. {fix}"
    )


def _check_output(output: Path, inputs: Sequence[Path]) -> None:
    """Refuse an --output that would replace anything but an earlier lens."""
    if output.is_dir():
        raise UserError(f"--output {output} is a folder. Give a file, such as {output / 'lens-bf16.pt'}.")
    if not output.exists():
        return
    is_input = output.resolve() in [path.resolve() for path in inputs]
    if is_input or not checkpoint.is_lens(output):
        raise UserError(f"--output {output} is an input, or not a lens, and would be lost. Give another name.")


def _load_file_or_folder(path: Path) -> JacobianSums:
    if not path.is_dir():
        return checkpoint.load(path)
    folder = FitFolder(path)
    if folder.shard_checkpoints():  # the folder's own checkpoint lags behind them until the fit has finished
        return load_sums(folder)
    return checkpoint.load(folder.checkpoint)


def _summarise(sums: JacobianSums, path: Path) -> Fitted:
    """Build the result for a lens that was written, and warn if it mixes dtypes."""
    dtypes = sums.dtypes
    if len(dtypes) > 1:
        counts = " and ".join(f"{count:,} in {dtype}" for dtype, count in sorted(dtypes.items()))
        log.warning(f"The lens mixes prompts of two --dtype values, {counts}. Those in bf16 are less exact.")
    return Fitted(path=path, prompts=sums.count, left_out=list(sums.rejected.values()), errors=sums.errors())


def _is_up_to_date(path: Path, sums: JacobianSums) -> bool:
    """Check whether a file already holds exactly these prompts."""
    with ignore(UserError):  # the file is absent or damaged
        stored = checkpoint.load(path)
        return stored.prompts.keys() == sums.prompts.keys() and stored.rejected == sums.rejected
    return False
