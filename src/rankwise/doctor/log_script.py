"""Finding the script of the job that wrote a log, and adding what it shows to the log's verdict."""

import glob
import re
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path

from rankwise.doctor import sbatch
from rankwise.doctor.script_text import ScriptLine, read_options, runs_our_driver, split_lines
from rankwise.errors import ignore
from rankwise.verdict import CauseId, Verdict

SUFFIXES = (".sbatch", ".slurm", ".sh", ".job", ".sl", ".batch", ".slrm", ".sub")
DEFAULT_LOG = re.compile(r"slurm-\d+(_\d+)?\.out")
# A shell's error about a line of Slurm's copy of the script, with the word that it failed at.
SHELL_ERROR = re.compile(r"slurm_script: (?:line )?(?P<number>\d{1,6}): +(?:cd: |source: )?(?P<word>[^\s:]*)")
# The directives that ask for what the job lacked.
DIRECTIVES = {
    CauseId.TIME_LIMIT: ("--time", re.compile(r"--time[= ]| -t ?\d")),
    CauseId.HOST_OOM: ("--mem", re.compile(r"--mem(-per-\w+)?[= ]")),
    CauseId.GPU_MISSING: ("GPUs", re.compile(r"--gres[= ]gpu|--gpus| -G ?\w")),
    CauseId.TASK_COUNT_MISMATCH: ("the number of tasks", re.compile(r"--ntasks|--nodes| -[nN] ?\d")),
}
MAX_SCRIPT_BYTES = 2**17
MAX_SCRIPTS_PER_FOLDER = 200
MAX_EDIT_SECONDS = 60  # a script that was changed later than this after its log may not be the one that ran


@dataclass(frozen=True)
class JobScript:
    path: Path
    lines: list[ScriptLine]

    def writes(self, log: Path) -> bool:
        """Tell whether a job of this script could have written the log."""
        if not any(line.is_directive for line in self.lines):
            return False
        options = read_options(self.lines)
        if "output" not in options and DEFAULT_LOG.fullmatch(log.name):
            return self.path.parent == log.parent
        job_name = options["job-name"].value if "job-name" in options else self.path.name
        patterns = [Path(options[name].value).name for name in ("output", "error") if name in options]
        return any(_fits(pattern.replace("%x", job_name), log.name) for pattern in patterns)


def find_script(log: Path) -> JobScript | None:
    """Return the script that writes a log with this name, if exactly one near the log or in the current folder does."""
    scripts = []
    with ignore(OSError):
        for folder in dict.fromkeys([log.parent, log.parent.parent, Path.cwd()]):
            scripts += [script for script in _read_scripts(folder) if script.writes(log)]
        if len(scripts) == 1 and scripts[0].path.stat().st_mtime <= log.stat().st_mtime + MAX_EDIT_SECONDS:
            return scripts[0]
    return None


def add_script(found: Verdict, script: JobScript) -> Verdict:
    """Quote the script's lines that the verdict is about. If sbatch ignored such a line, that is the cause."""
    if runs_our_driver(script.lines):
        return found
    if found.cause not in DIRECTIVES:
        return _quote(found, script, _find_failed_lines(found, script))

    subject, wanted = DIRECTIVES[found.cause]
    directives = [line for line in script.lines if "#SBATCH" in line.text.upper() and wanted.search(line.text)]
    first_command = min((line.number for line in script.lines if line.is_command), default=len(script.lines))
    in_effect = [line for line in directives if line.is_directive and line.number < first_command]
    if in_effect:
        return _quote(found, script, in_effect)
    mistake = sbatch.check_script_in_log([line.text for line in script.lines])
    if mistake and any(wanted.search(text) for text in mistake.evidence):
        evidence = [f"{script.path.name}, {text}" for text in mistake.evidence]
        return replace(mistake, evidence=evidence + found.evidence)
    note = f"{script.path.name} has no #SBATCH line for {subject}"
    return replace(found, evidence=[*found.evidence, note])


def _read_scripts(folder: Path) -> list[JobScript]:
    scripts = []
    with ignore(OSError):
        paths = (path for path in folder.iterdir() if path.suffix in SUFFIXES)
        for path in islice(paths, MAX_SCRIPTS_PER_FOLDER):
            with ignore(OSError):
                if path.is_file() and path.stat().st_size <= MAX_SCRIPT_BYTES:
                    scripts.append(JobScript(path, split_lines(path.read_text("utf-8", "replace"))))
    return scripts


def _fits(pattern: str, name: str) -> bool:
    """Tell whether a file's name fits one of Slurm's patterns, such as train-%j.out."""
    wildcards = re.sub(r"%\d*[AaJjnst]", "[0-9]*", glob.escape(pattern))
    wildcards = re.sub(r"%[Nu]", "*", wildcards)
    return fnmatchcase(name, wildcards)


def _find_failed_lines(found: Verdict, script: JobScript) -> list[ScriptLine]:
    """Return the line that the shell's first error is about. If an option was lost, the line above it is at fault."""
    by_number = {line.number: line for line in script.lines}
    for text in found.evidence:
        match = SHELL_ERROR.search(text)
        if match is None:
            continue
        line = by_number.get(int(match["number"]))
        if line is None or (match["word"] not in line.text and "$" not in line.text):
            return []  # this is not the script that ran
        if found.cause is CauseId.SCRIPT_ERROR and line.number - 1 in by_number:
            return [by_number[line.number - 1], line]
        return [line]
    return []


def _quote(found: Verdict, script: JobScript, lines: list[ScriptLine]) -> Verdict:
    quoted = [f"{script.path.name}, line {line.number}: {line.text.strip()}" for line in lines]
    return replace(found, evidence=[*found.evidence, *quoted])
