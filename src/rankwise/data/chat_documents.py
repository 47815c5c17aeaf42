"""Turning records into chats. For tokenizing, a chat is a document whose text the chat template has written."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import orjson

from rankwise.data.chat import Unusable, clean_fields, is_list_of_messages
from rankwise.data.conversation import Conversation, conversations_in, is_chat
from rankwise.data.documents import MAX_WITHOUT_FIELD, Document, Documents, FilePiece, find_field
from rankwise.data.readers.base import BrokenRecord, Record, RecordReader, normalize_name
from rankwise.data.readers.input_file import FileKind
from rankwise.data.records import open_reader
from rankwise.data.rendering.masks import ChatRenderer


class ChatDocuments(Documents):
    """The chats of some files. A `text_field` other than "text" names the field that holds the messages."""

    def __init__(self, inputs: Sequence[FilePiece], text_field: str, renderer: ChatRenderer) -> None:
        super().__init__(inputs, text_field)
        self.only_field = None
        self.renderer = renderer

    def read(self, reader: RecordReader) -> Iterator[Document | BrokenRecord]:
        """Yield each chat, or an error for its record. The chats of one record share a hash, and so their side."""
        has_typed_columns = reader.source.kind in (FileKind.PARQUET, FileKind.ARROW)
        for record in reader:
            if isinstance(record, BrokenRecord):
                yield record
                continue
            try:
                fields = _without_nulls(record) if has_typed_columns else record
                yield from self._render(_with_messages(fields, self.text_field))
            except Unusable as error:
                yield BrokenRecord(f"{reader.source.name}, {reader.place()}: the chat {error}.")
            except RecursionError:
                yield reader.broken("is nested too deeply. Fix or remove it.")
            except UnicodeEncodeError as invalid:
                yield reader.invalid_text(invalid.object, invalid.start)

    def _render(self, record: Record) -> list[Document]:
        conversations = conversations_in(record)
        digest = _hash(conversations)
        texts = [self.renderer.render(conversation) for conversation in conversations]
        for text in texts:
            if text.has_typed_marker:  # if the tokenizer cannot write it as text, the message can still name the record
                self.renderer.style.markers.encode([text])
        return [(text, digest) for text in texts]


def starts_with_chats(pieces: Sequence[FilePiece], field: str, max_records: int = MAX_WITHOUT_FIELD) -> bool:
    """Decide whether there is a chat among the first records."""
    for record in islice(_read_all(pieces, None), max_records):
        if _is_default(field):
            if is_chat(record):
                return True
        elif is_list_of_messages(find_field(record, field)):
            return True
    return False


def starts_with_text(pieces: Sequence[FilePiece], field: str) -> bool:
    """Decide whether one of the first records has a text in `field`."""
    for record in islice(_read_all(pieces, field), MAX_WITHOUT_FIELD):
        text = find_field(record, field)
        if isinstance(text, str | bytes) and text:
            return True
    return False


def _read_all(pieces: Sequence[FilePiece], field: str | None) -> Iterator[Record]:
    """Yield the records of entire files, with an empty one for each that is broken."""
    for piece in pieces:
        with open_reader(piece.source, field) as reader:
            for record in reader:
                yield {} if isinstance(record, BrokenRecord) else record


def _is_default(field: str) -> bool:
    return normalize_name(field) == "text"


def _with_messages(record: Record, field: str) -> Record:
    """Move the messages of the field that the user has named to where they are looked for."""
    if _is_default(field):
        return record
    messages = find_field(record, field)
    if not isinstance(messages, list | str) or not messages:
        raise Unusable(f"has no messages in {field!r}. Fix the record, or give another --text-field")
    return clean_fields(record) | {"messages": messages}


def _without_nulls(value: Any) -> Any:
    """Drop the nulls with which Parquet fills the keys that only other records have, as in a tool's arguments."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value


def _hash(conversations: list[Conversation]) -> bytes:
    """Hash what the chats say, so that neither their record's shape nor the template changes the validation split."""
    content = [tuple(conversation) for conversation in conversations]
    try:
        return hashlib.sha256(orjson.dumps(content, default=str)).digest()
    except TypeError:  # a huge number, or an invalid character, for which `encode` raises
        return hashlib.sha256(json.dumps(content, ensure_ascii=False, default=str).encode()).digest()
