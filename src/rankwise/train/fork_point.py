"""Finding the checkpoint that a branch starts from, and giving the branch its own copy. This needs no torch.

The checkpoint is the last thing that a new branch gets. From then on the branch resumes like any other run, and needs
nothing of its parent. A folder that names a fork but has no checkpoint never trains, so a kill cannot turn a branch
into a run from scratch.
"""

import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import orjson

from rankwise.core import files
from rankwise.core.console import printable
from rankwise.errors import UserError, ignore
from rankwise.model.inherited import Inherited, read_inherited, write_inherited
from rankwise.model.parent import drop_copy, link_frozen_model, link_or_copy
from rankwise.store.checkpoints import Checkpoint
from rankwise.store.fork import Fork
from rankwise.store.held_checkpoint import HeldCheckpoint
from rankwise.store.progress import read_progress
from rankwise.store.run import RunFolder
from rankwise.store.run_manifest import RunManifest
from rankwise.store.sweep import SweepFolder

MAX_TRIES = 20  # to open the newest checkpoint of a run that keeps replacing it
MAX_LISTED_STEPS = 20


@dataclass(frozen=True)
class ForkRequest:
    """What --from names."""

    path: Path
    step: int | None  # None for the newest checkpoint

    def __str__(self) -> str:
        return str(self.path) if self.step is None else f"{self.path}@{self.step}"


@dataclass(frozen=True)
class ForkPoint:
    """A parent, and the checkpoint to start from."""

    path: Path  # of the parent, as the branch records it
    run: RunFolder  # the parent itself, or a sweep's copy of it
    manifest: RunManifest
    inherited: Inherited
    held: HeldCheckpoint

    @property
    def checkpoint(self) -> Checkpoint:
        return self.held.checkpoint

    def hand_over(self, branch: RunFolder) -> None:
        """Give a folder that has its settings all else that it needs of the parent."""
        try:
            write_inherited(branch, self.inherited)
            self._copy_metrics(branch)
            self._copy_frozen_model(branch)
            self.held.add_to(branch.checkpoints)
        except OSError as error:
            raise UserError(
                f"Step {self.checkpoint.step} of {self.path} could not be copied to {branch.path} "
                f"({files.explain(error):.300}). Check the free space, and run the same command again."
            ) from None

    def _copy_metrics(self, branch: RunFolder) -> None:
        with files.replacing(branch.parent_metrics_file) as copy:
            for row in read_progress(self.run):
                if row.get("step", 0) <= self.checkpoint.step:
                    copy.write(orjson.dumps(row) + b"\n")

    def _copy_frozen_model(self, branch: RunFolder) -> None:
        """Under LoRA a checkpoint has only the adapters. The frozen model is a published one, or a copy of a run."""
        drop_copy(branch)
        link_frozen_model(branch, self.run.base_link if self.run.base_link.exists() else None)
        if self.manifest.config.lora.rank and self.inherited.parent:
            shutil.copytree(self.run.parent_copy, branch.parent_copy, copy_function=link_or_copy, symlinks=True)
            files.sync_all(branch.parent_copy)


def read_fork_request(run: str | Path | None, step: int | None) -> ForkRequest | None:
    """Read the arguments `from_run` and `from_step` of the public functions."""
    if run is not None:
        return ForkRequest(files.user_path(run).resolve(), step)
    if step is not None:
        raise UserError(f"from_step={step} is given without from_run. Name the run that has this step.")
    return None


def split_step(text: str | None) -> tuple[str | None, int | None]:
    """Split RUN@STEP. The name of a folder may have an @ too."""
    if text is None or "@" not in text or RunFolder(files.user_path(text)).is_training_run():
        return text, None
    name, _, step = text.rpartition("@")
    if step.isascii() and step.isdecimal() and len(step) < 20:
        return name, int(step)
    if name and RunFolder(files.user_path(name)).is_training_run():
        raise UserError(
            f"--from {printable(text):.300} has no whole number after the @. {_describe_steps(files.user_path(name))}"
        )
    return text, None


def find_fork_point(
    branch: RunFolder, asked: ForkRequest | None, opened: ForkPoint | None, *, thorough: bool
) -> ForkPoint | None:
    """Open the parent, unless a sweep has `opened` it. Return None if `branch` has been made, or is no branch."""
    if opened and not branch.has_progress():
        return opened
    if asked and branch.has_progress():
        check_same_fork(branch.path, branch.manifest().fork, asked)
    elif asked:
        return open_fork_point(asked, RunFolder(asked.path), thorough=thorough)
    if not branch.checkpoints.steps():
        _refuse_branch_without_checkpoint(branch)
    return None


