"""An input file: what it holds, how it is packed and encoded, and opening it. Contents count for more than names."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, Any, Literal

import orjson
import zstandard

from rankwise.errors import UserError, ignore

Kind = Literal["jsonl", "json", "csv", "parquet", "arrow", "text"]

MAX_RECORD = 32 * 2**20  # bytes or characters; War and Peace has a tenth of that
HEAD_BYTES = 4096
SUFFIXES: dict[str, Kind] = {
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    ".json": "json",
    ".parquet": "parquet",
}
PACKED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".xz", ".bz2")
PACKINGS = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # pzstd begins with a frame that is to be skipped
    "xz": rb"\xfd7zXZ",
    "bzip2": rb"BZh[1-9]1AY",
}
FOREIGN = {"zip archive or an Office file": rb"PK\x03\x04", "PDF": rb"%PDF-", "tar archive": rb"(?s).{257}ustar[\0 ]"}
BYTE_ORDER_MARKS = {  # UTF-32's first: it begins with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
CONTROL = re.compile(r"[\0-\x08\x0e-\x1f]")
OBJECT_START = re.compile(r'\{\s*"(?:[^"\\\n]|\\.)*"\s*:')
ARRAY_START = re.compile(r'\[\s*(?:\{\s*"|"(?:[^"\\\n]|\\.)*"\s*(?:,\s*"|\]\s*\Z))')
# What reading a cut or corrupt file raises. bz2 has nothing narrower than OSError: see `is_damage`.
DAMAGE = (EOFError, zlib.error, lzma.LZMAError, zstandard.ZstdError, UnicodeError, OSError)


class NotText(UserError):
    """A file of a kind that holds no documents for us."""


@dataclass(frozen=True)
class InputFile:
    path: Path
    name: str  # for messages
    kind: Kind = "text"
    packing: str | None = None
    encoding: str = "utf-8-sig"
    byte_lines: bool = False  # UTF-8 with \n, so that lines can be found without decoding

    @property
    def suffix(self) -> str:
        path = Path(self.name.lower())
        return (path.with_suffix("") if path.suffix in PACKED_SUFFIXES else path).suffix

    def unpacked(self, raw: IO[bytes]) -> IO[bytes]:
        return OPENERS[self.packing](raw) if self.packing else raw

    def decoded(self, raw: IO[bytes]) -> IO[str]:
        """Line ends are left alone, and an invalid byte becomes a surrogate, so that its place can be told."""
        errors = "surrogateescape" if self.encoding == "utf-8-sig" else "surrogatepass"
        return io.TextIOWrapper(self.unpacked(raw), self.encoding, errors, newline="")


class _Zstd(io.RawIOBase):
    """zstandard's own reader takes a file that was cut short for a whole one."""

    def __init__(self, raw: IO[bytes]) -> None:
        self._raw, self._ready, self._unused = raw, memoryview(b""), b""
        self._frames = zstandard.ZstdDecompressor(max_window_size=2**31)
        self._frame: Any = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._ready:
            # A little at a time, because there is no limit on what it unpacks to.
            packed, self._unused = self._unused or self._raw.read(4096), b""
            if not packed:
                if self._frame:
                    raise EOFError("the file ends inside a zstd frame")
                return 0
            self._frame = self._frame or self._frames.decompressobj()
            self._ready = memoryview(self._frame.decompress(packed))
            if self._frame.eof:
                self._frame, self._unused = None, self._frame.unused_data
        size = min(len(buffer), len(self._ready))
        buffer[:size], self._ready = self._ready[:size], self._ready[size:]
        return size


OPENERS: dict[str, Callable[[IO[bytes]], Any]] = {
    "gzip": gzip.open,
    "zstd": lambda raw: io.BufferedReader(_Zstd(raw), 2**18),
    "xz": lzma.open,
    "bzip2": bz2.open,
}


def is_damage(error: Exception) -> bool:
    """As against a failure of the disk or the network, which no flag may skip."""
    return getattr(error, "errno", None) is None


