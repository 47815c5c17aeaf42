"""Checking the entries of --tasks and eval.tasks, without importing lm-eval.

Its own index parses 14,000 YAML files. Here they are only searched, the likeliest first, so a right name costs a few.
"""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rankwise.core.files import user_path
from rankwise.errors import UserError

SUFFIXES = (".yaml", ".yml")
# A task's or a group's name, or tags: on the key's line, or in a list below it.
NAMING = re.compile(r"""^["']?(?:(?:task|group)["']? *:(.*)|tag["']? *:(.*(?:\n[ \t]*(?:[-#].*)?$)*))""", re.MULTILINE)
NOT_DEFINITIONS = (".py", ".pyc", ".md", ".json", ".jsonl", ".txt", ".csv", ".tsv", ".sh")


def resolve(entries: Sequence[str]) -> list[str]:
    """The same entries, each once, with absolute paths; or a UserError."""
    _packaged()
    return list(dict.fromkeys(map(_resolve, entries)))


def spelled_out(entries: Sequence[str]) -> list[str]:
    """As `resolve` gives them if they are right, without looking."""
    return list(dict.fromkeys(str(user_path(each).absolute()) if is_local(each) else each for each in entries))


def is_local(entry: str) -> bool:
    return "/" in entry or entry.startswith((".", "~")) or entry.endswith(SUFFIXES)


def fetch_command(entries: Sequence[str]) -> str:
    """It fills the cache of data sets, and needs no model."""
    return f"lm-eval run --model dummy --limit 1 --tasks {shlex.join(entries)}"


def definitions(path: Path) -> dict[Path, dict[str, Any]]:
    """The YAML files at `path` that name a task or a group, and the keys of each, as text."""
    import yaml

    found = {}
    inside = sorted(each for each in path.rglob("*") if each.suffix in SUFFIXES and _is_plain(each.relative_to(path)))
    for file in inside if path.is_dir() else [path]:
        try:
            keys = yaml.load(file.read_bytes(), yaml.BaseLoader)  # which builds only strings, whatever the tags
        except yaml.YAMLError as error:
            raise UserError(f"{file} is not valid YAML: {' '.join(str(error).split()):.300}. Mend it.") from None
        if isinstance(keys, dict) and isinstance(keys.get("group", keys.get("task")), str):
            found[file] = keys
    if not found:
        raise UserError(f"{path} defines no task. Give a YAML file with a `task: NAME` line, or a folder of them.")
    return found


def _is_plain(path: Path) -> bool:
    return not any(part.startswith(".") for part in path.parts)


def _resolve(entry: str) -> str:
    if not is_local(entry):
        if _is_packaged(entry):
            return entry
        if entry and os.path.isdir(entry):  # noqa: PTH112 (Path's own raises on a name that is too long)
            raise UserError(f"lm-eval has no task {entry!r}. For the tasks in that folder, write ./{entry}.")
        nearest = get_close_matches(entry.lower(), set(_packaged_names("")), n=3, cutoff=0.7)
        hint = f"Did you mean {' or '.join(nearest)}?" if nearest else "`lm-eval ls tasks` lists them."
        raise UserError(f"lm-eval has no task {entry!r}. {hint} A task of your own is given by its YAML file.")
    path = user_path(entry).absolute()
    if not path.exists():
        raise UserError(f"There is no task file or folder {entry}. Check the path.")
    definitions(path)
    return str(path)


def _packaged() -> Path:
    spec = find_spec("lm_eval")
    if spec is None or spec.origin is None:
        raise UserError("Tasks need lm-eval, which is not installed. Install it with: pip install 'rankwise[eval]'")
    return Path(spec.origin).parent / "tasks"


@cache
def _is_packaged(name: str) -> bool:
    return name in _packaged_names(name)


def _packaged_names(near: str) -> Iterator[str]:
    """Tags are often in a template, which has no suffix."""

    def unlikeness(name: str) -> int:
        return -len(os.path.commonprefix([near.lower(), name.lower().lstrip("_")]))  # noqa: RUF071 (they are names)

    for folder, inner, names in os.walk(_packaged()):
        inner.sort(key=unlikeness)
        for name in sorted(names, key=unlikeness):
            if not name.endswith(NOT_DEFINITIONS):
                for match in NAMING.finditer(Path(folder, name).read_text("utf-8", "replace")):
                    text = re.sub(r"#.*|^[ \t]*- ", "", match[1] or match[2] or "", flags=re.MULTILINE)
                    yield from filter(None, (word.strip(" \t\"'[]") for word in re.split(r"[\n,]", text)))
