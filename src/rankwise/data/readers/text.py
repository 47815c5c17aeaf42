"""Plain text, exactly as written."""

from collections.abc import Iterator

from rankwise.data.readers.base import Broken, Reader, Record

WHOLE_FILE_CHARS = 4 * 2**20  # a text file up to this long, which any novel is, makes one document
PIECE_CHARS = 64 * 2**10  # a longer one is a collection, and is cut into documents of at most this


class Plain(Reader):
    def read(self) -> Iterator[Record | Broken]:
        self._file = self.source.decoded(self.raw)
        text = self._file.read(WHOLE_FILE_CHARS + 1)
        limit = WHOLE_FILE_CHARS if len(text) <= WHOLE_FILE_CHARS else PIECE_CHARS
        line = 1
        while text:
            cut = len(text) if len(text) <= limit else last_break(text, limit)
            document, text = text[:cut], text[cut:]
            self.number = line
            try:
                document.encode()
            except UnicodeEncodeError as error:
                self.number += document.count("\n", 0, error.start)
                yield self.invalid(document, error.start)
            else:
                yield {self.field or "text": document}
            line += document.count("\n")
            if len(text) <= limit:
                self.number = line - 1
                text += self._file.read(limit + 1)


def last_break(text: str, limit: int) -> int:
    """Where to cut `text` at or before `limit`: after a paragraph if one ends nearby, else a line, else a word."""
    for separator in ("\n\n", "\r\n\r\n", "\n", " "):
        if (found := text.rfind(separator, limit // 2, limit)) >= 0:
            return found + len(separator)
    return limit
