"""Following the lines that choose a job's software: `module`, `source` and `conda activate`."""

import ast
import re
import subprocess
from pathlib import Path

from rankwise.doctor.preflight.problem import Problem
from rankwise.doctor.preflight.shell import UNKNOWN, Shell
from rankwise.doctor.script_text import read_start
from rankwise.errors import ignore
from rankwise.verdict import CauseId

# Lmod only prints what these would change. Others, such as `save`, write files.
FOLLOWED = ("load", "add", "try-load", "unload", "rm", "del", "swap", "switch", "purge", "reset", "restore", "use")
WITHOUT_EFFECT = ("list", "avail", "av", "spider", "show", "whatis", "help", "save")
SAFE_OPTIONS = ("--force", "-q", "--quiet", "--ignore_cache", "--ignore-cache", "-a", "--append")
LMOD_SETS = re.compile(r'^os\.environ\["(\w+)"\] = (".*");?$', re.MULTILINE)
LMOD_DELETES = re.compile(r"""^del os\.environ\[["'](\w+)["']\]""", re.MULTILINE)
LMOD_REFUSAL = re.compile(r'(?:are unknown|(?P<hidden>cannot be loaded as requested)): "(?P<name>[^"]+)"')
LMOD_SECONDS = 20
MODULE_FIX = "`module spider NAME` shows the versions that exist, and what to load before them."


def follow_module(shell: Shell, words: list[str]) -> Problem | None:
    """Ask Lmod what a `module` or `ml` command would do, and apply that to `shell`."""
    arguments = [word for word in words[1:] if word not in SAFE_OPTIONS]
    if not arguments or arguments[0] in WITHOUT_EFFECT:
        return None
    if words[0] == "ml" and arguments[0] not in FOLLOWED:
        return follow_module(shell, ["module", "load", *words[1:]])
    answer = None
    if arguments[0] in FOLLOWED and not any(word == UNKNOWN or word.startswith("-") for word in arguments):
        answer = _ask_lmod(shell, words[1:])
    if answer and answer.returncode == 0:
        with ignore(SyntaxError, ValueError):
            shell.environment |= {name: ast.literal_eval(value) for name, value in LMOD_SETS.findall(answer.stdout)}
            for name in LMOD_DELETES.findall(answer.stdout):
                shell.environment.pop(name, None)
            if re.search(r"conda|mamba|activate|source ", _without_variables(answer.stdout)):  # it runs shell code
                shell.lose_track()
            return None

    is_certain = not shell.has_unread_modules
    shell.lose_track()
    shell.has_unread_modules = True
    refusal = LMOD_REFUSAL.search(" ".join(answer.stderr.split())) if answer else None
    if refusal is None:
        return None
    summary = f"Lmod on this node knows no module {refusal['name']}."
    if refusal["hidden"]:
        summary = f"The module {refusal['name']} can be loaded only after another module."
    return Problem(CauseId.ENVIRONMENT, summary, MODULE_FIX, is_certain)


def follow_source(shell: Shell, words: list[str]) -> Problem | None:
    """Apply `source FILE` to `shell`, if it is a file whose effect is well known."""
    name = words[1] if len(words) > 1 else UNKNOWN
    if name == "activate":  # conda's old command, which is found on PATH
        follow_conda(shell, ["conda", *words[1:]])
        return None
    found = shell.find(name)
    path = found[0] if found else Path(name)
    if found and path.name == "activate" and shell.find(str(path.parent.parent / "pyvenv.cfg")):
        shell.activate(path.parent)
        shell.has_unread_setup |= "PYTHONPATH" in read_start(path)
    elif found and path.match("etc/profile.d/conda.sh"):
        shell.environment["CONDA_EXE"] = str(path.parents[2] / "bin/conda")
    elif found and path.match("bin/activate") and shell.find(str(path.parent / "conda")):
        shell.environment["CONDA_EXE"] = str(path.parent / "conda")
        follow_conda(shell, ["conda", "activate", *words[2:]])
    elif found and path.match("init/*sh") and shell.find(str(path.parent.parent / "libexec/lmod")):
        shell.environment["LMOD_CMD"] = str(path.parent.parent / "libexec/lmod")
    else:
        problem = None
        if "/" in name or (shell.knows_python and not shell.find_program(name) and "." in name):
            problem = shell.check_path(name, "file")
        _follow_unread_file(shell, path, is_readable=bool(found))
        return problem
    return None


def follow_conda(shell: Shell, words: list[str]) -> None:
    """Apply `conda activate`, if exactly one environment has that name."""
    name = words[2] if len(words) > 2 else "base"
    places = [name] if "/" in name else _list_conda_places(shell, name)
    found = {folder.resolve() for place in places for folder in shell.find(place) if shell.find(f"{folder}/bin/python")}
    if words[1] != "activate" or len(words) > 3 or len(found) != 1:
        shell.lose_track()
        return
    (folder,) = found
    shell.activate(folder / "bin")
    hooks = [*folder.glob("etc/conda/activate.d/*.sh"), folder / "conda-meta/state"]
    shell.has_unread_setup |= any("PYTHONPATH" in read_start(hook) for hook in hooks)


def _list_conda_places(shell: Shell, name: str) -> list[str]:
    home = Path(shell.environment.get("HOME", "/"))
    places = [line for line in read_start(home / ".conda/environments.txt").splitlines() if Path(line).name == name]
    places.append(f"{home}/.conda/envs/{name}")
    if "CONDA_EXE" in shell.environment:
        base = Path(shell.environment["CONDA_EXE"]).parent.parent
        places.append(str(base) if name == "base" else f"{base}/envs/{name}")
    return places


def _follow_unread_file(shell: Shell, path: Path, *, is_readable: bool) -> None:
    """Forget what a sourced file may change."""
    text = read_start(path)
    shell.lose_track()
    shell.has_unread_modules = True
    shell.has_run_programs |= not is_readable
    shell.written += text
    may_set_anything = not is_readable or re.search(r"(?m)^\s*(source|\.) ", text)
    for name in list(shell.variables):
        if name not in ("HOME", "USER") and (may_set_anything or f"{name}=" in text):
            del shell.variables[name]
    if not is_readable or re.search(r"(?m)(^|[;&])\s*(cd|pushd) ", text):
        shell.folders = []


def _without_variables(output: str) -> str:
    return LMOD_DELETES.sub("", LMOD_SETS.sub("", output))


def _ask_lmod(shell: Shell, arguments: list[str]) -> subprocess.CompletedProcess[str] | None:
    """Return Lmod's answer, which lists the changes to the environment as Python code. That code is never run."""
    if "LMOD_CMD" not in shell.environment:
        return None
    with ignore(OSError, ValueError, subprocess.TimeoutExpired):
        return subprocess.run(
            [shell.environment["LMOD_CMD"], "python", *arguments],
            env=shell.environment | {"LMOD_LANG": "en", "LMOD_COLORIZE": "no"},
            cwd=next(iter(shell.folders), None),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=LMOD_SECONDS,
        )
    return None