def identify(path: Path, name: str | None = None) -> InputFile:
    source = InputFile(path, name or str(path))
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name the files in it, as in {path}/*.jsonl.")
    if not path.exists():
        raise UserError(f"There is no file {path}. Check the path.")
    if not path.is_file():
        raise UserError(f"{path} is a pipe or a device, and is needed more than once. Save it as a file first.")
    head = _head(source)
    if head.startswith((b"PAR1\x15", b"ARROW1\0", b"\xff\xff\xff\xff")) or _is_named_parquet(source, head):
        return replace(source, kind="parquet" if head.startswith(b"PAR1") else "arrow")
    if packing := next((name for name, signature in PACKINGS.items() if re.match(signature, head)), None):
        source = replace(source, packing=packing)
        head = _head(source)
    if head.startswith(b"version https://git-lfs") and SUFFIXES.get(source.suffix) != "parquet":
        raise UserError(f"{source.name} is a Git LFS pointer, not the data. Run `git lfs pull` in its repository.")
    if (expected := SUFFIXES.get(source.suffix)) in ("parquet", "arrow"):
        article = "a Parquet" if expected == "parquet" else "an Arrow"
        way_out = f"Unpack it with {packing}" if packing else "Download it again"
        raise UserError(f"{source.name} is not {article} file: it begins {head[:40]!r}. {way_out}.")
    return _with_kind(replace(source, encoding=_encoding(source, head)), head)


def parse_json(line: str | bytes) -> Any:
    try:
        return orjson.loads(line)
    except orjson.JSONDecodeError:
        # Python's own json writes NaN, which orjson refuses; and files joined by `cat` carry byte-order marks inside.
        text = line if isinstance(line, str) else line.decode(errors="surrogateescape")
        try:
            return json.loads(text.removeprefix("\ufeff"))
        except RecursionError:
            raise ValueError("nested too deeply") from None


def _is_named_parquet(source: InputFile, head: bytes) -> bool:
    return head.startswith(b"PAR1") and source.suffix == ".parquet"


def _head(source: InputFile) -> bytes:
    head = b""
    with source.path.open("rb") as raw, ignore(*DAMAGE):  # the reader will report it, with its place
        file = source.unpacked(raw)
        while len(head) < HEAD_BYTES and (line := file.readline(HEAD_BYTES - len(head))):
            head += line
    return head


def _encoding(source: InputFile, head: bytes) -> str:
    for what, signature in FOREIGN.items():
        if re.match(signature, head):
            raise NotText(f"{source.name} is a {what}. Unpack it, or save it as JSON Lines, CSV or plain text.")
    for mark, encoding in BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    text = head.decode(errors="replace")
    if OBJECT_START.match(text.lstrip("\ufeff \t\r\n")):  # any damage further on is a broken record
        return "utf-8-sig"
    is_noise = text.count("\ufffd") > len(head) // 10 and len(CONTROL.findall(text)) > max(2, len(head) // 50)
    if is_noise or head.count(0) > max(2, len(head) // 50):
        for encoding, start in (("utf-16-le", 1), ("utf-16-be", 0)):
            if head[start::2].count(0) > len(head) // 4 and _is_prose(head[: len(head) // 2 * 2], encoding):
                return encoding
        refusal = UserError if source.suffix in SUFFIXES else NotText  # a folder's data files are never just left out
        raise refusal(f"{source.name} is binary, or UTF-16 without a byte-order mark. Save it as UTF-8 text.")
    if re.match(rb"\x89PNG|\xff\xd8\xff|GIF8[79]a", head):
        raise NotText(f"{source.name} is an image. Leave it out.")
    return "utf-8-sig"


def _is_prose(head: bytes, encoding: str) -> bool:
    return not CONTROL.search(head.decode(encoding, "replace"))


def _with_kind(source: InputFile, head: bytes) -> InputFile:
    named = SUFFIXES.get(source.suffix)
    opening = head.decode(source.encoding, "replace").lstrip()
    if ARRAY_START.match(opening) or (named == "json" and opening.startswith("[")) or (named and opening[:2] == "[]"):
        return replace(source, kind="json")
    if named not in ("json", "jsonl") and not OBJECT_START.match(opening):
        return replace(source, kind=named or "text")

    first = following = ""
    with source.path.open("rb") as raw, ignore(*DAMAGE), source.decoded(raw) as file:
        first = next((line for line in iter(partial(file.readline, MAX_RECORD), "") if not line.isspace()), "")
        following = file.read(HEAD_BYTES).strip()
    try:
        record = parse_json(first)
        wrapper = isinstance(record, dict) and any(isinstance(value, list) for value in record.values())
        is_one_value = named != "jsonl" and not following and wrapper and "text" not in record
    except ValueError:
        if named is None and len(first) < MAX_RECORD and first.strip() != "{" and not OBJECT_START.match(following):
            return source  # prose that happens to begin like JSON
        spread = first.strip() == "{" or (named != "jsonl" and first.rstrip().endswith(("{", "[", ",")))
        is_one_value = spread or (named != "jsonl" and len(first) == MAX_RECORD)
    byte_lines = source.encoding == "utf-8-sig" and not first.endswith("\r")
    return replace(source, kind="json") if is_one_value else replace(source, kind="jsonl", byte_lines=byte_lines)
