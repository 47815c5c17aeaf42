"""Writing files so that a kill at any moment leaves the old state or the new, and reading them back."""

import hashlib
import io
import json
import os
import re
import sys
import tomllib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import orjson

from rankwise.core import guard
from rankwise.core.text_files import detect_encoding
from rankwise.errors import UserError, ignore

MAX_DEPTH = 100  # of lists and tables inside each other; much deeper ones overflow Python's stack
TOO_DEEP = f"its values are nested more than {MAX_DEPTH} levels deep"
DEEP_TOML_KEY = re.compile(rf"""^[ \t\[]*(?:[\w"'-]+[ \t]*\.[ \t]*){{{MAX_DEPTH}}}""", re.MULTILINE)
MIN_PIECE_BYTES = 1024  # of a sample: two of the longest readings, so that it holds a whole one


def sync(path: Path) -> None:
    """Force a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_all(folder: Path) -> None:
    """Force a folder to the disk, with all that is in it. Links are not followed."""
    for path in (*folder.rglob("*"), folder):
        if not path.is_symlink():
            sync(path)


def publish(partial: Path, final: Path) -> None:
    """Give a finished file or folder its real name. The files in a folder must be synced already."""
    sync(partial)
    partial.replace(final)
    sync(final.parent)


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Add the path to an OSError from the block. An error in writing, such as a full disk, does not name the file."""
    try:
        yield
    except OSError as error:
        error.filename = str(path)
        raise


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield a file to write, which takes the place of `path` once it is complete."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        publish(partial, path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        error.filename = str(path)
        raise


def write_atomic(path: Path, content: str | bytes) -> None:
    """Replace a file's content, so that a kill leaves either the old content or the new."""
    if isinstance(content, str):
        content = content.encode()
    with replacing(path) as file:
        file.write(content)


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_atomic(path, json.dumps(content, indent=2) + "\n")


def parse_nested(parse: Callable[[Any], Any], text: str | bytes) -> Any:
    """Parse JSON or TOML with this function. Raise ValueError if the result is nested too deeply to work with."""
    try:
        content = parse(text)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    if is_deeper(content, MAX_DEPTH):
        raise ValueError(TOO_DEEP)
    return content


def is_deeper(content: Any, levels: int) -> bool:
    """Tell whether a value has more than so many levels of lists and tables."""
    level = [content]
    for _ in range(levels + 1):
        tables = [value.values() for value in level if isinstance(value, dict)]
        lists = [value for value in level if isinstance(value, list)]
        level = [item for container in (*tables, *lists) for item in container]
        if not level:
            return False
    return True


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = parse_nested(json.loads, path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). Restore it from a copy.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} should hold a JSON object, not a {type(content).__name__}. Restore it from a copy.")
    return content


def read_toml(path: Path) -> dict[str, Any]:
    """Read a TOML file as editors save it. Raises ValueError.

    Comments are often in a legacy encoding, so such bytes pass, as surrogates; the caller refuses them in a value.
    """
    raw = path.read_bytes()
    text = io.TextIOWrapper(io.BytesIO(raw), detect_encoding(raw), "surrogateescape").read()
    if DEEP_TOML_KEY.search(text):  # tomllib's memory grows with the square of a key's length
        raise ValueError(TOO_DEEP)
    return parse_nested(tomllib.loads, text)


def check_format(manifest: dict[str, Any], path: Path, newest: int) -> None:
    """Refuse a manifest that has no format number, or one later than `newest`."""
    found = manifest.get("format")
    if not isinstance(found, int):
        raise UserError(f"{path} has no format number, so rankwise did not write it. Check the path.")
    if found > newest:
        raise UserError(f"{path} has format {found}, and this rankwise reads up to {newest}. Upgrade rankwise.")


def read_manifest(path: Path, newest: int) -> dict[str, Any]:
    """Read a JSON file of ours, and refuse one whose format is later than `newest`."""
    content = read_json(path)
    check_format(content, path, newest)
    return content


