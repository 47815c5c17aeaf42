"""Comparing code that the user gives with the code that a run has."""

import difflib
from collections.abc import Iterator, Mapping
from typing import NoReturn

from rankwise.core.console import printable
from rankwise.core.sources import Source
from rankwise.errors import UserError
from rankwise.own_code.kept import digest_files, read_copy
from rankwise.store.run import RunFolder
from rankwise.store.run_manifest import KeptFiles

MAX_DIFF_LINES = 40
MAX_LINE_LENGTH = 200


def is_same_code(copy: KeptFiles, source: Source) -> bool:
    """Tell whether the files have the same content. The file that the user named may have another name now."""
    renamed = {copy.entry if name == source.entry else name: digest for name, digest in digest_files(source).items()}
    return renamed == copy.files


def refuse_changed_code(run: RunFolder, key: str, source: Source, way_out: str) -> NoReturn:
    """Raise the error that shows how the given files differ from the run's copy."""
    diff = _format_diff(run, run.manifest().code[key], source)
    raise UserError(f"The files of {key} differ from those that {run.path} was started with:\n{diff}\n{way_out}")


def _format_diff(run: RunFolder, copy: KeptFiles, source: Source) -> str:
    """Write the start of a unified diff from the run's copy to the given files."""
    old = read_copy(run, copy)
    others = sorted((old.files.keys() - {old.entry}) | (source.files.keys() - {source.entry}))
    lines = list(_diff_file(old, old.entry, source, source.entry))
    for name in others:
        lines += _diff_file(old, name, source, name)
    shown = [printable(line.expandtabs(4)[:MAX_LINE_LENGTH]) for line in lines[:MAX_DIFF_LINES]]
    if len(lines) > MAX_DIFF_LINES:
        shown.append(f"... and {len(lines) - MAX_DIFF_LINES:,} more lines")
    return "\n".join(shown)


def _diff_file(old: Source, old_name: str, new: Source, new_name: str) -> Iterator[str]:
    if old.files.get(old_name) == new.files.get(new_name):
        return
    yield f"--- {old.origins.get(old_name, '(no file)')}"
    yield f"+++ {new.origins.get(new_name, '(no file)')}"
    if not new_name.endswith((".py", "config.json")):
        yield "(the contents differ)"
        return
    diff = difflib.unified_diff(_read_lines(old.files, old_name), _read_lines(new.files, new_name), n=1, lineterm="")
    yield from list(diff)[2:] or ["(only the line endings differ)"]


def _read_lines(files: Mapping[str, bytes], name: str) -> list[str]:
    return files.get(name, b"").decode(errors="replace").splitlines()
