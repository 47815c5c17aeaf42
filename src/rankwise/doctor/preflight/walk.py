"""Going through a script command by command, and collecting what would fail."""

import re
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

from rankwise.doctor.preflight import software
from rankwise.doctor.preflight.commands import ASSIGNMENT, Command, read_commands
from rankwise.doctor.preflight.continuations import find_broken_continuations
from rankwise.doctor.preflight.problem import Problem
from rankwise.doctor.preflight.programs import JobSize, check_program
from rankwise.doctor.preflight.shell import UNKNOWN, Shell
from rankwise.doctor.script_text import read_start

# These change no files, variables or software. `mkdir` makes only empty folders.
HARMLESS = re.compile(
    r"echo|printf|date|hostname|pwd|ls|cat|head|tail|grep|which|type|whoami|id|uname|nproc|free|df|du|lscpu|sleep|wait"
    r"|printenv|nvidia-smi|nvcc|scontrol|squeue|sinfo|set|shopt|ulimit|umask|trap|true|false|test|:|mkdir|exit|return"
    r"|break|continue|shift|hash|command|case|select|sort|wc|cut|tr|\[\[?"
)
DECLARATIONS = ("export", "declare", "typeset", "local", "readonly")
SETS_VARIABLES = ("unset", "read", "readarray", "mapfile", "let", "for", "getopts")
CONDAS = ("conda", "mamba", "micromamba")
CHANGES_SOFTWARE = ("eval", "alias", "deactivate", "workon", "spack", "pyenv", "use", "setpkgs", "uenv", "vpkg_require")
SRUN_FLAG_WITHOUT_VALUE = re.compile(
    r"-[luvKOQsk]+\d?|--(label|unbuffered|verbose|quiet|exclusive|exact|overlap|overcommit|oversubscribe|pty"
    r"|kill-on-bad-exit|no-kill)"
)
SRUN_FLAG_WITH_VALUE = re.compile(
    r"-[NnGcptJoewWA]|--(nodes|ntasks.*|gpus.*|gres|cpus-.*|cpu.bind|gpu-bind|mem.*|mpi|jobid|job-name|time|wait"
    r"|partition|account|qos|output|error|nodelist|distribution|hint)"
)
OTHER_SHELL = re.compile(r"#!(?!.*\b(ba)?sh\b)")
LOGIN_SHELL = re.compile(r"#!.*\s(-\w*[li]\w*|--login)\b")
MAX_DEPTH = 3  # of scripts that start other scripts
MAX_SECONDS = 30  # the rest of a script is not checked after this time
MAX_SHOWN_LENGTH = 200


@dataclass
class Walk:
    """One reading of a job's scripts."""

    size: JobSize | None
    problems: list[Problem] = field(default_factory=list)
    deadline: float = field(default_factory=lambda: time.monotonic() + MAX_SECONDS)
    depth: int = 0

    def read_script(self, shell: Shell, text: str, name: str = "") -> None:
        """Check a script and apply it to `shell`. `name` is shown before the numbers of its lines."""
        if OTHER_SHELL.match(text):
            return
        if LOGIN_SHELL.match(text):  # the profile runs again, and may put another Python first
            shell.lose_track()
        lines = text.replace("\r\n", "\n").split("\n")
        commands = read_commands(text)

        def add(number: int, problem: Problem) -> None:
            place = f"{name}, line {number}" if name else f"line {number}"
            self._add(replace(problem, place=f"{place}: {lines[number - 1].strip()[:MAX_SHOWN_LENGTH]}"))

        for number, problem in find_broken_continuations(commands, lines):
            add(number, problem)
        for command in commands:
            if time.monotonic() > self.deadline:
                return
            for problem in self._read_command(shell, command):
                add(command.line, problem)
            if command.words[0] == "exit" and not command.is_nested:
                return

    def read_words(self, shell: Shell, words: list[str]) -> None:
        """Check a command that no shell reads."""
        for problem in self._check_started(shell, words):
            self._add(problem)

    def _add(self, problem: Problem) -> None:
        if all(problem.summary != other.summary for other in self.problems):
            self.problems.append(problem)

    def _read_command(self, shell: Shell, command: Command) -> list[Problem]:
        raw = command.words
        assignments: list[str] = []
        while raw and (ASSIGNMENT.fullmatch(raw[0]) or (raw[0] in DECLARATIONS and not assignments)):
            assignments.append(raw[0])
            raw = raw[1:]
        if not raw or command.words[0] in DECLARATIONS:
            _assign(shell, command.words, is_sure=not command.is_nested)
            return []

        words = shell.expand(raw) or [UNKNOWN]
        problems = []
        if raw[0] == "function":
            shell.functions.update(words[1:2])
        elif raw[0] in SETS_VARIABLES:
            for name in words[1:2] if raw[0] == "for" else words[1:]:
                shell.assign(name.partition("=")[0], None)
        elif HARMLESS.fullmatch(raw[0]):
            if raw[0] == "mkdir":
                shell.written += " ".join(raw + words)
        elif _changes_shell(shell, words):
            problems = self._follow_change(shell, words, command)
        else:
            if not command.is_optional:
                own_shell = shell.copy()
                _assign(own_shell, assignments, is_sure=True)
                problems = self._check_started(own_shell, words)
            _record_run(shell, raw + words)
        if command.redirected:
            shell.written += " " + " ".join(command.redirected + shell.expand(command.redirected))
        return problems

    def _follow_change(self, shell: Shell, words: list[str], command: Command) -> list[Problem]:
        """Follow a command that changes the shell's folder or software."""
        name = words[0]
        problem = None
        if name == "cd" and not command.is_nested:
            problem = _change_folder(shell, words, command)
        elif name in ("cd", "pushd", "popd"):
            shell.folders = []
        elif name in ("module", "ml") and not command.is_nested:
            problem = software.follow_module(shell, words)
        elif name in ("source", "."):
            problem = software.follow_source(shell, words)
        elif name in CONDAS:
            software.follow_conda(shell, words)
        else:
            shell.lose_track()
            shell.has_unread_modules = True
            if name in (UNKNOWN, "eval") and "hook" not in " ".join(command.words):
                _record_run(shell, command.words)
        if command.is_nested and name not in ("cd", "pushd", "popd"):
            shell.lose_track()

        if problem is None or command.is_optional:
            return []
        if self.depth:  # bash goes on after such a failure, and the script's author may count on that
            problem = replace(problem, is_certain=False)
        return [problem]

    def _check_started(self, shell: Shell, words: list[str]) -> list[Problem]:
        """Check the program that a command starts, behind srun and the like."""
        words = _unwrap(shell, words)
        if not words or words[0] == UNKNOWN or words[0] in shell.functions:
            return []
        if Path(words[0]).name in ("bash", "sh") and words[1:]:
            return self._read_inner_script(shell, words[1:])
        program = shell.find_program(words[0]) if "/" in words[0] else None
        if program and re.match(r"#!.*\b(ba)?sh\b", read_start(program)) and not program.name.startswith("python"):
            return self._read_inner_script(shell, words)
        return check_program(shell, words, self.size)

    def _read_inner_script(self, shell: Shell, arguments: list[str]) -> list[Problem]:
        if arguments[0] == "-c" and arguments[1:]:
            name = "bash -c"
            text = arguments[1]
        elif arguments[0].startswith("-"):
            return []
        elif shell.find(arguments[0]):
            name = arguments[0]
            text = read_start(shell.find(name)[0])
        elif shell.find_program(arguments[0]):
            return []
        else:
            problem = shell.check_path(arguments[0], "script")
            return [problem] if problem else []

        if self.depth < MAX_DEPTH and UNKNOWN not in text:
            inner = shell.copy()
            inner.variables = {name: value for name, value in shell.variables.items() if name in ("HOME", "USER")}
            self.depth += 1
            self.read_script(inner, text, name)
            self.depth -= 1
        return []


