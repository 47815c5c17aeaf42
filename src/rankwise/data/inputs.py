"""From what the user names to a list of files, in an order that is the same on every machine."""

import glob
import os
import re
import shutil
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path

from rankwise.core import files, hub
from rankwise.core.console import log
from rankwise.data.readers.input_file import InputFile, NotText, identify
from rankwise.errors import UserError

STDIN = "-"
# What lies beside the data in a folder and describes it.
NOT_DATA = re.compile(
    r"(readme|licen[cs]e|copying)(\.\w+)?|(dataset_infos?|dataset_dict|state)\.json|_success|_(common_)?metadata"
    r"|thumbs\.db|desktop\.ini|.*\.(crc|md5|sha256|lock)",
    re.IGNORECASE,
)


def expand(pattern: str | Path) -> list[Path]:
    """The path if it exists, or else its matches as a glob."""
    path = files.user_path(pattern)
    if path.exists():
        return [path]
    # Only the part that does not exist as written is a pattern, so brackets in a folder's name stay text.
    root = _root(path)
    matches = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    return [root / match for match in sorted(matches)]


def _root(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if each.exists())


def is_stream(name: str) -> bool:
    path = files.user_path(name)
    return name == STDIN or (path.exists() and not path.is_file() and not path.is_dir())


def find_sources(names: Sequence[str], out: Path, spool: Path) -> list[InputFile]:
    """A stream is copied into the folder `spool`. Nothing in `out` is taken from a folder or a glob."""
    if not names:
        raise UserError("No input was given. Name files, folders, globs or hf://datasets/..., or - for standard input.")
    sources: list[InputFile] = []
    for number, name in enumerate(names):
        if name.startswith("hf://"):
            sources += [identify(path, url) for url, path in hub.fetch_dataset(name, _is_data)]
        elif re.match(r"\w+://", name):
            raise UserError(f"{name} is an address, and only hf://datasets/... is fetched. Download it first.")
        elif is_stream(name):
            sources.append(_spooled(name, spool / f"stream-{number}"))
        elif files.user_path(name).is_file():
            sources.append(identify(files.user_path(name)))
        else:
            sources += _gathered(name, out.resolve())
    if twice := [path for path, count in Counter(source.path.absolute() for source in sources).items() if count > 1]:
        log.warning(f"{twice[0]} is named more than once, so its documents are repeated.")
    return sources


def _is_data(name: str) -> bool:
    return not name.startswith((".", "__MACOSX", "~$")) and not NOT_DATA.fullmatch(name)


def _gathered(name: str, out: Path) -> list[InputFile]:
    if not (matches := expand(name)):
        raise UserError(f"There is no file {name}. Check the path.")
    if not _root(files.user_path(name)).resolve().is_relative_to(out):  # the glob may reach into it from outside
        matches = [match for match in matches if not match.parent.resolve().is_relative_to(out)]
    sources, left_out = [], []
    asked_for = set() if any(_is_data(match.name) for match in matches) else set(matches)  # as by **/README.md
    walked = dict.fromkeys(file for match in matches for file in _walk(match, out))  # ** matches a folder and its files
    for path in walked:
        try:
            if path in asked_for or _is_data(path.name):
                sources.append(identify(path))
                continue
        except NotText:
            pass
        left_out.append(path.name)
    if left_out:
        more = f" and {len(left_out) - 5:,} more" if left_out[5:] else ""
        log.info(f"Left out of {name}, as not text or not data: {', '.join(map(repr, left_out[:5]))}{more}.")
    if not sources:
        raise UserError(f"There are no files with text in {name}. Check the path, and keep --out apart from it.")
    return sources


def _walk(path: Path, out: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    if not path.is_dir():
        yield path
    elif (real := path.resolve()) != out and real not in above:  # a link may lead back up
        for name in sorted(os.listdir(path)):  # noqa: PTH208
            if not name.startswith((".", "__MACOSX")):
                yield from _walk(path / name, out, above | {real})


def _spooled(name: str, copy: Path) -> InputFile:
    """A stream can be read only once, and planning, sharing out and resuming each need to read again.

    The copy is written in place: the next attempt makes its own.
    """
    if name == STDIN and (sys.stdin is None or sys.stdin.isatty()):
        raise UserError("The input - is standard input, and nothing is piped into it. Pipe text in, or name a file.")
    copy.parent.mkdir(exist_ok=True)
    with nullcontext(sys.stdin.buffer) if name == STDIN else Path(name).open("rb") as stream, copy.open("wb") as file:
        shutil.copyfileobj(stream, file, 2**20)
    return identify(copy, "standard input" if name == STDIN else name)
