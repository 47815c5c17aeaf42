"""Finding and importing the class or function that a setting such as model.code names."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rankwise.core import private_package
from rankwise.core.files import user_path
from rankwise.errors import UserError, suggest

NONE = "none"  # stands for None in stored arguments, because TOML has no such value


@dataclass(frozen=True)
class CodeSpec:
    """The two parts of FILE.py:NAME or package.module:NAME."""

    place: str
    name: str

    @property
    def file(self) -> Path | None:
        """The file, or None if the place is a module."""
        if self.place.endswith(".py"):
            return user_path(self.place)
        return None

    def __str__(self) -> str:
        return f"{self.place}:{self.name}"


def parse_spec(text: str) -> CodeSpec:
    """Split FILE.py:NAME or package.module:NAME. Raise ValueError for any other text."""
    place, _, name = text.rpartition(":")
    is_place = place.endswith(".py") or _is_dotted_name(place)
    if not is_place or not _is_dotted_name(name):
        raise ValueError("should be FILE.py:NAME or package.module:NAME, where NAME is a class or a function")
    return CodeSpec(place, name)


def absolute_spec(text: str | None) -> str | None:
    """Make the file in FILE.py:NAME absolute."""
    if text is None:
        return None
    spec = parse_spec(text)
    if spec.file is None:
        return text
    return str(CodeSpec(str(spec.file.absolute()), spec.name))


def load(text: str) -> Any:
    """Import the file or module of a spec, which runs its code, and return the thing that the spec names."""
    spec = parse_spec(text)
    with _without_arguments(spec.place):
        if spec.file:
            found: Any = private_package.import_file(spec.file)
        else:
            found = importlib.import_module(spec.place)
    for name in spec.name.split("."):
        if not hasattr(found, name):
            defined = [known for known, value in vars(found).items() if callable(value) and not known.startswith("_")]
            raise UserError(f"{spec.place} does not define {spec.name}. {suggest(name, defined)}")
        found = getattr(found, name)
    return found


def restore_none(value: Any) -> Any:
    """Return stored arguments as the user's code gets them, with None in place of NONE."""
    if isinstance(value, dict):
        return {name: restore_none(item) for name, item in value.items()}
    if isinstance(value, list):
        return [restore_none(item) for item in value]
    return None if value == NONE else value


@contextmanager
def _without_arguments(program: str) -> Iterator[None]:
    """Hide our own command line from a file that parses its arguments when it is imported."""
    ours = sys.argv
    sys.argv = [program]
    try:
        yield
    finally:
        sys.argv = ours


def _is_dotted_name(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))
