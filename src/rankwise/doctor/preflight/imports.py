"""Asking the job's own Python whether it can find what a program imports."""

import json
import re
import subprocess
from pathlib import Path
from typing import Any

from rankwise.doctor.preflight.problem import Problem
from rankwise.doctor.preflight.shell import Shell
from rankwise.doctor.script_text import read_start
from rankwise.errors import ignore
from rankwise.verdict import CauseId

PYTHON = re.compile(r"python[\d.]*")
FINDER = Path(__file__).with_name("find_imports.py")
MAY_ADD_PACKAGES = re.compile(r"\b(install|develop|build_ext|sync|make|PYTHONPATH)\b")
PYTHON_SECONDS = 20


def find_interpreter(program: Path) -> Path | None:
    """Return the Python that runs a program: the program itself, or the one in its first line."""
    if PYTHON.fullmatch(program.name):
        return program
    first_line = re.match(r"#! ?(/\S+)", read_start(program))
    if first_line and PYTHON.fullmatch(Path(first_line[1]).name):
        return Path(first_line[1])
    return None


def check_imports(shell: Shell, python: Path, program: str, *, is_module: bool) -> Problem | None:
    """Return a problem if a file or a module imports something that `python` lacks, or is not valid Python."""
    is_real_python = read_start(python).startswith("\x7fELF")  # a script of that name might do anything
    if not is_real_python or shell.is_in_container or MAY_ADD_PACKAGES.search(shell.written):
        return None
    folders = [folder for folder in shell.folders if is_module or shell.find(str(folder / program))]
    answers = []
    for folder in folders:
        answers.append(_ask_python(shell, python, folder, "module" if is_module else "file", program))
        if answers[-1] is None:
            return None
    if not answers:
        return None

    found = answers[0]
    place = f"Line {found['line']} of {Path(found['file']).name}"
    is_certain = found["certain"] and not shell.has_run_programs and not shell.has_unread_setup
    if "syntax" in found:
        summary = f"{place} is not valid for {python}: {found['syntax']}."
        fix = "Correct that line. If the code needs a newer Python, activate one in the job."
        return Problem(CauseId.USER_EXCEPTION, summary, fix, is_certain)
    if found["missing"].partition(".")[0] in shell.written:
        return None
    summary = f"{python} cannot find the module {found['missing']}."
    if found["file"]:
        summary = f"{place} imports {found['missing']}, which {python} cannot find."
    fix = (
        "Activate the right environment in the job, or install the package into this one on the login node. "
        "If it is your own code, add the folder that holds it to PYTHONPATH."
    )
    return Problem(CauseId.ENVIRONMENT, summary, fix, is_certain)


def _ask_python(shell: Shell, python: Path, folder: Path, kind: str, program: str) -> Any:
    """Return what find_imports.py prints, or None if it fails."""
    environment = dict(shell.environment)
    python_path = environment.pop("PYTHONPATH", "")  # Python would run a sitecustomize.py from there
    with ignore(OSError, ValueError, subprocess.SubprocessError):
        output = subprocess.check_output(
            [python, "-B", FINDER, python_path, kind, program],
            env=environment,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=PYTHON_SECONDS,
        )
        return json.loads(output)
    return None