def open_fork_point(asked: ForkRequest, run: RunFolder, *, thorough: bool) -> ForkPoint:
    """Open the parent, which is in `run`. Only with `thorough` are the checksums of its checkpoint verified."""
    if not run.is_training_run():
        _refuse_other_folder(asked)
    manifest = run.manifest()
    inherited = read_inherited(run)
    held = _hold_checkpoint(run, asked.step)
    damaged = held.find_damaged() if thorough else []
    if damaged:
        raise UserError(
            f"{held.checkpoint.tensors.folder} is damaged: {damaged[0]} does not match its checksum. "
            f"Restore it from a copy, or choose another step. {_describe_steps(run.path)}"
        )
    if not run.config_file.is_file():
        raise UserError(f"{run.config_file} is missing, and a branch starts from it. Restore it from a copy.")
    return ForkPoint(asked.path, run, manifest, inherited, held)


def check_same_fork(folder: Path, fork: Fork | None, asked: ForkRequest) -> None:
    """Refuse --from for a run or a sweep that has started from something else. Its parent may be gone or moved."""
    way_out = "To go on with it, leave --from out. To start a new branch, give another --out."
    if fork is None:
        raise UserError(f"{folder} has started already, and not as a branch of {asked.path}. {way_out}")
    parent = RunFolder(asked.path)
    is_same_parent = str(asked.path) == fork.path
    if parent.is_training_run():
        is_same_parent = parent.manifest().id == fork.run
    if not is_same_parent and str(asked.path) == fork.path:
        raise UserError(f"{folder} started from an earlier run in {fork.path}, not from the one there now. {way_out}")
    if not is_same_parent or asked.step not in (None, fork.step):
        raise UserError(f"{folder} started from {fork.path}@{fork.step}, not from {asked}. {way_out}")


def _hold_checkpoint(run: RunFolder, step: int | None) -> HeldCheckpoint:
    """Open a checkpoint's files. A parent that is training may delete it between any two of these lines."""
    for _ in range(MAX_TRIES):
        steps = run.checkpoints.steps()
        if not steps or (step is not None and step not in steps):
            _refuse_missing_step(run, step)
        chosen = step or steps[-1]
        try:
            return HeldCheckpoint(run.checkpoints.at(chosen, thorough=False))
        except (UserError, FileNotFoundError):
            if chosen in run.checkpoints.steps():
                raise
    raise UserError(f"{run.path} replaces its checkpoints faster than they can be opened. Stop it first.")


def _refuse_missing_step(run: RunFolder, step: int | None) -> NoReturn:
    settings = run.manifest().config.checkpoint
    if not run.checkpoints.steps():
        raise UserError(
            f"{run.path} has no checkpoint yet. Wait for it: that run saves every {settings.every} steps, "
            "and on `rankwise stop`."
        )
    raise UserError(
        f"{run.path} has no checkpoint of step {step}. {_describe_steps(run.path)} "
        f"A run keeps its newest checkpoints (checkpoint.keep={settings.keep}), and those of checkpoint.keep_every."
    )


def _describe_steps(path: Path) -> str:
    """Write a sentence that lists the steps of a run's checkpoints, and one that shows how to choose."""
    steps = [str(step) for step in RunFolder(path).checkpoints.steps()]
    if not steps:
        return "That run has no checkpoint yet."
    example = shlex.quote(f"{path}@{steps[-1]}")
    if len(steps) > MAX_LISTED_STEPS:
        half = MAX_LISTED_STEPS // 2
        steps[half:-half] = [f"{len(steps) - MAX_LISTED_STEPS:,} more"]
    return f"The steps that it has are: {', '.join(steps)}. Give one of them, as in --from {example}."


def _refuse_other_folder(asked: ForkRequest) -> NoReturn:
    path = asked.path
    if not path.exists():
        raise UserError(f"--from names {path}, which does not exist. Give the --out folder of `rankwise train`.")
    trials = SweepFolder(path).children() if path.is_dir() else []
    if trials:
        raise UserError(f"--from names the sweep {path}. Give one of its trials, such as {trials[0].path}.")
    owner = path.parent.parent
    if RunFolder(owner).is_training_run():
        raise UserError(f"--from names {path}, which is a part of the run {owner}. {_describe_steps(owner)}")
    raise UserError(
        f"--from names {path}, which is not a run of `rankwise train`. "
        "To start from the weights of a published or exported model, set model.init_from instead."
    )


def _refuse_branch_without_checkpoint(branch: RunFolder) -> None:
    fork = None
    with ignore(UserError):
        fork = branch.manifest().fork
    if fork is None:
        return
    start = f"{branch.path} is a branch of {fork.path}@{fork.step}, but it has no checkpoint."
    if branch.has_progress():
        raise UserError(f"{start} Mount or restore {branch.checkpoints.folder}, or give another --out.")
    raise UserError(f"{start} It was probably interrupted while it was made. Run the command with --from again.")
