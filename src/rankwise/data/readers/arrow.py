"""Reading Parquet and Arrow. Only the text's column is read, and Parquet can be read from any row group on."""

import os
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from rankwise.data.readers.base import BrokenRecord, Record, RecordReader, normalize_name
from rankwise.data.readers.input_file import is_damage
from rankwise.data.readers.parquet_pages import dictionary_bytes
from rankwise.errors import first_line

BATCH_BYTES = 2**21
MAX_BATCH_ROWS = 1024
MAX_UNPACKED_BYTES = 2**28  # of a batch, even if each of its rows is the longest text of a dictionary


class _ColumnarReader(RecordReader):
    unit = "row"
    format_name: str

    def read(self) -> Iterator[Record | BrokenRecord]:
        try:
            for batch in self.batches():
                for record in _to_records(batch):
                    self.number += 1
                    yield record or self.broken("is damaged, or is not valid UTF-8 text. Fix or remove it.")
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            if not is_damage(error):
                raise
            yield BrokenRecord(
                f"{self.source.name} cannot be read as {self.format_name} from row {self.number + 1} on "
                f"({first_line(error)}). Copy or download it again."
            )

    @abstractmethod
    def batches(self) -> Iterator[Any]:
        """Yield the rows as pyarrow record batches."""

    def select_columns(self, names: list[str]) -> list[str]:
        """Return the columns that the field may be in. If there is none, return all, for the message to list."""
        if not self.field:
            return names
        top_level = self.field.partition(".")[0]
        wanted = {normalize_name(self.field), normalize_name(top_level)}
        matches = [name for name in names if normalize_name(name) in wanted]
        return matches or names


class ParquetReader(_ColumnarReader):
    """A row's position in the file is estimated as if all rows were equally long."""

    format_name = "Parquet"
    _position = 0

    def batches(self) -> Iterator[Any]:
        # pyarrow gets the open file, because it would take some file names for a URI.
        file = pyarrow.parquet.ParquetFile(self.raw, buffer_size=2**20, pre_buffer=False)
        file_size = os.fstat(self.raw.fileno()).st_size
        columns = self.select_columns(file.schema_arrow.names)
        start, stop = self.span or (0, file_size)
        total_rows = max(1, file.metadata.num_rows)

        rows_before = 0
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            group_position = rows_before * file_size // total_rows
            if group.num_rows and start <= group_position < stop:
                self.number = rows_before
                batch_rows = _rows_per_batch(group.num_rows, group.total_byte_size, self._dictionaries(group, columns))
                for batch in file.iter_batches(batch_rows, [index], columns, use_threads=False):
                    self._position = self.number * file_size // total_rows
                    yield from _slices(batch)
            rows_before += group.num_rows

    def _dictionaries(self, group: Any, names: list[str]) -> int:
        """Return the size of the dictionaries that these columns have in a row group."""
        columns = map(group.column, range(group.num_columns))
        wanted = [column for column in columns if column.path_in_schema.startswith(tuple(names))]
        return sum(dictionary_bytes(self.raw, column) for column in wanted)

    def position(self) -> int:
        return self._position


class ArrowReader(_ColumnarReader):
    """Reads the file format, which is also Feather's, and the stream format, in which Hugging Face's datasets saves."""

    format_name = "Arrow"

    def batches(self) -> Iterator[Any]:
        if os.pread(self.raw.fileno(), 6, 0) == b"ARROW1":
            file = pyarrow.ipc.open_file(self.raw)
            stored_batches = map(file.get_batch, range(file.num_record_batches))
        else:
            stored_batches = pyarrow.ipc.open_stream(self.raw)
        for stored in stored_batches:
            batch = stored.select(self.select_columns(stored.schema.names))
            batch.validate()
            yield from _slices(batch)


def _slices(batch: Any) -> Iterator[Any]:
    """Cut a batch into pieces that are small enough to be turned into Python's objects."""
    packed = [column for column in batch.columns if pyarrow.types.is_dictionary(column.type)]
    dictionaries = sum(column.dictionary.get_total_buffer_size() for column in packed)
    rows = _rows_per_batch(len(batch), batch.get_total_buffer_size(), dictionaries)
    for first in range(0, len(batch), rows):
        yield batch.slice(first, rows)


def _rows_per_batch(rows: int, size: int, dictionaries: int) -> int:
    """Return how many rows make about BATCH_BYTES, given that `rows` of them have `size` bytes.

    A text in a dictionary counts only once in `size`, however many rows have it. `dictionaries` is their size.
    """
    fitting = rows * BATCH_BYTES // max(1, size)
    safe = MAX_UNPACKED_BYTES // max(1, dictionaries)
    return max(1, min(MAX_BATCH_ROWS, fitting, safe))


def _to_records(batch: Any) -> list[Record | None]:
    """Convert a batch's rows to dictionaries, with None for each damaged row."""
    try:
        batch.validate(full=True)  # otherwise a damaged offset would make pyarrow read outside the buffer
        columns = [column.cast(_with_times_as_strings(column.type)).to_pylist() for column in batch.columns]
    except (UnicodeError, pyarrow.ArrowInvalid, pyarrow.ArrowIndexError):
        if len(batch) == 1:
            return [None]
        return [_to_records(batch.slice(row, 1))[0] for row in range(len(batch))]
    names = batch.schema.names
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]


def _with_times_as_strings(data_type: Any) -> Any:
    """Replace the times in a type by strings. pandas stores nanoseconds, which Python's datetime cannot hold."""
    if pyarrow.types.is_temporal(data_type):
        return pyarrow.string()
    if pyarrow.types.is_struct(data_type):
        return pyarrow.struct([field.with_type(_with_times_as_strings(field.type)) for field in data_type])
    if pyarrow.types.is_list(data_type):
        return pyarrow.list_(_with_times_as_strings(data_type.value_type))
    if pyarrow.types.is_large_list(data_type):
        return pyarrow.large_list(_with_times_as_strings(data_type.value_type))
    return data_type
