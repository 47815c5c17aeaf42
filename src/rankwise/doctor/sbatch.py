"""Finding the mistakes in an sbatch script before the job has waited in the queue. Nothing in the script is run."""

import os
import re
from dataclasses import replace
from pathlib import Path

from rankwise.doctor import task_counts
from rankwise.doctor.causes import verdict
from rankwise.doctor.preflight.programs import JobSize
from rankwise.doctor.preflight.shell import Shell
from rankwise.doctor.preflight.walk import Walk
from rankwise.doctor.script_text import (
    SbatchOption,
    ScriptLine,
    directive_words,
    read_options,
    runs_our_driver,
    split_lines,
)
from rankwise.errors import UserError
from rankwise.verdict import CauseId, Verdict

LOG_SUFFIX = re.compile(r"\.(out|err|log)(\.\w+)?$")
TYPICAL_LOG_LINE = re.compile(r"^(slurmstepd|srun: |sbatch: |Traceback)", re.MULTILINE)
SHELL_SHEBANG = re.compile(r"#!.*\b(ba|z|k|c|tc|da)?sh\b")
SCRIPT_SUFFIXES = (".sbatch", ".slurm", ".sh")
SCRIPT_FOLDERS = ("scripts", "jobs", "slurm", "sbatch")  # a script in one of these is often submitted from above

SHELL_SYNTAX = re.compile(r"\$[\w{(]|`|(^|[ =])~/")
INDENTED_DIRECTIVE = re.compile(r"\s+#SBATCH\s+-")
TYPOGRAPHIC_DASH = re.compile(r"#SBATCH\s*[\u2010-\u2015\u2212]")
LOOKS_LIKE_DIRECTIVE = re.compile(r"\s*#\s*!?(SBATCH|SBTACH|SBACH|SABTCH|BATCH)\s+-", re.IGNORECASE)
SWITCHED_OFF = re.compile(r"\s*#(\s|!)")

MAX_LINES_SHOWN = 8
MAX_SHOWN_LENGTH = 200


def is_script(start: str, name: str = "") -> bool:
    """Tell whether a file is a script, from the start of its text and from its name.

    The text alone is not enough, because a log may begin with a copy of its script.
    """
    if LOG_SUFFIX.search(name) or TYPICAL_LOG_LINE.search(start):
        return False
    if name.endswith(SCRIPT_SUFFIXES):
        return True
    lines = start.lstrip().splitlines()
    if not lines:
        return False
    if SHELL_SHEBANG.match(lines[0]):
        return True
    return lines[0].startswith("#") and "#SBATCH" in start


def diagnose_script(text: str, folder: Path | None = None, *, in_job_folder: bool = False) -> Verdict:
    """Return the verdict for a script's first mistake. Any other mistakes are listed at the end of its evidence.

    `folder` holds the script. `in_job_folder` says that it belongs to a job that rankwise has set up.
    """
    if not text.strip():
        raise UserError("The script is empty. Give the file that you pass to sbatch.")
    lines = split_lines(text)
    options = read_options(lines)
    # A relative path starts where sbatch is run. We assume that this is the current folder or the script's folder.
    start_folders = [Path.cwd()]
    if folder is not None:
        start_folders.append(folder.absolute())

    results = [_check_line_endings(text), _check_directives(lines)]
    is_ours = runs_our_driver(lines)
    if not is_ours:  # our driver runs srun itself, with the right counts
        results.append(task_counts.check(options, lines, start_folders))
    is_dry_run = is_ours and not in_job_folder
    if not is_dry_run:  # rankwise creates the log's folder when it really submits the job
        results.append(_check_log_folders(options, start_folders))

    findings = [result for result in results if result is not None]
    if not is_ours:
        has_count_mismatch = any(finding.cause == CauseId.TASK_COUNT_MISMATCH for finding in findings)
        findings += _check_commands(text, options, start_folders, counts_gpus=not has_count_mismatch)
    if not findings:
        summary = "The script shows no fault that can be found without running it."
        if is_dry_run:
            summary = "rankwise wrote this script, and it shows no fault. Submit it with rankwise, without --dry-run."
        return verdict(CauseId.HEALTHY, summary=summary, evidence=[f"{len(options)} options of sbatch were read"])
    mistakes = [finding for finding in findings if finding.cause != CauseId.UNKNOWN]
    doubts = [finding for finding in findings if finding.cause == CauseId.UNKNOWN]
    first, *others = mistakes + doubts
    notes = [_to_note(other) for other in others[:MAX_LINES_SHOWN]]
    return replace(first, evidence=[*first.evidence, *notes])


def check_script_in_log(lines: list[str]) -> Verdict | None:
    """Check the directives of a script that a job has copied into its log. `lines` are the log's."""
    for index, line in enumerate(lines):
        if line.startswith("#!"):
            return _check_directives(split_lines("\n".join(lines[index:])))
    return None


def _to_note(finding: Verdict) -> str:
    if finding.cause == CauseId.UNKNOWN:
        return f"perhaps also {finding.suspects[0]}: {finding.summary}"
    return f"also {finding.cause}: {finding.summary}"


def _check_commands(
    text: str, options: dict[str, SbatchOption], start_folders: list[Path], *, counts_gpus: bool
) -> list[Verdict]:
    """Look for broken lines, for missing files, programs, modules and packages, and for too many processes."""
    shell = Shell.start(_add_project_folders(start_folders))
    shell.apply_options(" ".join(option.evidence for option in options.values()))
    if "chdir" in options:
        shell.folders = shell.find(options["chdir"].value)

    size = None
    counts = task_counts.count_job(options)
    if counts_gpus and counts and counts.gpus and "exclusive" not in options:
        size = JobSize(counts.nodes, counts.gpus)
    walk = Walk(size)
    walk.read_script(shell, text)
    return [problem.to_verdict() for problem in walk.problems]


