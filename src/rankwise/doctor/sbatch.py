"""What is wrong with an sbatch script, found before it has cost a day in the queue. Nothing in it is run."""

import os
import re
import shlex
from pathlib import Path

from rankwise.doctor import task_counts
from rankwise.doctor.causes import verdict
from rankwise.errors import UserError
from rankwise.verdict import CauseId, Verdict

SHORT = {"o": "output", "e": "error", "D": "chdir", "N": "nodes", "n": "ntasks", "G": "gpus", "J": "job-name"}
MISSPELT = re.compile(r"(?i)\s*#\s*!?(SBATCH|SBTACH|SBACH|SABTCH|BATCH)\s+-")
HEREDOC = re.compile(r"(?<!<)<<-?\s*['\"\\]?([A-Za-z_]\w*)")
Numbered = list[tuple[int, str]]


def is_script(start: str, name: str = "") -> bool:
    """A log may begin with a copy of its script, so the name counts too."""
    if re.search(r"\.(out|err|log)(\.\w+)?$", name) or re.search(r"(?m)^(slurmstepd|srun: |sbatch: |Traceback)", start):
        return False
    lines = start.lstrip().splitlines() or [""]
    shell = bool(re.match(r"#!.*\b(ba|z|k|c|tc|da)?sh\b", lines[0]))
    return shell or (lines[0].startswith("#") and "#SBATCH" in start) or name.endswith((".sbatch", ".slurm", ".sh"))


def diagnose_script(text: str, folder: Path | None = None) -> Verdict:
    """`folder` is the script's own. Faults beyond the first are listed after its evidence."""
    if not text.strip():
        raise UserError("The script is empty. Give the file that you pass to sbatch.")
    lines = _outside_heredocs(text)
    options = _options(lines)
    folders = list(dict.fromkeys([Path.cwd(), *([folder.absolute()] if folder else [])]))
    checks = (
        _line_endings(text),
        _ignored(lines),
        task_counts.check(options, lines, folders),
        _log_folder(options, folders),
    )
    faults = sorted(filter(None, checks), key=lambda found: found.cause == CauseId.UNKNOWN)
    if not faults:
        summary = "The script's line endings, directives, log folder and task counts show no fault."
        return verdict(CauseId.HEALTHY, summary=summary, evidence=[f"{len(options)} options of sbatch were read"])
    faults[0].evidence.extend(
        f"also {other.cause}: {other.summary}" for other in faults[1:] if other.cause != CauseId.UNKNOWN
    )
    return faults[0]


def check_echo(lines: list[str]) -> Verdict | None:
    """For a log into which the job has copied its script."""
    start = next((at for at, line in enumerate(lines) if line.startswith("#!")), None)
    return None if start is None else _ignored(_outside_heredocs("\n".join(lines[start:])))


def _outside_heredocs(text: str) -> Numbered:
    """A script that writes another holds directives that are not its own."""
    lines, until = [], None
    for number, line in enumerate(text.replace("\r\n", "\n").split("\n"), 1):
        if until is None:
            lines.append((number, line))
            until = found[1] if _is_command(line) and (found := HEREDOC.search(line)) else None
        elif line.strip() == until:
            until = None
    return lines


def _is_command(line: str) -> bool:
    return bool(line.strip()) and not line.lstrip().startswith("#")


def _words(directive: str) -> list[str]:
    text = directive.removeprefix("#SBATCH")
    try:
        return shlex.split(text, comments=True)
    except ValueError:
        return text.split()


def _options(lines: Numbered) -> dict[str, tuple[str, str]]:
    """The value of each option that sbatch reads, and the line that gives it."""
    options = {}
    for number, line in lines:
        if _is_command(line):
            break
        if line.startswith("#SBATCH"):
            for name, value in task_counts.flags(_words(line), SHORT).items():
                options[name] = (value, f"line {number}: {line.strip()}")
    return options


def _line_endings(text: str) -> Verdict | None:
    if "\r" not in text:
        return None
    lines = text.split("\n")
    bad = [
        f"line {number}: {line.partition(chr(13))[0][:200]}^M" for number, line in enumerate(lines, 1) if "\r" in line
    ]
    dos = "\r\n" in text or len(lines) == 1
    return verdict(CauseId.CRLF_SCRIPT, evidence=[bad[0], f"{len(bad)} lines hold a carriage return"]) if dos else None


def _ignored(lines: Numbered) -> Verdict | None:
    first = next(((number, line) for number, line in lines if _is_command(line)), None)
    directives = [(number, line) for number, line in lines if line.startswith("#SBATCH")]
    late = [(number, line) for number, line in directives if first and number > first[0]]
    shell = [
        (number, line) for number, line in directives if re.search(r"\$[\w{(]|`|(^|[ =])~/", " ".join(_words(line)))
    ]
    shell = [] if any(task_counts.runs_our_driver(line) for _, line in lines) else shell  # ours mean it literally
    stray = [(number, line) for number, line in directives if re.match(r"#SBATCH\s*[\u2010-\u2015\u2212]", line)]
    indented = [(number, line) for number, line in lines if re.match(r"\s+#SBATCH\s+-", line)]
    # Next to real directives, "# SBATCH" is how people switch one off.
    misspelt = [(n, line) for n, line in lines if MISSPELT.match(line) and not line.startswith("#SBATCH")]
    misspelt = [(n, line) for n, line in misspelt if not directives or not re.match(r"\s*#(\s|!)", line)]
    for faulty, summary in (
        ([first, *late] if first and late else [], "sbatch stops reading directives at the script's first command."),
        (shell, "sbatch does not expand variables, commands or ~ in a directive, so they stay literal."),
        (indented, "sbatch reads a directive only if #SBATCH starts its line."),
        (stray, "A directive starts with a typographic dash, not with the hyphens of an option."),
        (misspelt, "sbatch reads only lines that start with exactly #SBATCH."),
    ):
        if faulty:
            evidence = [f"line {number}: {line.rstrip()[:200]}" for number, line in faulty[:8]]
            return verdict(CauseId.SBATCH_DIRECTIVE_IGNORED, summary=summary, evidence=evidence)
    return None


def _log_folder(options: dict[str, tuple[str, str]], folders: list[Path]) -> Verdict | None:
    """A relative path starts where sbatch is run, which is taken to be here or beside the script."""
    for value, line in (options[name] for name in ("output", "error") if name in options):
        parent = Path(options.get("chdir", ("",))[0], value).parent
        if user := os.environ.get("USER"):
            parent = Path(str(parent).replace("%u", user))
        if name := options.get("job-name"):
            parent = Path(str(parent).replace("%x", name[0]))
        if value == "/dev/null" or "\0" in str(parent) or re.search(r"[$~]|%[ux]", str(parent)):
            continue
        # os.path's test, unlike Path's, survives a parent that may not be read.
        present = [folder / parent for folder in folders if os.path.isdir(folder / parent)]  # noqa: PTH112
        if not any(os.access(folder, os.W_OK) for folder in present):
            problem = f"{present[0]} is not writable" if present else f"{folders[-1] / parent} does not exist"
            return verdict(CauseId.MISSING_LOG_DIR, evidence=[line, problem])
    return None
