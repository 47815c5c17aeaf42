"""The checkpoint format, and a run's folder of checkpoints.

`step-N/` holds one safetensors file for each rank, and `manifest.json`. The manifest has the size and the SHA-256 of
each file, and says which rows of which tensor are in which file. Every layout splits tensors by rows, so any number of
ranks can read what any other number wrote. Nothing is pickled. A folder gets its name only when it is complete.

The manifest has a copy of run.json. So a checkpoint is never taken for that of another run, and outlives that file.
"""

import hashlib
import json
import re
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from rankwise.core import files
from rankwise.core.console import log
from rankwise.errors import UserError, ignore

FORMAT = 1
MANIFEST = "manifest.json"
KEEP = "keep"  # a checkpoint that has this empty file is never pruned
READERS = 8  # the threads with which a process checks files
STEP_FOLDER = re.compile(r"step-([1-9][0-9]*)")
# Takes checksums by absolute path, lets several nodes share the reading, and returns the paths whose checksums match.
SharedCheck = Callable[[dict[str, str]], set[str]]


class TensorPiece(NamedTuple):
    """The rows from `start` to `stop` of a tensor, stored under the tensor's name in `file`."""

    file: str
    start: int
    stop: int


@dataclass(frozen=True)
class TensorFiles:
    """Where stored tensors are: in one of our checkpoints, or in a Hugging Face folder."""

    folder: Path
    pieces: dict[str, list[TensorPiece]]


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint that has been checked and can be loaded."""

    step: int
    checksum: str  # of the manifest, which includes the checksums of the files
    tensors: TensorFiles
    file_checksums: dict[str, str]  # by the name of the file


class RankFile(NamedTuple):
    """The file that one rank wrote."""

    file: str
    size: int
    sha256: str
    rows: dict[str, tuple[int, int]]  # the start and the stop, by the name of the tensor


class _DamagedCheckpoint(Exception):
    """A file of a checkpoint is missing or has changed."""


class Checkpoints:
    """The checkpoints/ folder of a run."""

    def __init__(self, folder: Path, run_file: Path | None = None) -> None:
        self.folder = folder
        self._run_file = run_file  # the run's run.json

    def path(self, step: int) -> Path:
        """Return the folder of a complete checkpoint."""
        return self.folder / f"step-{step}"

    def partial(self, step: int) -> Path:
        """Return the folder of a checkpoint that is being written or deleted."""
        return self.folder / f".partial-{step}"

    def steps(self) -> list[int]:
        """List the steps that have a checkpoint, the oldest first."""
        if not self.folder.exists():
            return []
        steps = []
        for path in self.folder.iterdir():  # glob would treat an unreadable folder as empty
            match = STEP_FOLDER.fullmatch(path.name)
            if match:
                steps.append(int(match[1]))
        return sorted(steps)

    def describe_run(self) -> dict[str, Any] | None:
        """Return the content of run.json. If that file is lost or unreadable, return the newest checkpoint's copy."""
        if self._run_file:
            with ignore(FileNotFoundError, NotADirectoryError, IsADirectoryError, UserError):
                return files.read_json(self._run_file)
        with ignore(NotADirectoryError):
            for step in reversed(self.steps()):
                with ignore(_DamagedCheckpoint, UserError):
                    return _read_manifest(self.path(step) / MANIFEST).get("run")
        return None

    def newest(self, *, thorough: bool = True, shared: SharedCheck | None = None) -> Checkpoint | None:
        """Return the newest checkpoint that is not damaged, or None if the folder has no checkpoint at all.

        With thorough=False, only the sizes of the files are checked, and not their checksums.
        """
        problems: list[str] = []
        for step in reversed(self.steps()):
            try:
                checkpoint = self._open(step, thorough=thorough, shared=shared)
            except _DamagedCheckpoint as error:
                problems.append(f"{self.path(step)} is damaged: {error}.")
                continue
            for problem in problems:
                log.warning(f"{problem} Using the checkpoint of step {step} instead.")
            return checkpoint
        if problems:
            raise UserError(
                f"{' '.join(problems)} No complete checkpoint is left. "
                "Restore one from a copy, or give another --out to train again from step 0."
            )
        return None

    def at(self, step: int, *, thorough: bool = True) -> Checkpoint:
        """Return the checkpoint of this step, after checking it."""
        if step not in self.steps():
            raise UserError(f"{self.folder} has no checkpoint of step {step}. It has: {self.steps()}.")
        try:
            return self._open(step, thorough=thorough)
        except _DamagedCheckpoint as error:
            raise UserError(f"{self.path(step)} is damaged: {error}. Choose another of {self.steps()}.") from None

    def was_undone(self, checkpoint: Checkpoint) -> bool:
        """Tell whether the run was rolled back to before this checkpoint, since the checkpoint was read."""
        try:
            return self._open(checkpoint.step, thorough=False).checksum != checkpoint.checksum
        except _DamagedCheckpoint:
            # If it was only deleted to make room, there is a later checkpoint.
            return max(self.steps(), default=0) <= checkpoint.step

    def commit(self, step: int, parts: list[RankFile]) -> None:
        """Turn the partial folder that all ranks have written and synced into a checkpoint."""
        partial = self.partial(step)
        pieces: dict[str, list[TensorPiece]] = {}
        for part in parts:
            (partial / part.file).stat()  # raises if that rank wrote to a folder that is local to its node
            for name, (start, stop) in part.rows.items():
                pieces.setdefault(name, []).append(TensorPiece(part.file, start, stop))
        manifest = {
            "format": FORMAT,
            "step": step,
            "files": {part.file: {"bytes": part.size, "sha256": part.sha256} for part in parts},
            "tensors": pieces,
        }
        run = self.describe_run()
        if run:
            manifest["run"] = run
        manifest["sha256"] = _checksum(manifest)
        files.write_atomic(partial / MANIFEST, json.dumps(manifest))
        files.publish(partial, self.path(step))

    def prune(self, keep: int, keep_every: int | None = None) -> None:
        """Delete all checkpoints except the newest `keep`, those that are kept for good, and those of other runs.

        A multiple of `keep_every` gets a mark, so that it also stays if the run is resumed without that setting.
        """
        for step in self.steps():
            if keep_every and step % keep_every == 0 and not self.is_kept_for_good(step):
                (self.path(step) / KEEP).touch()
        steps = self.steps()
        unmarked = [step for step in steps if not self.is_kept_for_good(step)]
        foreign = [step for step in unmarked if self._is_foreign(step)]
        for step in [step for step in steps if step not in foreign][:-keep]:
            if step not in unmarked:
                continue
            # It is renamed first, so that a kill cannot leave half a checkpoint under its real name.
            self.path(step).rename(self.partial(step))
            _remove(self.partial(step))

    def is_kept_for_good(self, step: int) -> bool:
        return (self.path(step) / KEEP).exists()

    def roll_back(self, step: int) -> None:
        """Prepare to resume from `step`: delete unfinished saves, and rename later checkpoints, which are damaged."""
        for partial in self.folder.glob(".partial-*"):
            _remove(partial)
        for later in self.steps():
            if later > step:
                damaged = self.folder / f"damaged-step-{later}"
                _remove(damaged)
                self.path(later).rename(damaged)

    def _is_foreign(self, step: int) -> bool:
        with ignore(_DamagedCheckpoint, UserError):
            return self._names_other_run(_read_manifest(self.path(step) / MANIFEST))
        return False

    def _names_other_run(self, manifest: dict[str, Any]) -> bool:
        """Tell whether a checkpoint was saved by another run. That of an earlier version does not say."""
        run = self.describe_run()
        return run is not None and "run" in manifest and manifest["run"].get("id") != run.get("id")

    def _open(self, step: int, *, thorough: bool = True, shared: SharedCheck | None = None) -> Checkpoint:
        """Read a checkpoint's manifest and check its files.

        Only a missing or changed file counts as damage. Any other read error is passed on, because a short outage of
        the file server must not roll a run back.
        """
        folder = self.path(step)
        manifest = _read_manifest(folder / MANIFEST)
        if manifest["step"] != step:
            raise _DamagedCheckpoint(f"it holds step {manifest['step']}")
        if self._names_other_run(manifest):
            raise UserError(
                f"{folder} belongs to another run than the run.json beside it, so it is not used. Move it out of "
                "this run. If run.json is the wrong one, remove that file: the checkpoint has a copy of its own."
            )
        entries = manifest["files"].items()
        _verify_in_parallel(_verify_size, {folder / name: entry["bytes"] for name, entry in entries})
        if thorough:
            _verify_checksums({folder / name: entry["sha256"] for name, entry in entries}, shared)
        pieces = {}
        for name, stored_pieces in manifest["tensors"].items():
            pieces[name] = [TensorPiece(*piece) for piece in stored_pieces]
        file_checksums = {name: entry["sha256"] for name, entry in entries}
        return Checkpoint(step, manifest["sha256"], TensorFiles(folder, pieces), file_checksums)


