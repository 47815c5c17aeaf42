"""The checkpoint format, and a run's folder of checkpoints.

`step-N/` holds one safetensors file a rank and `manifest.json`, which has each file's size and SHA-256 and says which
rows of which tensor lie in which file. Since every layout cuts tensors by rows, any number of ranks can read what any
other wrote, and nothing is pickled. A folder gets its name only when it is whole.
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
from rankwise.errors import UserError

FORMAT = 1
MANIFEST = "manifest.json"
READERS = 8  # threads of a process that read files to check them
# Takes checksums by absolute path, has them checked by several nodes, and returns the paths that were found whole.
SharedCheck = Callable[[dict[str, str]], set[str]]


class TensorPiece(NamedTuple):
    """Rows `start` to `stop` of a tensor, stored under the tensor's name in `file`."""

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
    step: int
    checksum: str
    tensors: TensorFiles


class Part(NamedTuple):
    """What one rank wrote."""

    file: str
    size: int
    sha256: str
    rows: dict[str, tuple[int, int]]


class _Damaged(Exception):
    pass


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def partial(self, step: int) -> Path:
        return self.folder / f".partial-{step}"

    def steps(self) -> list[int]:
        """Oldest first."""
        paths = self.folder.iterdir() if self.folder.exists() else ()  # glob would take unreadable for empty
        matches = (re.fullmatch(r"step-([1-9][0-9]*)", path.name) for path in paths)
        return sorted(int(match[1]) for match in matches if match)

    def newest(self, *, thorough: bool = True, shared: SharedCheck | None = None) -> Checkpoint | None:
        """The newest checkpoint whose checksums hold, or else just its sizes; None if the folder has none at all."""
        damage: list[str] = []
        for step in reversed(self.steps()):
            try:
                checkpoint = self._verified(step, thorough, shared)
            except _Damaged as error:
                damage.append(f"{self.path(step)} is damaged: {error}.")
                continue
            for text in damage:
                log.warning(f"{text} Skipping it for step {step}.")
            return checkpoint
        if damage:
            raise UserError(
                f"{' '.join(damage)} No whole checkpoint is left. "
                "Restore one from a copy, or give another --out to train again from step 0."
            )
        return None

    def at(self, step: int) -> Checkpoint:
        if step not in self.steps():
            raise UserError(f"{self.folder} has no checkpoint of step {step}. It has: {self.steps()}.")
        try:
            return self._verified(step)
        except _Damaged as error:
            raise UserError(f"{self.path(step)} is damaged: {error}. Choose another of {self.steps()}.") from None

    def was_undone(self, checkpoint: Checkpoint) -> bool:
        """Whether the run has been rolled back past it since it was read. One that was only pruned has a successor."""
        try:
            return self._verified(checkpoint.step, thorough=False).checksum != checkpoint.checksum
        except _Damaged:
            return max(self.steps(), default=0) <= checkpoint.step

    def commit(self, step: int, parts: list[Part]) -> None:
        """Turn the partial folder that all ranks have written and synced into a checkpoint."""
        pieces: dict[str, list[TensorPiece]] = {}
        for part in parts:
            (self.partial(step) / part.file).stat()  # raises if that rank wrote to a folder of its own node
            for name, rows in part.rows.items():
                pieces.setdefault(name, []).append(TensorPiece(part.file, *rows))
        manifest = {
            "format": FORMAT,
            "step": step,
            "files": {part.file: {"bytes": part.size, "sha256": part.sha256} for part in parts},
            "tensors": pieces,
        }
        files.write_atomic(self.partial(step) / MANIFEST, json.dumps(manifest | {"sha256": _checksum(manifest)}))
        files.publish(self.partial(step), self.path(step))

    def prune(self, keep: int) -> None:
        for step in self.steps()[:-keep]:
            # Renamed first, so that a kill cannot leave half a checkpoint under its real name.
            _remove(self.path(step).rename(self.partial(step)))

    def roll_back(self, step: int) -> None:
        """Make way for training on from `step`: drop unfinished saves, and set later (damaged) checkpoints aside."""
        for partial in self.folder.glob(".partial-*"):
            _remove(partial)
        for later in self.steps():
            if later > step:
                aside = self.folder / f"damaged-step-{later}"
                _remove(aside)
                self.path(later).rename(aside)

    def _verified(self, step: int, thorough: bool = True, shared: SharedCheck | None = None) -> Checkpoint:
        # Other read errors are not damage: a file server's bad minute must not roll a run back.
        folder = self.path(step)
        try:
            manifest = files.read_json(folder / MANIFEST)
        except (FileNotFoundError, NotADirectoryError, UserError):
            raise _Damaged(f"{MANIFEST} is missing or cut short") from None
        checksum = manifest.pop("sha256", None)
        if checksum != _checksum(manifest):
            raise _Damaged(f"{MANIFEST} does not match its checksum")
        files.check_format(manifest, folder / MANIFEST, FORMAT)
        if manifest["step"] != step:
            raise _Damaged(f"it holds step {manifest['step']}")
        _verify_each(_verify_size, {folder / name: facts["bytes"] for name, facts in manifest["files"].items()})
        if thorough:
            _verify_checksums({folder / name: facts["sha256"] for name, facts in manifest["files"].items()}, shared)
        pieces = {name: [TensorPiece(*piece) for piece in rows] for name, rows in manifest["tensors"].items()}
        return Checkpoint(step, checksum, TensorFiles(folder, pieces))


def _remove(folder: Path) -> None:
    """A checkpoint that was moved elsewhere and linked back loses only its link."""
    if folder.is_symlink():
        folder.unlink()
    elif folder.exists():
        shutil.rmtree(folder)


def _verify_checksums(expected: dict[Path, str], shared: SharedCheck | None) -> None:
    """Read every file that the shared check did not find whole, so that one node's bad read rolls no run back."""
    whole = shared({str(path.absolute()): sha256 for path, sha256 in expected.items()}) if shared else set()
    doubtful = {path: sha256 for path, sha256 in expected.items() if str(path.absolute()) not in whole}
    _verify_each(_verify_checksum, doubtful)


def _verify_each(verify: Callable[[Path, Any], None], expected: dict[Path, Any]) -> None:
    with ThreadPoolExecutor(READERS) as pool:
        list(pool.map(verify, expected.keys(), expected.values()))


def _verify_size(path: Path, expected: int) -> None:
    try:
        size = path.stat().st_size
    except FileNotFoundError:
        raise _Damaged(f"{path.name} is missing") from None
    if size != expected:
        raise _Damaged(f"{path.name} has {size:,} bytes instead of {expected:,}")


def _verify_checksum(path: Path, expected: str) -> None:
    if files.sha256(path) != expected:
        raise _Damaged(f"{path.name} does not match its checksum")


def _checksum(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
