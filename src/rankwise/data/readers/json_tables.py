"""Finding the rows of a table that is stored as one JSON object, as pandas and `datasets` write it.

    {"id": {"0": 1, "1": 2}, "text": {"0": "a", "1": "b"}}          by columns, the default of pandas' `to_json`
    {"0": {"id": 1, "text": "a"}, "1": {"id": 2, "text": "b"}}      by rows, with orient="index"
    {"id": [1, 2], "text": ["a", "b"]}                              from `to_dict`

A single record may look much the same. So a table must have numbered rows, or a column with a name that is looked for.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from rankwise.data.chat import is_list_of_messages
from rankwise.data.readers.base import USUAL_COLUMNS, Record, normalize_name


def find_rows(table: Record, field: str | None) -> Iterator[Any] | None:
    """Return the rows, or None if the object is not a table. `field` is the column with the text, if it is known."""
    columns = list(table.values())
    if not columns:
        return None
    if _are_numbers(table):
        return iter(columns)
    if not columns[0] or (field is None and _may_be_one_value(table)):
        return None
    wanted = set(USUAL_COLUMNS)
    if field and "." in field:  # a path into a single record
        wanted = set()
    if field:
        wanted.add(normalize_name(field))

    if all(isinstance(column, dict) for column in columns):
        return _find_labelled_rows(table, wanted)
    if not all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns):
        return None
    # A list of objects under such a name is the messages of one chat, or a list of records.
    named = [column for name, column in table.items() if normalize_name(name) in wanted]
    if not named or any(isinstance(cell, dict) for column in named for cell in column):
        return None
    return (dict(zip(table, row, strict=True)) for row in zip(*columns, strict=True))


def _may_be_one_value(table: Record) -> bool:
    """Decide whether an object has only one field, with nothing in it that is sure to be a row."""
    if len(table) > 1:
        return False
    match next(iter(table.values())):
        case dict(labels):
            return not _are_numbers(labels)
        case [first, *_]:
            return not is_list_of_messages(first)
    return True


def _find_labelled_rows(table: dict[str, Record], wanted: set[str]) -> Iterator[Record] | None:
    """Return the rows of an object of objects, whose inner or outer keys are the labels of the rows."""
    first = next(iter(table.values()))
    has_same_labels = all(column.keys() == first.keys() for column in table.values())
    if has_same_labels and (_are_numbers(first) or _has_any(table, wanted)):
        return ({name: column[label] for name, column in table.items()} for label in first)
    if _has_any(first, wanted):
        return iter(table.values())
    return None


def _are_numbers(labels: Iterable[str]) -> bool:
    return all(label.isdecimal() for label in labels)


def _has_any(names: Iterable[str], wanted: set[str]) -> bool:
    return not wanted.isdisjoint(map(normalize_name, names))
