"""Turning the inputs that the user names into a list of files, in an order that is the same on every machine."""

import glob
import re
import shutil
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from rankwise.core import files, hub
from rankwise.core.console import log
from rankwise.data.readers.input_file import InputFile, NotText, identify
from rankwise.errors import UserError, ignore

STDIN = "-"
STREAM_COPY_PREFIX = "stream-"
HIDDEN_PREFIXES = (".", "__MACOSX")
OFFICE_LOCK_PREFIX = "~$"
# Files that lie beside the data in a folder and only describe it.
METADATA_NAME = re.compile(
    r"(readme|licen[cs]e|copying)(\.\w+)?|(dataset_infos?|dataset_dict|state)\.json|_success|_(common_)?metadata"
    r"|thumbs\.db|desktop\.ini|.*\.(crc|md5|sha256|lock)",
    re.IGNORECASE,
)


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


def find_sources(names: Sequence[str], out: Path, stream_folder: Path) -> list[InputFile]:
    """Return the files to read, downloading those on the hub and copying each stream into `stream_folder`.

    A folder or a glob never supplies a file that is inside `out`.
    """
    if not names:
        raise UserError("No input was given. Name files, folders, globs or hf://datasets/..., or - for standard input.")
    sources: list[InputFile] = []
    for number, name in enumerate(names):
        if name.startswith("hf://"):
            sources += [identify(path, url) for url, path in hub.fetch_dataset(name, _has_data_name)]
        elif re.match(r"\w+://", name):
            raise UserError(f"{name} is a URL, but rankwise only downloads hf://datasets/... Download the file first.")
        elif is_stream(name):
            sources.append(_copy_stream(name, stream_folder / f"{STREAM_COPY_PREFIX}{number}"))
        elif files.user_path(name).is_file():
            sources.append(identify(files.user_path(name)))
        else:
            sources += _find_in_folder_or_glob(name, out.resolve())
    _warn_of_repeats(sources)
    return sources


def list_names(names: Sequence[str], limit: int) -> str:
    """List the first names for a message, as in "a, b and 3 more"."""
    listed = ", ".join(names[:limit])
    if len(names) > limit:
        listed += f" and {len(names) - limit:,} more"
    return listed


def _existing_part(path: Path) -> Path:
    """Return the longest beginning of the path that exists."""
    while not path.exists():
        path = path.parent
    return path


def _has_data_name(name: str) -> bool:
    if name.startswith((*HIDDEN_PREFIXES, OFFICE_LOCK_PREFIX)):
        return False
    return not METADATA_NAME.fullmatch(name)


def _warn_of_repeats(sources: list[InputFile]) -> None:
    counts = Counter(source.path.absolute() for source in sources)
    repeated = [path for path, count in counts.items() if count > 1]
    if repeated:
        log.warning(f"{repeated[0]} is named more than once, so its documents are repeated.")


def _find_in_folder_or_glob(name: str, out: Path) -> list[InputFile]:
    """Return the files that hold text, and tell the user which ones were skipped."""
    matches = _expand_outside(name, out)
    # A glob that matches only metadata, such as **/README.md, asks for exactly those files.
    asked_for: set[Path] = set()
    if not any(_has_data_name(match.name) for match in matches):
        asked_for = set(matches)
    paths: list[Path] = []
    for match in matches:
        paths += _walk(match, out)

    sources = []
    skipped = []
    for path in dict.fromkeys(paths):  # without repeats, because ** matches both a folder and its files
        source = None
        if path in asked_for or _has_data_name(path.name):
            with ignore(NotText):
                source = identify(path)
        if source:
            sources.append(source)
        else:
            skipped.append(repr(path.name))
    if skipped:
        log.info(f"These files in {name} are not text or not data, and are skipped: {list_names(skipped, 5)}.")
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


def _walk(path: Path, out: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield the files at or below `path`, sorted by name, without hidden ones and without the folder `out`."""
    if not path.is_dir():
        yield path
        return
    real_path = path.resolve()
    if real_path == out or real_path in ancestors:  # a symbolic link may lead back up
        return
    for child in sorted(path.iterdir(), key=lambda child: child.name):
        if not child.name.startswith(HIDDEN_PREFIXES):
            yield from _walk(child, out, ancestors | {real_path})


def _copy_stream(name: str, copy: Path) -> InputFile:
    """Save a stream as a file, because planning, tokenizing and resuming each read the input.

    The copy need not be written atomically, since every attempt makes its own.
    """
    if name == STDIN and (sys.stdin is None or sys.stdin.isatty()):
        raise UserError("The input - is standard input, but nothing is piped into it. Pipe text in, or name a file.")
    copy.parent.mkdir(exist_ok=True)
    if name == STDIN:
        with copy.open("wb") as file:
            shutil.copyfileobj(sys.stdin.buffer, file, 2**20)
        return identify(copy, "standard input")
    with Path(name).open("rb") as stream, copy.open("wb") as file:
        shutil.copyfileobj(stream, file, 2**20)
    return identify(copy, name)
