"""Checking the entries of --tasks and eval.tasks, without importing lm-eval.

lm-eval's own index parses 14,000 YAML files. This module only searches them as text, the most likely files first, so
a correct name is found after a few files.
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

YAML_SUFFIXES = (".yaml", ".yml")
# Tags are often in a template without a suffix, so every file is searched except those with these suffixes.
OTHER_SUFFIXES = (".py", ".pyc", ".md", ".json", ".jsonl", ".txt", ".csv", ".tsv", ".sh")
NAME_KEY = re.compile(
    r"""
    ^["']?
    (?:
        (?:task|group)["']?[ ]*: (?P<name>.*)
      | tag["']?[ ]*: (?P<tags>.* (?:\n[ \t]*(?:[-#].*)?$)*)  # on the key's line, or in a list below it
    )
    """,
    re.MULTILINE | re.VERBOSE,
)
COMMENT_OR_BULLET = re.compile(r"#.*|^[ \t]*- ", re.MULTILINE)

Definition = dict[str, Any]  # the keys of a task's or a group's YAML file


def resolve(entries: Sequence[str]) -> list[str]:
    """Check that each entry exists. Return the entries without duplicates, and with absolute paths."""
    _find_builtin_folder()  # this raises if lm-eval is not installed
    for entry in entries:
        if is_local(entry):
            _check_path(entry)
        else:
            _check_name(entry)
    return normalize(entries)


def normalize(entries: Sequence[str]) -> list[str]:
    """Return the entries without duplicates, and with absolute paths. Do not check them."""
    normalized = []
    for entry in entries:
        if is_local(entry):
            entry = str(user_path(entry).absolute())
        if entry not in normalized:
            normalized.append(entry)
    return normalized


def is_local(entry: str) -> bool:
    """Tell whether an entry is a path, rather than the name of one of lm-eval's tasks."""
    return "/" in entry or entry.startswith((".", "~")) or entry.endswith(YAML_SUFFIXES)


def download_command(entries: Sequence[str]) -> str:
    """Return a command that downloads the tasks' data into the cache. It needs no model."""
    return f"lm-eval run --model dummy --limit 1 --tasks {shlex.join(entries)}"


def read_definitions(path: Path) -> dict[Path, Definition]:
    """Read the YAML files at `path` that define a task or a group. All values are read as text."""
    import yaml

    definitions = {}
    for file in _list_yaml_files(path):
        try:
            keys = yaml.load(file.read_bytes(), yaml.BaseLoader)  # this loader builds only strings, whatever the tags
        except yaml.YAMLError as error:
            reason = " ".join(str(error).split())
            raise UserError(f"{file} is not valid YAML: {reason:.300}. Fix the file.") from None
        if isinstance(keys, dict) and isinstance(defined_name(keys), str):
            definitions[file] = keys
    if not definitions:
        raise UserError(f"{path} defines no task. Give a YAML file with a `task: NAME` line, or a folder of them.")
    return definitions


def defined_name(definition: Definition) -> Any:
    """Return the name of the group or the task that these keys define."""
    return definition.get("group", definition.get("task"))


def _list_yaml_files(path: Path) -> list[Path]:
    """Return the path itself, or the YAML files below it that are not hidden if it is a folder."""
    if not path.is_dir():
        return [path]
    found = []
    for file in sorted(path.rglob("*")):
        is_hidden = any(part.startswith(".") for part in file.relative_to(path).parts)
        if file.suffix in YAML_SUFFIXES and not is_hidden:
            found.append(file)
    return found


def _check_path(entry: str) -> None:
    path = user_path(entry).absolute()
    if not path.exists():
        raise UserError(f"There is no task file or folder {entry}. Check the path.")
    read_definitions(path)


def _check_name(entry: str) -> None:
    if _is_builtin(entry):
        return
    if entry and os.path.isdir(entry):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        raise UserError(f"lm-eval has no task {entry!r}. To use the tasks in that folder, write ./{entry}.")
    nearest = get_close_matches(entry.lower(), set(_builtin_names("")), n=3, cutoff=0.7)
    if nearest:
        hint = f"Did you mean {' or '.join(nearest)}?"
    else:
        hint = "`lm-eval ls tasks` lists all tasks."
    raise UserError(f"lm-eval has no task {entry!r}. {hint} For a task of your own, give the path of its YAML file.")


def _find_builtin_folder() -> Path:
    """Return the folder of lm-eval's own tasks."""
    spec = find_spec("lm_eval")
    if spec is None or spec.origin is None:
        raise UserError("Tasks need lm-eval, which is not installed. In rankwise's folder, run: pip install '.[eval]'")
    return Path(spec.origin).parent / "tasks"


@cache
def _is_builtin(name: str) -> bool:
    return name in _builtin_names(name)


def _builtin_names(wanted: str) -> Iterator[str]:
    """Yield the names of lm-eval's tasks, groups and tags. Files and folders named like `wanted` are searched first."""

    def shared_prefix_length(name: str) -> int:
        return len(os.path.commonprefix([wanted.lower(), name.lower().lstrip("_")]))  # noqa: RUF071 (not paths)

    for folder, subfolders, file_names in os.walk(_find_builtin_folder()):
        subfolders.sort(key=shared_prefix_length, reverse=True)
        for file_name in sorted(file_names, key=shared_prefix_length, reverse=True):
            if not file_name.endswith(OTHER_SUFFIXES):
                yield from _find_names(Path(folder, file_name).read_text("utf-8", "replace"))


def _find_names(yaml_text: str) -> Iterator[str]:
    """Yield the values of the keys task, group and tag."""
    for match in NAME_KEY.finditer(yaml_text):
        value = COMMENT_OR_BULLET.sub("", match["name"] or match["tags"] or "")
        for word in re.split(r"[\n,]", value):
            name = word.strip(" \t\"'[]")
            if name:
                yield name
