"""Starting a run from another run, its parent. This needs no torch.

The parent may train on, prune its checkpoints or be deleted while the child waits in the queue. So the child keeps a
copy of it, with only one checkpoint. Its large files are hard links, which take no space while the parent has them.
"""

import os
import shlex
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from rankwise.config import Config
from rankwise.core import files
from rankwise.core.console import log
from rankwise.errors import UserError, ignore
from rankwise.model.inherited import Inherited, ParentStep, read_inherited
from rankwise.store.checkpoints import Checkpoint, TensorFiles
from rankwise.store.run import RunFolder
from rankwise.store.run_manifest import RunManifest


@dataclass(frozen=True)
class Parent:
    """The run that model.init_from names, and the checkpoint to start from."""

    name: str  # the absolute path in model.init_from
    run: RunFolder  # the parent itself, or the child's copy of it
    manifest: RunManifest
    checkpoint: Checkpoint

    def inherited(self) -> Inherited:
        """Return what the child takes over."""
        step = ParentStep(path=self.name, run=self.manifest.id, step=self.checkpoint.step)
        return read_inherited(self.run).model_copy(update={"parent": step})

    def tensors_in_copy(self, child: RunFolder) -> TensorFiles:
        """Return where the weights are once `keep_copy` has been called."""
        folder = RunFolder(child.parent_copy.absolute()).checkpoints.path(self.checkpoint.step)
        return replace(self.checkpoint.tensors, folder=folder)

    def keep_copy(self, child: RunFolder) -> None:
        """Give the child its copy, unless it has it already."""
        if self.run.path == child.parent_copy.absolute():
            return
        partial = child.parent_copy.with_name(f".{child.parent_copy.name}.partial")
        shutil.rmtree(partial, ignore_errors=True)
        try:
            self._copy_to(partial)
            files.sync_all(partial)
        except OSError as error:
            shutil.rmtree(partial, ignore_errors=True)
            reason = "the run has just deleted it" if self._was_pruned() else str(error)
            raise UserError(
                f"Step {self.checkpoint.step} of {self.name} could not be copied to {child.path} ({reason:.300}). "
                "Check the free space, and run the same command again."
            ) from None
        drop_copy(child)
        files.publish(partial, child.parent_copy)

    def announce(self) -> None:
        """Tell the user which checkpoint the child starts from."""
        log.info(f"Starting from the weights of step {self.checkpoint.step} of {self.name}.")
        original = RunFolder(Path(self.name))
        with ignore(UserError, OSError):
            newest_step = max(original.checkpoints.steps(), default=0)
            if (original.manifest().id, newest_step) != (self.manifest.id, self.checkpoint.step):
                log.info("That run has changed since. To start from its newest checkpoint, give another --out.")

    def _was_pruned(self) -> bool:
        return self.checkpoint.step not in self.run.checkpoints.steps()

    def _copy_to(self, folder: Path) -> None:
        run = self.run
        shutil.copytree(
            self.checkpoint.tensors.folder,
            RunFolder(folder).checkpoints.path(self.checkpoint.step),
            copy_function=link_or_copy,
        )
        needed = [run.manifest_file, run.inherited_file, run.tokenizer, run.code]
        if self.manifest.config.lora.rank:  # its checkpoint has only the adapters
            needed.append(run.parent_copy)
            link_frozen_model(RunFolder(folder), run.base_link if run.base_link.exists() else None)
        for path in needed:
            if path.is_dir():
                shutil.copytree(path, folder / path.name, copy_function=link_or_copy)
            elif path.exists():
                shutil.copyfile(path, folder / path.name)


def find_parent(name: str, child: RunFolder | None, *, thorough: bool = False) -> Parent | None:
    """Open the run in model.init_from, or the copy that `child` has of it. Return None if it is not a run."""
    path = files.user_path(name).absolute()
    run = RunFolder(path)
    if child and _has_copy_of(child, path):
        run = RunFolder(child.parent_copy.absolute())
    if not run.is_training_run():
        return None
    manifest = run.manifest()
    checkpoint = run.newest_checkpoint(thorough=thorough)
    if checkpoint is None:
        raise UserError(
            f"model.init_from={name} has no checkpoint yet. Wait for it: that run saves every "
            f"{manifest.config.checkpoint.every} steps, and on `rankwise stop`."
        )
    return Parent(str(path), run, manifest, checkpoint)


def point_at_frozen_model(config: Config, run: RunFolder) -> Config:
    """Return the settings of a run that has started, with model.init_from naming the place of LoRA's frozen model."""
    name = config.model.init_from
    if name is None or not config.lora.rank:
        return config
    for place in (run.parent_copy, run.base_link):
        if place.exists():
            return start_from(config, place)
    if Path(name).is_absolute() and not Path(name).exists():
        raise UserError(
            f"{run.path} holds only the adapters of LoRA, and their frozen model {name} is gone. "
            f"Restore it, or link to a copy: ln -sfn /path/to/the/model {shlex.quote(str(run.base_link))}"
        )
    return config


def link_frozen_model(run: RunFolder, folder: Path | None) -> None:
    """Make a run's link to its frozen model, or remove it. For a hub model, the link keeps the version."""
    if run.base_link.is_symlink():
        run.base_link.unlink()
    if folder:
        with ignore(OSError):  # without a link, the run reads model.init_from
            run.base_link.symlink_to(folder.resolve(), target_is_directory=True)


def start_from(config: Config, source: Path | str | None) -> Config:
    """Return the settings with another model.init_from."""
    name = str(source.absolute()) if isinstance(source, Path) else source
    return config.model_copy(update={"model": config.model.model_copy(update={"init_from": name})})


def drop_copy(child: RunFolder) -> None:
    """Delete a run's copy of its parent."""
    shutil.rmtree(child.parent_copy, ignore_errors=True)


def drop_copy_unless_frozen(child: RunFolder) -> None:
    """Delete the copy that a run with a checkpoint has of its parent. Under LoRA it stays, as the frozen model."""
    if child.parent_copy.exists() and not child.manifest().config.lora.rank:
        drop_copy(child)


def _has_copy_of(child: RunFolder, path: Path) -> bool:
    copy = RunFolder(child.parent_copy)
    if not copy.is_training_run() or not child.inherited_file.exists():
        return False
    recorded = read_inherited(child).parent
    return recorded is not None and (recorded.path, recorded.run) == (str(path), copy.manifest().id)


def link_or_copy(source: str, target: str) -> None:
    """Link a file of weights, which never changes. Copy any other file, and any that is on another file system."""
    if source.endswith(".safetensors"):
        with ignore(OSError):
            os.link(os.path.realpath(source), target)
            return
    shutil.copyfile(source, target)
    files.sync(Path(target))
