"""Turning the inputs that the user names into a list of files, in an order that is the same on every machine."""

import glob
import re
import shutil
import sys
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path, PurePosixPath

from rankwise.core import files, hub
from rankwise.core.console import log
from rankwise.data.local_files import FileCounts, select_files
from rankwise.data.readers.input_file import InputFile, InputFormat, identify
from rankwise.data.selection import Selection, find_held_out, is_data_name, list_names
from rankwise.errors import UserError

__all__ = ["STREAM_COPY_PREFIX", "expand", "find_sources", "is_stream", "list_names"]

STDIN = "-"
STREAM_COPY_PREFIX = "stream-"


def expand(pattern: str | Path) -> list[Path]:
    """Return the path itself if it exists, and otherwise its matches as a glob."""
    path = files.user_path(pattern)
    if path.exists():
        return [path]
    # Only the part that does not exist as written is a pattern, so brackets in a folder's name stay ordinary text.
    root = _existing_part(path)
    matches = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    return [root / match for match in sorted(matches)]


def is_stream(name: str) -> bool:
    """Decide whether an input is standard input, a pipe or a device."""
    if name == STDIN:
        return True
    path = files.user_path(name)
    return path.exists() and not path.is_file() and not path.is_dir()


def find_sources(
    names: Sequence[str], out: Path, stream_folder: Path, given_format: InputFormat | None, earlier: FileCounts
) -> list[InputFile]:
    """Return the files to read, downloading those on the hub and copying each stream into `stream_folder`.

    A folder or a glob never supplies a file that is inside `out`. `earlier` has the files that `out` was started with.
    """
    if not names:
        raise UserError("No input was given. Name files, folders, globs or hf://datasets/..., or - for standard input.")
    sources: list[InputFile] = []
    for number, name in enumerate(names):
        if name.startswith("hf://"):
            downloads = hub.fetch_dataset(name, partial(_select_on_hub, name))
            sources += [identify(path, url, given_format) for url, path in downloads]
        elif re.match(r"\w+://", name):
            raise UserError(f"{name} is a URL, but rankwise only downloads hf://datasets/... Download the file first.")
        elif is_stream(name):
            copy = stream_folder / f"{STREAM_COPY_PREFIX}{number}"
            _copy_stream(name, copy)
            sources.append(identify(copy, "standard input" if name == STDIN else name, given_format))
        elif files.user_path(name).is_file():
            sources.append(identify(files.user_path(name), given_format=given_format))
        else:
            sources += _find_in_folder_or_glob(name, out.resolve(), given_format, earlier)
    _warn_of_repeats(sources)
    _warn_of_held_out(sources)
    return sources


def _existing_part(path: Path) -> Path:
    """Return the longest beginning of the path that exists."""
    while not path.exists():
        path = path.parent
    return path


def _select_on_hub(url: str, names: list[str]) -> list[str]:
    """Choose the files to download, and tell the user which ones are skipped."""
    selection = Selection(filter(is_data_name, map(PurePosixPath, names)))
    selection.keep_training_data([PurePosixPath()])
    selection.leave_out_compressed_copies()
    selection.report(url, prefix="hf://")
    return [str(name) for name in selection.names]


def _warn_of_repeats(sources: list[InputFile]) -> None:
    counts = Counter(source.path.resolve() for source in sources)
    repeated = [path for path, count in counts.items() if count > 1]
    if repeated:
        log.warning(f"{repeated[0]} is named more than once, so its documents are repeated.")


def _warn_of_held_out(sources: list[InputFile]) -> None:
    """Warn of test data that the user has named. It is easily done with a glob that the shell expands."""
    names = {PurePosixPath(source.path.absolute()): source.name for source in sources}
    held_out = [names[path] for path in find_held_out(list(names))]
    if held_out:
        log.warning(
            f"These files are named like test or validation data, but are read with the others: "
            f"{list_names(held_out, 3)}. Leave them out if the model must not train on them."
        )


def _find_in_folder_or_glob(
    name: str, out: Path, given_format: InputFormat | None, earlier: FileCounts
) -> list[InputFile]:
    """Return the files that hold text, and tell the user which ones were skipped."""
    matches = _expand_outside(name, out)
    sources = select_files(name, _existing_part(files.user_path(name)), matches, out, given_format, earlier)
    if not sources:
        raise UserError(f"There are no files with text in {name}. Check the path, and keep --out separate from it.")
    return sources


def _expand_outside(pattern: str, out: Path) -> list[Path]:
    """Return the pattern's matches. If it begins outside the folder `out`, leave out those inside."""
    matches = expand(pattern)
    if not matches:
        raise UserError(f"There is no file {pattern}. Check the path.")
    if _existing_part(files.user_path(pattern)).resolve().is_relative_to(out):
        return matches
    return [match for match in matches if not match.parent.resolve().is_relative_to(out)]


def _copy_stream(name: str, copy: Path) -> None:
    """Save a stream as a file, because planning, tokenizing and resuming each read the input.

    The copy need not be written atomically, since every attempt makes its own.
    """
    if name == STDIN and (sys.stdin is None or sys.stdin.isatty()):
        raise UserError("The input - is standard input, but nothing is piped into it. Pipe text in, or name a file.")
    copy.parent.mkdir(exist_ok=True)
    if name == STDIN:
        with copy.open("wb") as file:
            shutil.copyfileobj(sys.stdin.buffer, file, 2**20)
        return
    with Path(name).open("rb") as stream, copy.open("wb") as file:
        shutil.copyfileobj(stream, file, 2**20)