def append_jsonl(path: Path, *records: dict[str, Any], synced: bool = False) -> None:
    """Add a line for each. NaN and infinity are written as null, so every line is strict JSON."""
    lines = b"".join(orjson.dumps(record) + b"\n" for record in records)
    with naming(path), path.open("ab+") as file:
        guard.check(path)  # again, in case the folder was replaced between the guard's check and the opening
        size = file.tell()
        torn = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
        if torn:  # a kill cut the last line short
            lines = b"\n" + lines
        file.write(lines)
        if synced:
            file.flush()
            os.fsync(file.fileno())


def read_jsonl(path: Path, from_end: int = 0) -> Iterator[dict[str, Any]]:
    """Yield the complete records of a file, or of its last `from_end` bytes. The file may be absent, or torn."""
    with ignore(FileNotFoundError), path.open("rb") as file:
        start = os.fstat(file.fileno()).st_size - from_end - 1
        if from_end and start > 0:
            file.seek(start)
            file.readline()  # the rest of a line
        yield from _records(file)


def tail_jsonl(path: Path, size: int = 2**14) -> list[dict[str, Any]]:
    """Return the complete records within a file's last `size` bytes."""
    return list(read_jsonl(path, size))


def sample_jsonl(path: Path, size: int, pieces: int) -> Iterator[dict[str, Any]]:
    """Yield the records in about `size` bytes of a file: all of a small file, or else evenly spaced pieces."""
    with ignore(FileNotFoundError), path.open("rb", buffering=0) as file:
        length = file.seek(0, os.SEEK_END)
        piece = max(size // pieces, MIN_PIECE_BYTES)
        count = max(2, size // piece)
        if length <= count * piece:
            yield from _records(os.pread(file.fileno(), length, 0).splitlines())
            return
        starts = [(length - piece) * number // (count - 1) for number in range(count)]
        if sys.platform == "linux":  # ask for all pieces at once, since a shared disk is slow to answer each
            for start in starts[1:]:
                os.posix_fadvise(file.fileno(), start, piece, os.POSIX_FADV_WILLNEED)
        for start in starts:
            lines = os.pread(file.fileno(), piece, start).splitlines()
            if start > 0:
                del lines[:1]  # the rest of a line
            yield from _records(lines)


def _records(lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    for line in lines:
        try:
            record = orjson.loads(line)
        except orjson.JSONDecodeError:
            continue
        if isinstance(record, dict):
            yield record


def read_tail(path: Path, size: int, *, start: int = 0) -> str:
    """Return the text in a log's last `size` bytes, but none from before `start`. A missing log is empty."""
    with ignore(OSError), path.open("rb") as file:
        file.seek(max(start, path.stat().st_size - size))
        return file.read(size).decode(errors="replace")
    return ""


class LogFollower:
    """Reads the lines that another process adds to a log."""

    def __init__(self, path: Path, *, from_end: bool = False) -> None:
        self._path = path
        self._position = path.stat().st_size if from_end and path.exists() else 0

    def read_new(self) -> str:
        """Return the complete lines that were added since the last call."""
        with ignore(OSError), self._path.open("rb") as file:
            file.seek(self._position)
            lines, newline, _ = file.read().rpartition(b"\n")
            self._position += len(lines + newline)
            return (lines + newline).decode(errors="replace")
        return ""


def check_page(path: Path, flag: str) -> None:
    """Refuse a path for a page that would overwrite something other than a page."""
    if path.exists() and (path.is_dir() or path.suffix.lower() not in (".html", ".htm")):
        raise UserError(f"{flag} {path} exists and is not a page. Give a name that ends in .html.")


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def explain(error: OSError) -> str:
    """Write an error of the operating system as `path: reason`."""
    if error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    return str(error)


def user_path(path: str | Path) -> Path:
    """Turn a path that a user gave into a Path, with ~ expanded."""
    if path == "":  # often an unset shell variable; Path would take it for the working directory
        raise UserError("A path is empty. Give the name of a file or folder.")
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's own raises on a name such as ~notes.txt)
