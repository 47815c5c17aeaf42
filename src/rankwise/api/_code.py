"""The public functions for the user's own code."""

from pathlib import Path
from typing import Literal

from rankwise.core.files import user_path


def new(kind: Literal["model", "optimizer", "loss"], file: str | Path) -> dict[str, str]:
    """Write a short working file to edit. Return the override that uses it, as in {"model.code": "my.py:Model"}."""
    from rankwise.own_code.new import write_template

    return write_template(kind, user_path(file))