def _read_manifest(path: Path) -> dict[str, Any]:
    """Read a manifest, and check its own checksum and its format."""
    try:
        manifest = files.read_json(path)
    except (FileNotFoundError, NotADirectoryError, UserError):
        raise _DamagedCheckpoint(f"{MANIFEST} is missing or truncated") from None
    if manifest.get("sha256") != _checksum(manifest):
        raise _DamagedCheckpoint(f"{MANIFEST} does not match its checksum")
    files.check_format(manifest, path, FORMAT)
    return manifest


def _checksum(manifest: dict[str, Any]) -> str:
    """Return the SHA-256 of everything in a manifest except its own checksum."""
    content = {key: value for key, value in manifest.items() if key != "sha256"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _remove(folder: Path) -> None:
    """Delete a folder if it exists. If it is a link to a checkpoint that was moved elsewhere, delete only the link."""
    if folder.is_symlink():
        folder.unlink()
    elif folder.exists():
        shutil.rmtree(folder)


def _verify_checksums(expected: dict[Path, str], shared: SharedCheck | None) -> None:
    """Read every file that the shared check did not confirm, so that one node's bad read cannot roll a run back."""
    confirmed: set[str] = set()
    if shared:
        confirmed = shared({str(path.absolute()): sha256 for path, sha256 in expected.items()})
    unconfirmed = {path: sha256 for path, sha256 in expected.items() if str(path.absolute()) not in confirmed}
    _verify_in_parallel(_verify_checksum, unconfirmed)


def _verify_in_parallel(verify: Callable[[Path, Any], None], expected: dict[Path, Any]) -> None:
    with ThreadPoolExecutor(READERS) as pool:
        list(pool.map(verify, expected.keys(), expected.values()))  # reading the results raises the first error


def _verify_size(path: Path, expected: int) -> None:
    try:
        size = path.stat().st_size
    except FileNotFoundError:
        raise _DamagedCheckpoint(f"{path.name} is missing") from None
    if size != expected:
        raise _DamagedCheckpoint(f"{path.name} has {size:,} bytes instead of {expected:,}")


def _verify_checksum(path: Path, expected: str) -> None:
    if files.sha256(path) != expected:
        raise _DamagedCheckpoint(f"{path.name} does not match its checksum")