def _add_project_folders(start_folders: list[Path]) -> list[Path]:
    """Add the folders above the script's from which it may be submitted too, as in `sbatch jobs/train.sh`."""
    script_folder = start_folders[-1]
    above = [folder for folder in script_folder.parents if folder.is_relative_to(Path.cwd())]
    if script_folder.name in SCRIPT_FOLDERS and script_folder != Path.cwd():
        above.append(script_folder.parent)
    return list(dict.fromkeys([*start_folders, *above]))


def _check_line_endings(text: str) -> Verdict | None:
    """Look for the line endings of Windows, or of old Macs, which have only a carriage return."""
    has_windows_endings = "\r\n" in text
    has_mac_endings = "\r" in text and "\n" not in text
    if not has_windows_endings and not has_mac_endings:
        return None
    lines = [ScriptLine(number, line) for number, line in enumerate(text.split("\n"), start=1) if "\r" in line]
    first_text = lines[0].text.partition("\r")[0][:MAX_SHOWN_LENGTH]
    evidence = [f"line {lines[0].number}: {first_text}^M", f"{len(lines)} lines hold a carriage return"]
    return verdict(CauseId.CRLF_SCRIPT, evidence=evidence)


def _check_directives(lines: list[ScriptLine]) -> Verdict | None:
    """Look for directives that sbatch ignores, or does not read as their author meant."""
    checks = (
        (_find_late, "sbatch stops reading directives at the script's first command."),
        (_find_shell_syntax, "sbatch does not expand variables, commands or ~ in a directive, so they stay literal."),
        (_find_indented, "sbatch reads a directive only if #SBATCH starts its line."),
        (_find_typographic_dashes, "A directive starts with a typographic dash, not with the hyphens of an option."),
        (_find_misspelled, "sbatch reads only lines that start with exactly #SBATCH."),
    )
    for find, summary in checks:
        bad_lines = find(lines)[:MAX_LINES_SHOWN]
        if bad_lines:
            evidence = [f"line {line.number}: {line.text.rstrip()[:MAX_SHOWN_LENGTH]}" for line in bad_lines]
            return verdict(CauseId.SBATCH_DIRECTIVE_IGNORED, summary=summary, evidence=evidence)
    return None


def _find_late(lines: list[ScriptLine]) -> list[ScriptLine]:
    """Return the first command and the directives after it, if there are any."""
    commands = [line for line in lines if line.is_command]
    if not commands:
        return []
    late = [line for line in lines if line.is_directive and line.number > commands[0].number]
    if not late:
        return []
    return [commands[0], *late]


def _find_shell_syntax(lines: list[ScriptLine]) -> list[ScriptLine]:
    if runs_our_driver(lines):  # in a script of ours, a $ is really part of a name
        return []
    directives = [line for line in lines if line.is_directive]
    return [line for line in directives if SHELL_SYNTAX.search(" ".join(directive_words(line)))]


def _find_indented(lines: list[ScriptLine]) -> list[ScriptLine]:
    return [line for line in lines if INDENTED_DIRECTIVE.match(line.text)]


def _find_typographic_dashes(lines: list[ScriptLine]) -> list[ScriptLine]:
    return [line for line in lines if TYPOGRAPHIC_DASH.match(line.text)]


def _find_misspelled(lines: list[ScriptLine]) -> list[ScriptLine]:
    misspelled = [line for line in lines if LOOKS_LIKE_DIRECTIVE.match(line.text) and not line.is_directive]
    if any(line.is_directive for line in lines):
        # Next to correct directives, "# SBATCH" is how people switch one off on purpose.
        return [line for line in misspelled if not SWITCHED_OFF.match(line.text)]
    return misspelled


def _check_log_folders(options: dict[str, SbatchOption], start_folders: list[Path]) -> Verdict | None:
    """Check that Slurm will be able to create the files of --output and --error."""
    for name in ("output", "error"):
        if name not in options:
            continue
        log_folder = _log_folder(options[name].value, options)
        if log_folder is None:
            continue
        candidates = [start / log_folder for start in start_folders]
        # Unlike Path.is_dir, os.path.isdir does not raise an error if a parent folder may not be read.
        existing = [candidate for candidate in candidates if os.path.isdir(candidate)]  # noqa: PTH112
        if not existing:
            problem = f"{candidates[-1]} does not exist"
        elif not any(os.access(candidate, os.W_OK) for candidate in existing):
            problem = f"{existing[0]} is not writable"
        else:
            continue
        return verdict(CauseId.MISSING_LOG_DIR, evidence=[options[name].evidence, problem])
    return None


def _log_folder(pattern: str, options: dict[str, SbatchOption]) -> Path | None:
    """Return the folder of a log, with Slurm's patterns filled in. Return None if it cannot be checked."""
    if pattern == "/dev/null":
        return None
    path = Path(pattern)
    if "chdir" in options:
        path = options["chdir"].value / path

    values = {"%%": "%"}
    if os.environ.get("USER"):
        values["%u"] = os.environ["USER"]
    if "job-name" in options:
        values["%x"] = options["job-name"].value
    slurm_pattern = re.compile(r"%[%ux]")
    if any(used not in values for used in slurm_pattern.findall(str(path.parent))):
        return None
    folder = slurm_pattern.sub(lambda match: values[match[0]], str(path.parent))
    if re.search(r"[$~\0]", folder):
        return None
    return Path(folder)
