"""Identifying an input file: its format, its compression and its encoding. Contents count for more than the name."""

import io
import json
import re
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import partial
from itertools import filterfalse
from pathlib import Path
from typing import IO, Any, BinaryIO, Literal, get_args

import orjson

from rankwise.core.terminal import escape_line
from rankwise.core.text_files import detect_compression, detect_encoding, open_decompressed
from rankwise.errors import UserError, ignore


class FileKind(StrEnum):
    JSON_LINES = "jsonl"
    JSON = "json"
    CSV = "csv"
    PARQUET = "parquet"
    ARROW = "arrow"
    TEXT = "text"


# The values of --format. In an "unquoted" table, a quotation mark is an ordinary character.
InputFormat = Literal["text", "jsonl", "json", "csv", "tsv", "unquoted"]

MAX_RECORD = 32 * 2**20  # bytes or characters; War and Peace has a tenth of that
HEAD_BYTES = 4096  # how much of a file is read to identify it
PROSE_SAMPLE_CHARS = 2**16
KIND_OF_SUFFIX = {
    ".jsonl": FileKind.JSON_LINES,
    ".ndjson": FileKind.JSON_LINES,
    ".json": FileKind.JSON,
    ".csv": FileKind.CSV,
    ".tsv": FileKind.CSV,
    ".parquet": FileKind.PARQUET,
    ".arrow": FileKind.ARROW,
    ".feather": FileKind.ARROW,
}
PROSE_SUFFIXES = (".txt", ".text", ".md", ".markdown", ".rst")
COMPRESSION_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".xz", ".bz2")
ARROW_SIGNATURES = (b"ARROW1\0", b"\xff\xff\xff\xff")  # the file format and the stream format
NOT_TEXT_SIGNATURES = {
    "a zip archive or an Office file": rb"PK\x03\x04",
    "a tar archive": rb"(?s).{257}ustar[\0 ]",
    "a PDF": rb"%PDF-",
    "an image": rb"\x89PNG|\xff\xd8\xff|GIF8[79]a",
}
CONTROL_CHARACTER = re.compile(r"[\0-\x08\x0e-\x1f]")
JSON_STRING = r'"(?:[^"\\\n]|\\.)*"'
OBJECT_START = re.compile(rf"\{{\s*{JSON_STRING}\s*:")
ARRAY_START = re.compile(rf'\[\s*(?:\{{\s*"|{JSON_STRING}\s*(?:,\s*"|\]\s*\Z))')  # of objects or of strings
JSON_LINE_START = re.compile(r'\s*(\ufeff?\{\s*("|$)|[\]}],?\s*$|".*",?\s*$)|\s+".*":')
# Libraries that lack memory do not all raise MemoryError. Some raise the error that they have for damage.
NO_MEMORY = re.compile(r"bad_alloc|alloc\w* (of size \d+ )?(error|failed)|(not enough|out of) memory|to allocate", re.I)
# Reading a cut-off or damaged file raises one of these. A failing disk raises OSError too: see `is_damage`.
READ_ERRORS = (EOFError, OSError, UnicodeError)


class NotText(UserError):
    """The file is of a kind that holds no documents. In a folder, such a file is skipped."""


@dataclass(frozen=True)
class InputFile:
    path: Path
    name: str  # for messages
    kind: FileKind = FileKind.TEXT
    is_compressed: bool = False
    encoding: str = "utf-8"
    has_byte_lines: bool = False  # it is UTF-8 and its lines end in \n, so they can be found without decoding
    is_quiet: bool = False  # its reader gives no warnings
    given_format: InputFormat | None = None

    @property
    def suffix(self) -> str:
        return suffix_of(self.name)

    @property
    def kind_by_name(self) -> FileKind | None:
        return KIND_OF_SUFFIX.get(self.suffix)

    @property
    def format_advice(self) -> str:
        """The end of a message about a record, if only the file's beginning says that it has records."""
        if self.given_format or self.kind_by_name or self.kind in (FileKind.PARQUET, FileKind.ARROW):
            return ""
        return " If the file is plain text, add --format text."

    @property
    def is_utf8(self) -> bool:
        return self.encoding in ("utf-8", "utf-8-sig")

    def quietly(self) -> "InputFile":
        """Return the file for a first look at it. Only the real reading gives warnings, so that each comes once."""
        return replace(self, is_quiet=True)

    def open_text(self, raw: BinaryIO) -> IO[str]:
        """Decompress and decode the open file, and leave its line ends as they are.

        An invalid byte becomes a surrogate character, so that a message can say where it is.
        """
        errors = "surrogateescape" if self.is_utf8 else "surrogatepass"
        return io.TextIOWrapper(open_decompressed(raw), self.encoding, errors, newline="")


def check_format(given_format: str | None) -> None:
    """Refuse an unknown value of --format."""
    if given_format not in (None, *get_args(InputFormat)):
        raise UserError(f"--format {given_format} should be one of {', '.join(get_args(InputFormat))}.")


