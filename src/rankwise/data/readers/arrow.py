"""Parquet and Arrow. Only the column with the text is read, and Parquet can be entered at any row group."""

import os
from abc import abstractmethod
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from rankwise.data.readers.base import Broken, Reader, Record, plain_name
from rankwise.data.readers.input_file import is_damage
from rankwise.errors import first_line

BATCH_BYTES = 2**21


class _Columnar(Reader):
    unit = "row"

    def read(self) -> Iterator[Record | Broken]:
        try:
            for batch in self.batches():
                for record in self._rows(batch):
                    self.number += 1
                    yield record or self.broken("is damaged, or not valid UTF-8 text. Mend or remove it.")
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            if not is_damage(error):
                raise
            yield Broken(
                f"{self.source.name} cannot be read as {type(self).__name__} from row {self.number + 1} on "
                f"({first_line(error)}). Copy or download it again."
            )

    @abstractmethod
    def batches(self) -> Iterator[Any]: ...

    def columns(self, names: list[str]) -> list[str]:
        """Those that the field may be in. If there is none, all, so that a message can list them."""
        wanted = {plain_name(self.field), plain_name(self.field.partition(".")[0])} if self.field else set()
        return [name for name in names if plain_name(name) in wanted] or names

    def _rows(self, batch: Any) -> list[Record | None]:
        try:
            batch.validate(full=True)  # or a damaged offset is read outside the buffer
            columns = [_values(column) for column in batch.columns]
        except (UnicodeError, pyarrow.ArrowInvalid, pyarrow.ArrowIndexError):
            rows = range(len(batch))
            return [None] if len(rows) == 1 else [self._rows(batch.slice(row, 1))[0] for row in rows]
        names = batch.schema.names
        return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]


class Parquet(_Columnar):
    _position = 0

    def batches(self) -> Iterator[Any]:
        # Given a name instead of an open file, pyarrow would take some for a URI.
        file = pyarrow.parquet.ParquetFile(self.raw, buffer_size=2**20, pre_buffer=False)
        size, columns = os.fstat(self.raw.fileno()).st_size, self.columns(file.schema_arrow.names)
        start, stop = self.span or (0, size)
        groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
        total = max(1, file.metadata.num_rows)
        firsts = accumulate((group.num_rows for group in groups), initial=0)
        for index, (group, first) in enumerate(zip(groups, firsts, strict=False)):
            if group.num_rows and start <= first * size // total < stop:  # as if all rows were equally long
                self.number = first
                rows = _rows_at_once(group.num_rows, group.total_byte_size)
                for batch in file.iter_batches(rows, [index], columns, use_threads=False):
                    self._position = self.number * size // total
                    yield batch

    def position(self) -> int:
        return self._position


class Arrow(_Columnar):
    """The file format, which is Feather's, and the stream format, in which Hugging Face's datasets saves."""

    def batches(self) -> Iterator[Any]:
        if os.pread(self.raw.fileno(), 6, 0) == b"ARROW1":
            file = pyarrow.ipc.open_file(self.raw)
            batches = map(file.get_batch, range(file.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(self.raw)
        for whole in batches:
            batch = whole.select(self.columns(whole.schema.names))
            batch.validate()
            rows = _rows_at_once(len(batch), batch.get_total_buffer_size())
            yield from (batch.slice(first, rows) for first in range(0, len(batch), rows))


def _rows_at_once(rows: int, size: int) -> int:
    return max(1, min(1024, rows * BATCH_BYTES // max(1, size)))


def _values(column: Any) -> list[Any]:
    return column.cast(_timeless(column.type)).to_pylist()


def _timeless(kind: Any) -> Any:
    """The type with strings for its times: Python has no nanoseconds, and no text is in such a field."""
    if pyarrow.types.is_struct(kind):
        return pyarrow.struct([field.with_type(_timeless(field.type)) for field in kind])
    if pyarrow.types.is_list(kind) or pyarrow.types.is_large_list(kind):
        make = pyarrow.list_ if pyarrow.types.is_list(kind) else pyarrow.large_list
        return make(kind.value_field.with_type(_timeless(kind.value_type)))
    return pyarrow.string() if pyarrow.types.is_temporal(kind) else kind
