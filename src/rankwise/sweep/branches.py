"""A sweep whose trials are branches of one checkpoint.

The sweep keeps a copy of the parent with only that checkpoint. So a trial that is added later starts from the same
state, even if the parent has pruned it or is gone.
"""

import shutil
from dataclasses import asdict
from pathlib import Path

from rankwise.core import files
from rankwise.errors import UserError
from rankwise.model.parent import link_or_copy
from rankwise.store.fork import Fork
from rankwise.store.run import RunFolder
from rankwise.store.sweep import SweepManifest
from rankwise.train.fork_point import ForkPoint, ForkRequest, check_same_fork, open_fork_point

PARENT_COPY = ".parent"
PARENT_RECIPE = f"{PARENT_COPY}/config.toml"  # in sweep.json, this stands for the parent's settings


def open_parent(out: Path, earlier: SweepManifest, asked: ForkRequest | None, *, thorough: bool) -> ForkPoint | None:
    """Open the checkpoint that the trials start from. Return None if they start from step 0."""
    fork = Fork(**earlier.fork) if earlier.fork else None
    if asked and earlier.trials:
        check_same_fork(out, fork, asked)
    if fork is None:
        return open_fork_point(asked, RunFolder(asked.path), thorough=thorough) if asked else None

    original = asked.path if asked else Path(fork.path)
    for run in (RunFolder(out / PARENT_COPY), RunFolder(original)):
        if run.is_training_run() and run.manifest().id == fork.run:
            return open_fork_point(ForkRequest(Path(fork.path), fork.step), run, thorough=False)
    raise UserError(
        f"The trials of {out} are branches of {fork.path}@{fork.step}, but both that run and its copy in "
        f"{out / PARENT_COPY} are gone. Restore one of them, or resume a trial with `rankwise train --out TRIAL`."
    )


def remember_parent(sweep: SweepManifest, parent: ForkPoint, recipe: str | Path) -> None:
    """Put the fork into the manifest."""
    step = parent.checkpoint.step
    sweep.fork = asdict(Fork(str(parent.path), parent.manifest.id, step, parent.manifest.tokens_at(step)))
    del sweep.fork["position"]  # each trial has its own
    if recipe == parent.run.config_file:
        sweep.recipe = PARENT_RECIPE


def keep_parent(out: Path, parent: ForkPoint) -> None:
    """Give the sweep its copy of the parent, unless it has it already."""
    copy = out / PARENT_COPY
    if parent.run.path == copy:
        return
    partial = RunFolder(out / f"{PARENT_COPY}.partial")
    for folder in (partial.path, copy):
        shutil.rmtree(folder, ignore_errors=True)
    partial.path.mkdir()
    run = parent.run
    files.write_json(partial.manifest_file, parent.manifest.model_dump(mode="json"))
    files.write_atomic(partial.config_file, run.config_file.read_bytes())
    if parent.manifest.code:
        shutil.copytree(run.code, partial.code, copy_function=link_or_copy)
    if parent.manifest.tokenizer:
        shutil.copytree(run.tokenizer, partial.tokenizer, copy_function=link_or_copy)
    parent.hand_over(partial)
    files.sync_all(partial.path)
    files.publish(partial.path, copy)