def suffix_of(name: str) -> str:
    """Return the suffix in lower case, without that of the compression: ".csv" for "A.CSV.gz"."""
    path = Path(name.lower())
    if path.suffix in COMPRESSION_SUFFIXES:
        path = path.with_suffix("")
    return path.suffix


def identify(path: Path, name: str | None = None, given_format: InputFormat | None = None) -> InputFile:
    """Work out how to read a file, or refuse it. Messages call it `name`, by default its path.

    `given_format` applies only to text. Parquet and Arrow cannot be mistaken.
    """
    _check_is_file(path)
    source = InputFile(path, escape_line(name or str(path)), given_format=given_format)
    with path.open("rb") as raw:
        head = raw.read(HEAD_BYTES)
    # Four letters alone may begin a text, so Parquet also needs its next byte or its suffix.
    if head.startswith(b"PAR1\x15") or (head.startswith(b"PAR1") and source.suffix == ".parquet"):
        return replace(source, kind=FileKind.PARQUET)
    if head.startswith(ARROW_SIGNATURES):
        return replace(source, kind=FileKind.ARROW)

    if detect_compression(head):
        source = replace(source, is_compressed=True)
        head = _read_decompressed_head(path)
    source = replace(source, encoding=detect_encoding(head))
    _check_is_text(source, head)
    if given_format:
        return _with_given_kind(source)
    return _identify_text(source, head)


def is_damage(error: Exception) -> bool:
    """Tell damaged data from a failure of the disk, the network or the memory, which --skip-bad must never skip.

    Raises MemoryError if the error means that.
    """
    if isinstance(error, MemoryError) or NO_MEMORY.search(str(error)):
        raise MemoryError(str(error)) from error
    return getattr(error, "errno", None) is None


def parse_json(line: str | bytes) -> Any:
    """Parse one line of JSON. Raises ValueError."""
    try:
        return orjson.loads(line)
    except orjson.JSONDecodeError:
        # Python's own json writes NaN, which orjson refuses. And files joined by `cat` have byte-order marks inside.
        text = line if isinstance(line, str) else line.decode(errors="surrogateescape")
    try:
        return json.loads(text.removeprefix("\ufeff"))
    except RecursionError:
        raise ValueError("nested too deeply") from None