def _assign(shell: Shell, words: list[str], *, is_sure: bool) -> None:
    for word in words:
        assignment = ASSIGNMENT.fullmatch(word)
        if assignment:
            is_plain = is_sure and assignment["operator"] == "="
            shell.assign(assignment["name"], assignment["value"] if is_plain else None)
        elif "$" in word or "`" in word:  # as in `export $(cat .env)`
            shell.lose_track()


def _changes_shell(shell: Shell, words: list[str]) -> bool:
    if words[0] in CONDAS:
        return words[1:2] in (["activate"], ["deactivate"])
    changers = ("cd", "pushd", "popd", "module", "ml", "source", ".", UNKNOWN, *CHANGES_SOFTWARE)
    return words[0] in changers or words[0] in shell.functions


def _change_folder(shell: Shell, words: list[str], command: Command) -> Problem | None:
    if re.fullmatch(r'"?\$\{?SLURM_SUBMIT_DIR\}?"?/?', command.words[-1]) and shell.submit_folders:
        shell.folders = shell.submit_folders
        return None
    target = words[1] if len(words) == 2 and not words[1].startswith("-") else UNKNOWN
    problem = shell.check_path(target, "folder")
    shell.folders = shell.find(target)
    return problem


def _record_run(shell: Shell, words: list[str]) -> None:
    """Record that a program may have written files. A Python program does not write the script that it runs."""
    shell.has_run_programs = True
    if any(re.search(r"python|torchrun|accelerate|deepspeed", word) for word in words):
        words = [word for word in words if not word.endswith(".py")]
    shell.written += " " + " ".join(words)


def _unwrap(shell: Shell, words: list[str]) -> list[str]:
    """Return the command behind srun, env and the like, or [] if it may run in another folder or environment."""
    while words:
        name = Path(words[0]).name
        if name == "srun":
            words = _skip_srun_flags(words[1:])
        elif name in ("time", "nohup", "exec", "env"):
            words = words[1:]
            while words and ASSIGNMENT.fullmatch(words[0]):
                variable, _, value = words[0].partition("=")
                shell.assign(variable, None if "'" in value else f"'{value}'")
                words = words[1:]
        elif [name, *words[1:2]] == ["rankwise", "watch"] and "--" in words:
            words = words[words.index("--") + 1 :]
        elif words[0].startswith("-"):
            return []
        else:
            break
    return words


def _skip_srun_flags(words: list[str]) -> list[str]:
    while words and words[0].startswith("-"):
        name, has_value, _ = words[0].partition("=")
        if not name.startswith("--") and not SRUN_FLAG_WITHOUT_VALUE.fullmatch(name):
            name, has_value = words[0][:2], words[0][2:]
        if SRUN_FLAG_WITHOUT_VALUE.fullmatch(name):
            words = words[1:]
        elif SRUN_FLAG_WITH_VALUE.fullmatch(name):
            words = words[1:] if has_value else words[2:]
        else:
            return []
    return words
