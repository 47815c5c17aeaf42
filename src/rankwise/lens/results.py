"""Ending a fit or a merge: checking that nothing is missing, writing the lens, and what to tell the user."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from rankwise.console import log
from rankwise.doctor.lensfit import diagnose_error, diagnose_shard
from rankwise.errors import JobFailed, UserError
from rankwise.lens import stored
from rankwise.lens.folder import Folder, Plan
from rankwise.lens.outcomes import Fitted
from rankwise.lens.planning import held
from rankwise.lens.sums import Sums

ASKED = 8  # failed shards about which Slurm is asked; of any more, only the log is read


def finish(folder: Folder, plan: Plan, endings: Mapping[int, str]) -> Fitted:
    """`endings` tells how shards ended, where that is known and their logs do not say."""
    sums = held(folder)
    settled = sums.settled
    missing = {number: sum(prompt.id not in settled for prompt in shard) for number, shard in enumerate(plan.shards)}
    if any(missing.values()) and not folder.enough.exists():
        lines: list[str] = []
        verdicts = []
        for number in (number for number, count in missing.items() if count):
            verdicts.append(found := diagnose_shard(folder, number, endings.get(number), ask_slurm=len(lines) < ASKED))
            left = f"Shard {number} has {missing[number]} of its {len(plan.shards[number])} prompts left."
            lines.append(f"{left} {found.summary}{f' Cause: {found.cause}.' * (found.cause != 'unknown')}")
        found = min(verdicts, key=lambda each: each.cause == "unknown")
        folder.note_end("failed", found)
        raise JobFailed("\n".join([*lines, f"{sums.count:,} prompts are saved. {found.fix}"]), found)
    if not sums.count:
        error = JobFailed(f"No prompt gave a Jacobian: {next(iter(sums.rejected.values()))}. Try other --data.")
        folder.note_end("failed", diagnose_error(error))
        raise error
    if folder.shard_checkpoints() and not _holds(folder.checkpoint, sums):
        stored.save_checkpoint(sums, folder.checkpoint)
    sums.rejected |= plan.too_long
    if not _holds(folder.lens, sums):
        stored.save_lens(sums, folder.lens)
    folder.note_finished(sums.count)
    fitted = _outcome(sums, folder.lens)
    if plan.until_error and (worst := max(fitted.errors.values(), default=0)) > plan.until_error:
        needed = sums.count * (worst / plan.until_error) ** 2
        way_out = "The same command goes on." if any(missing.values()) else "Raise --num-prompts and run it again."
        log.warning(
            f"Warning: the error is {worst:.3f}, above --until-error {plan.until_error}. "
            f"That takes about {needed:,.0f} prompts. {way_out}"
        )
    return fitted


def merge(inputs: Sequence[Path], output: Path) -> Fitted:
    if output.is_dir():
        raise UserError(f"--output {output} is a folder. Give a file, such as {output / 'lens-bf16.pt'}.")
    if output.exists() and (output.resolve() in map(Path.resolve, inputs) or not stored.is_lens(output)):
        raise UserError(f"--output {output} is an input, or not a lens, and would be lost. Give another name.")
    sums = stored.merge(inputs, _read)
    if not sums.count:
        raise UserError(f"{inputs[0]} has no prompts yet. Merge it once its fit has saved some.")
    if sums.imported:
        log.warning(
            f"Warning: {sums.count - len(sums.prompts):,} of the prompts come from another program's files, which name "
            "neither model nor prompts. Only their sizes and layers could be checked, and not for an overlap."
        )
    if len(sums.origin.corpora) > 1:
        log.info(f"The lens mixes corpora: {', '.join(corpus.name for corpus in sums.origin.corpora)}.")
    output.parent.mkdir(parents=True, exist_ok=True)
    stored.save_lens(sums, output)
    return _outcome(sums, output)


def _read(path: Path) -> Sums:
    """The checkpoint at the top of a folder lags behind its shards until the fit has finished."""
    if not path.is_dir():
        return stored.load(path)
    folder = Folder(path)
    return held(folder) if folder.shard_checkpoints() else stored.load(folder.checkpoint)


def _outcome(sums: Sums, path: Path) -> Fitted:
    if len(dtypes := sums.dtypes) > 1:
        counts = " and ".join(f"{count:,} in {dtype}" for dtype, count in sorted(dtypes.items()))
        log.warning(f"Warning: the lens mixes prompts of two --dtype values, {counts}. Those in bf16 are less exact.")
    return Fitted(path=path, prompts=sums.count, left_out=list(sums.rejected.values()), errors=sums.errors())


def _holds(path: Path, sums: Sums) -> bool:
    with suppress(UserError):  # absent or damaged
        found = stored.load(path)
        return (found.prompts.keys(), found.rejected) == (sums.prompts.keys(), sums.rejected)
    return False
