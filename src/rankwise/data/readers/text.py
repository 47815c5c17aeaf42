"""Reading plain text, exactly as it is written."""

from collections.abc import Iterator

from rankwise.data.readers.base import BrokenRecord, Record, RecordReader, describe_invalid_text

MAX_SINGLE_DOCUMENT_CHARS = 4 * 2**20  # a file up to this long, as any novel is, becomes one document
MAX_PIECE_CHARS = 64 * 2**10  # a longer file is a collection, and is cut into documents of at most this length


class PlainTextReader(RecordReader):
    def read(self) -> Iterator[Record | BrokenRecord]:
        self._file = self.source.open_text(self.raw)
        text = self._file.read(MAX_SINGLE_DOCUMENT_CHARS + 1)
        limit = MAX_SINGLE_DOCUMENT_CHARS
        if len(text) > limit:
            limit = MAX_PIECE_CHARS

        line = 1
        while text:
            cut = len(text)
            if cut > limit:
                cut = last_break(text, limit)
            document = text[:cut]
            text = text[cut:]
            self.number = line
            yield self._to_record(document)
            line += document.count("\n")
            if len(text) <= limit:
                self.number = line - 1  # if the next read fails, the message names the line after this one
                text += self._file.read(limit + 1)

    def _to_record(self, document: str) -> Record | BrokenRecord:
        try:
            document.encode()
        except UnicodeEncodeError as error:
            self.number += document.count("\n", 0, error.start)
            return BrokenRecord(f"{self.source.name}, {self.place()} {describe_invalid_text(document, error.start)}")
        return {self.field or "text": document}


def last_break(text: str, limit: int) -> int:
    """Choose where to cut `text`, at or before `limit`: after a nearby paragraph, else a line, else a word."""
    for separator in ("\n\n", "\r\n\r\n", "\n", " "):
        found = text.rfind(separator, limit // 2, limit)
        if found >= 0:
            return found + len(separator)
    return limit
