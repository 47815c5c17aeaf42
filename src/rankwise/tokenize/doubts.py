"""Telling the user where the input may not be read as they expect, before the work begins."""

from collections.abc import Sequence

from rankwise.core.console import log
from rankwise.data.chat import is_list_of_messages
from rankwise.data.documents import FilePiece, find_field
from rankwise.data.readers.base import BrokenRecord, normalize_name
from rankwise.data.readers.csv_layout import is_header
from rankwise.data.readers.input_file import (
    HEAD_BYTES,
    PROSE_SUFFIXES,
    READ_ERRORS,
    FileKind,
    InputFile,
    begins_like_json,
)
from rankwise.data.records import is_plain_text, open_reader
from rankwise.data.selection import list_names
from rankwise.data.tokenizer import Tokenizer
from rankwise.errors import UserError, ignore
from rankwise.tokenize.engine import encode_with_reference
from rankwise.tokenize.plan import TokenizePlan, make_renderer

SAMPLED_CHARS = 2**18


def warn_of_formats(sources: Sequence[InputFile], field: str) -> None:
    """Name the files whose format is a guess that may be wrong."""
    guessed = [source for source in sources if not source.given_format]
    plain = [source for source in guessed if is_plain_text(source, field)]
    names = [source.name for source in plain]
    # Plain text where records are expected is most often a script, a log, or a table without `field`.
    expects_records = normalize_name(field) != "text" or any(source.kind is not FileKind.TEXT for source in sources)
    if names and expects_records:
        log.warning(f"These files have no field {field!r}, and are read as plain text: {list_names(names, 3)}.")
        return

    look_alikes = [source.name for source in plain if _begins_like_records(source, field)]
    if look_alikes:
        log.warning(
            f"These files only begin like JSON or like a table, and are read as plain text: "
            f"{list_names(look_alikes, 3)}. If they hold records, name their --format."
        )
    plain_names = set(names)
    records = [each.name for each in guessed if each.suffix in PROSE_SUFFIXES and each.name not in plain_names]
    if records:
        log.info(
            f"These files hold records, of which only the field {field!r} is read: {list_names(records, 3)}. "
            "To read all of their text, add --format text."
        )


def _begins_like_records(source: InputFile, field: str) -> bool:
    with source.path.open("rb") as raw, ignore(*READ_ERRORS), source.open_text(raw) as file:
        opening = file.read(HEAD_BYTES).lstrip()
        return begins_like_json(opening) or is_header(opening.partition("\n")[0], field)
    return False


def warn_of_one_message(pieces: Sequence[FilePiece], field: str) -> None:
    """Warn of a field such as messages.0.content, which takes one message of each chat and leaves the others."""
    name, _, rest = field.partition(".")
    if not pieces or not rest:
        return
    with ignore(UserError), open_reader(pieces[0].source, field) as reader:
        record = next(iter(reader), None)
        if is_list_of_messages(find_field(record, name)):
            log.warning(
                f"--text-field {field} takes only one message of each chat. "
                f"To read the whole chats, give --text-field {name}."
            )


def warn_before_queue(plan: TokenizePlan, tokenizer: Tokenizer) -> None:
    """Try the first documents, so that the warnings about them do not end up only in the log of a task."""
    if not plan.parts:
        return
    renderer = make_renderer(plan.wanted, tokenizer)
    if renderer:
        tokenizer.recognize_markers()
    room = SAMPLED_CHARS
    with ignore(UserError):  # the job reports it, when it gets there
        for record in plan.documents(0, renderer).hashed():
            text = "" if isinstance(record, BrokenRecord) else record[0][:room]
            tokenizer.losses.check([text], encode_with_reference(tokenizer, [text])[0])
            room -= len(text) + 1
            if room <= 0:
                return