def _check_is_file(path: Path) -> None:
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name the files in it, as in {path}/*.jsonl.")
    if not path.exists():
        raise UserError(f"There is no file {path}. Check the path.")
    if not path.is_file():
        raise UserError(f"{path} is a pipe or a device, but it must be read more than once. Save it as a file first.")


def _read_decompressed_head(path: Path) -> bytes:
    """Return the first bytes of a compressed file. If it is damaged, its reader reports that later, with the line."""
    head = b""
    with ignore(*READ_ERRORS), open_decompressed(path) as file:
        while len(head) < HEAD_BYTES:  # line by line, to keep the lines before the damage
            line = file.readline(HEAD_BYTES - len(head))
            if not line:
                break
            head += line
    return head


def _check_is_text(source: InputFile, head: bytes) -> None:
    """Refuse a file that is not text. It is known by now to be neither Parquet nor Arrow."""
    if head.startswith(b"version https://git-lfs") and source.kind_by_name is not FileKind.PARQUET:
        raise UserError(f"{source.name} is a Git LFS pointer, not the data. Run `git lfs pull` in its repository.")
    way_out = "Decompress it first" if source.is_compressed else "Download it again"
    if source.kind_by_name is FileKind.PARQUET:
        raise UserError(f"{source.name} is not a Parquet file: it begins with {head[:40]!r}. {way_out}.")
    if source.kind_by_name is FileKind.ARROW:
        raise UserError(f"{source.name} is not an Arrow file: it begins with {head[:40]!r}. {way_out}.")

    for description, signature in NOT_TEXT_SIGNATURES.items():
        if re.match(signature, head):
            raise NotText(f"{source.name} is {description}. Extract its text as JSON Lines, CSV or plain text.")
    if _is_binary(head, source.encoding):
        message = f"{source.name} is binary, or UTF-16 without a byte-order mark. Save it as UTF-8 text."
        if source.kind_by_name:  # a file that is named like data must stop the job, also in a folder
            raise UserError(message)
        raise NotText(message)


def _is_binary(head: bytes, encoding: str) -> bool:
    """Decide whether a file has too many control characters and invalid bytes to be text."""
    if encoding in ("utf-16", "utf-32"):  # it has their byte-order mark
        return False
    text = head.decode(encoding, "replace")
    controls = len(CONTROL_CHARACTER.findall(text))
    if encoding in ("utf-16-le", "utf-16-be"):  # only a guess, which would also fit a file of small 16-bit numbers
        return controls > 0
    if OBJECT_START.match(text.lstrip("\ufeff \t\r\n")):  # any damage further on is reported as a broken record
        return False
    tolerated = max(2, len(head) // 50)
    is_noise = controls > tolerated and text.count("\ufffd") > len(head) // 10
    return is_noise or head.count(0) > tolerated


def _with_given_kind(source: InputFile) -> InputFile:
    if source.given_format == "text":
        return source
    if source.given_format == "json":
        return replace(source, kind=FileKind.JSON)
    if source.given_format == "jsonl":
        first_line, _ = _read_first_line(source)
        return _with_json_kind(source, FileKind.JSON_LINES, first_line)
    return replace(source, kind=FileKind.CSV)


def _identify_text(source: InputFile, head: bytes) -> InputFile:
    """Fill in the kind of a text file."""
    named = source.kind_by_name
    opening = head.decode(source.encoding, "replace").lstrip()
    if source.suffix in PROSE_SUFFIXES and not _continues_as_json(source, opening):
        return source
    if _begins_with_array(opening, named):
        return replace(source, kind=FileKind.JSON)
    if named not in (FileKind.JSON, FileKind.JSON_LINES) and not OBJECT_START.match(opening):
        return replace(source, kind=named or FileKind.TEXT)

    first_line, following = _read_first_line(source)
    return _with_json_kind(source, _kind_of_json(first_line, following, named), first_line)


def _with_json_kind(source: InputFile, kind: FileKind, first_line: str) -> InputFile:
    has_byte_lines = kind is FileKind.JSON_LINES and source.is_utf8 and not first_line.endswith("\r")
    return replace(source, kind=kind, has_byte_lines=has_byte_lines)


def begins_like_json(opening: str) -> bool:
    """Decide whether a text begins like a JSON object, or like an array of records."""
    return bool(OBJECT_START.match(opening) or ARRAY_START.match(opening))


def _continues_as_json(source: InputFile, opening: str) -> bool:
    """Tell JSON in a file such as a.txt from prose that begins with an example of JSON, or with front matter."""
    if not begins_like_json(opening):
        return False
    text = ""
    with source.path.open("rb") as raw, ignore(*READ_ERRORS), source.open_text(raw) as file:
        text = file.read(PROSE_SAMPLE_CHARS).strip()
    try:
        _, end = json.JSONDecoder().raw_decode(text)
    except json.JSONDecodeError as error:
        if len(text) > PROSE_SAMPLE_CHARS // 2 and (error.msg.startswith("Unterm") or len(text) - error.pos < 16):
            return True  # the sample ends within the value
        end = error.pos
    except (ValueError, RecursionError):
        return True
    lines = [line for line in re.split("[\r\n]+", text[end:]) if line.strip()]
    # Within an indented value, each line begins with white space or closes the value.
    like_json = [line for line in lines if JSON_LINE_START.match(line)]
    return not lines or len(like_json) > len(lines) / 2


def _begins_with_array(opening: str, named: FileKind | None) -> bool:
    if named is FileKind.JSON:
        return opening.startswith("[")
    if named and opening.startswith("[]"):
        return True
    return bool(ARRAY_START.match(opening))


def _read_first_line(source: InputFile) -> tuple[str, str]:
    """Return the first line that is not blank, and the beginning of the text after it."""
    first_line = ""
    following = ""
    with source.path.open("rb") as raw, ignore(*READ_ERRORS), source.open_text(raw) as file:
        first_line = next(filterfalse(str.isspace, iter(partial(file.readline, MAX_RECORD), "")), "")
        following = _read_after_space(file)
    return first_line, following


def _read_after_space(file: IO[str]) -> str:
    """Return the beginning of the text after any white space."""
    for block in iter(partial(file.read, HEAD_BYTES), ""):
        if not block.isspace():
            return block.strip()
    return ""


def _kind_of_json(first_line: str, following: str, named: FileKind | None) -> FileKind:
    """Decide whether a file that begins like a JSON object is JSON Lines, other JSON, or prose."""
    try:
        record = parse_json(first_line)
    except ValueError:
        return _kind_by_incomplete_line(first_line, following, named)
    if named is FileKind.JSON_LINES or following or not isinstance(record, dict):
        return FileKind.JSON_LINES
    # The file is a single object on a single line. It may be a table, or {"data": [...]}.
    if all(isinstance(value, dict | list) for value in record.values()) or all(map(str.isdecimal, record)):
        return FileKind.JSON
    has_list = any(isinstance(value, list) for value in record.values())
    if has_list and "text" not in record:
        return FileKind.JSON
    return FileKind.JSON_LINES


def _kind_by_incomplete_line(first_line: str, following: str, named: FileKind | None) -> FileKind:
    """Choose the kind of a file whose first line is not a complete JSON value."""
    if first_line.strip() == "{":
        return FileKind.JSON
    if named is FileKind.JSON_LINES:
        return FileKind.JSON_LINES
    if len(first_line) == MAX_RECORD:  # a large value on one line
        return FileKind.JSON
    if named is None and not OBJECT_START.match(following):  # prose that happens to begin like JSON
        return FileKind.TEXT
    if first_line.rstrip().endswith(("{", "[", ",")):
        return FileKind.JSON
    return FileKind.JSON_LINES
