"""What is known about the job's shell at one line of its script: its folder, its variables and its software."""

import os
import re
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

from rankwise.doctor.preflight.commands import expand
from rankwise.doctor.preflight.problem import Problem
from rankwise.errors import ignore
from rankwise.verdict import CauseId

UNKNOWN = "\0"  # stands for a word whose value is not known; no real word has this character
# The job inherits all variables, but others, such as TMPDIR or SCRATCH, may differ on a compute node.
INHERITED = ("HOME", "USER")
SOFTWARE_VARIABLE = re.compile(r"PATH|PYTHON(PATH|HOME|USERBASE|NOUSERSITE)|LD_LIBRARY_PATH|MODULEPATH")


@dataclass
class Shell:
    folders: list[Path]  # the shell is in one of these; empty if its folder is unknown
    submit_folders: list[Path]  # the job is submitted from one of these
    shared_folders: list[Path]  # compute nodes surely see what the login node sees below these
    environment: dict[str, str] = field(default_factory=lambda: dict(os.environ))
    variables: dict[str, str] = field(default_factory=dict)  # those whose value in the job is known
    functions: set[str] = field(default_factory=set)
    knows_python: bool = True  # PATH leads to the job's Python
    has_unread_setup: bool = False  # something that was not followed may have added programs, packages or modules
    has_unread_modules: bool = False  # the same, but only about modules
    has_run_programs: bool = False  # they may have written files
    is_in_container: bool = False
    written: str = ""  # the words of the commands that may have written files

    @classmethod
    def start(cls, folders: list[Path]) -> "Shell":
        """Return the shell of a job that is submitted from our own environment, in one of these folders."""
        shell = cls(folders, folders, [*folders, Path.home()])
        shell.variables = {name: os.environ[name] for name in INHERITED if name in os.environ}
        shell.functions = {name[10:].rstrip("%()") for name in os.environ if name.startswith("BASH_FUNC_")}
        return shell

    def copy(self) -> "Shell":
        return replace(self, environment=dict(self.environment), variables=dict(self.variables))

    def expand(self, words: list[str]) -> list[str]:
        """Return a command's words as its program gets them. Each word that cannot be worked out is UNKNOWN."""
        variables = self._known_variables()
        expanded = []
        for word in words:
            values = expand(word, variables)
            expanded += [UNKNOWN] if values is None else values
        return expanded

    def assign(self, name: str, word: str | None) -> None:
        """Set a variable to a word of the script. None stands for an unknown value."""
        known = self._known_variables()
        if SOFTWARE_VARIABLE.fullmatch(name):
            known[name] = self.environment.get(name, "")
        values = None
        if word is not None and ":~" not in word:
            values = expand(word, known)
        if values is None:
            self.variables.pop(name, None)
            if name == "PATH":
                self.lose_track()
            elif name == "MODULEPATH":
                self.has_unread_modules = True
            elif SOFTWARE_VARIABLE.fullmatch(name) and name != "LD_LIBRARY_PATH":
                self.written += " PYTHONPATH"
        elif SOFTWARE_VARIABLE.fullmatch(name):
            self.environment[name] = " ".join(values)
        else:
            self.variables[name] = " ".join(values)

    def lose_track(self) -> None:
        """Record that the software may have changed in any way."""
        self.knows_python = False
        self.has_unread_setup = True

    def apply_options(self, options: str) -> None:
        """Forget what these options of sbatch put in doubt."""
        if re.search(r"--(container|image|uenv|environment)", options):
            self.enter_container()
        if re.search(r"--export[= ](?!ALL( |$))|--export-file|--get-user-env", options):
            self.lose_track()
            self.has_unread_modules = True
        if re.search(r"--(dependency|begin)|(^| )-[db]", options):  # files may appear while the job waits
            self.has_run_programs = True

    def enter_container(self) -> None:
        self.lose_track()
        self.has_unread_modules = True
        self.shared_folders = []
        self.is_in_container = True

    def activate(self, programs: Path) -> None:
        """Put the folder of an environment's programs first on PATH."""
        self.environment["PATH"] = f"{programs}:{self.environment.get('PATH', '')}"
        self.knows_python = True

    def find(self, path: str) -> list[Path]:
        """Return the existing files or folders that a path may mean."""
        if UNKNOWN in path:
            return []
        return [each for each in self._candidates(path) if os.path.exists(each)]  # noqa: PTH110 - it never raises

    def find_program(self, name: str) -> Path | None:
        if "/" in name:
            return next(iter(self.find(name)), None)
        folders = [str(each) for entry in self.environment.get("PATH", "").split(":") for each in self.find(entry)]
        with ignore(OSError, ValueError):
            found = shutil.which(name, path=":".join(folders))
            return Path(found) if found else None
        return None

    def check_path(self, path: str, what: str) -> Problem | None:
        """Return a problem if a path does not exist, and nothing in the script seems to create it."""
        candidates = self._candidates(path)
        if UNKNOWN in path or not candidates or self.find(path):
            return None
        missing = Path(os.path.normpath(candidates[0]))
        while not os.path.exists(missing.parent):  # noqa: PTH110
            missing = missing.parent
        if missing.name in self.written or (self.is_in_container and Path(path).is_absolute()):
            return None
        summary = f"The {what} {path} does not exist."
        fix = "Correct the path."
        if not Path(path).is_absolute():
            summary = f"There is no {what} {path} in {self.folders[0]}."
            fix += " A job starts in the folder from which you submit it, and not in the folder of its script."
        is_shared = any(missing.is_relative_to(folder) for folder in self.shared_folders if folder.name)
        if not is_shared:
            fix += " It is right only if the compute nodes have it."
        elif self.has_run_programs:
            fix += " It is right only if an earlier command creates it."
        return Problem(CauseId.MISSING_FILE, summary, fix, is_certain=is_shared and not self.has_run_programs)

    def _candidates(self, path: str) -> list[Path]:
        if Path(path).is_absolute():
            return [Path(path)]
        return [folder / path for folder in self.folders]

    def _known_variables(self) -> dict[str, str]:
        if len(self.folders) == 1:
            return self.variables | {"PWD": str(self.folders[0])}
        return dict(self.variables)
