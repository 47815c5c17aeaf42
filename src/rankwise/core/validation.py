"""Turning pydantic's validation errors into plain sentences."""

from collections.abc import Mapping
from typing import Any


def describe_problem(problem: Mapping[str, Any]) -> str:
    """Return what is wrong with a value, such as "should be greater than 0", from one of `ValidationError.errors()`."""
    reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    reason = reason.partition(", unable to")[0]  # the rest only says the same again
    return reason[0].lower() + reason[1:]
