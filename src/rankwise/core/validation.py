"""Checking values that were read from a file, and turning pydantic's errors into plain sentences."""

from collections.abc import Mapping
from dataclasses import fields
from types import UnionType
from typing import Any, get_args, get_origin


def has_declared_types(record: Any) -> bool:
    """Tell whether each field of a dataclass has its declared type. Importing pydantic would slow down `status`."""
    return all(fits(getattr(record, field.name), field.type) for field in fields(record))


def fits(value: Any, declared: Any) -> bool:
    """Tell whether a value from JSON has a type, such as `list[int] | None`."""
    origin = get_origin(declared)
    arguments = get_args(declared)
    if origin is UnionType:
        return any(fits(value, option) for option in arguments)
    if origin is list:
        return isinstance(value, list) and all(fits(item, arguments[0]) for item in value)
    if origin is dict:
        return isinstance(value, dict) and all(fits(item, arguments[1]) for item in value.values())
    if declared is float:
        return isinstance(value, int | float)
    return declared is Any or origin is not None or isinstance(value, declared)


def describe_problem(problem: Mapping[str, Any]) -> str:
    """Return what is wrong with a value, such as "should be greater than 0", from one of `ValidationError.errors()`."""
    reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    reason = reason.partition(", unable to")[0]  # the rest only says the same again
    return reason[0].lower() + reason[1:]
