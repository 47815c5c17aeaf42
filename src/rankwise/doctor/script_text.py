"""Reading the text of an sbatch script: its lines, its options and its commands.

This is not a shell. It understands just enough for the checks in sbatch.py and task_counts.py, and runs nothing.
"""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from rankwise.errors import ignore

SHORT_OPTIONS = {"o": "output", "e": "error", "D": "chdir", "N": "nodes", "n": "ntasks", "G": "gpus", "J": "job-name"}
HEREDOC_START = re.compile(r"(?<!<)<<-?\s*['\"\\]?([A-Za-z_]\w*)")
ASSIGNMENT = re.compile(r"(?:export +)?(?P<name>\w+)=(?P<value>\S*|\".*\"|'.*')")
# These commands may mention python or torchrun without starting it.
HARMLESS_COMMAND = re.compile(r"(echo|printf|which|pip|module)\b")
MAX_COMMAND_LENGTH = 5000
MAX_FILE_CHARACTERS = 2**18


@dataclass(frozen=True)
class ScriptLine:
    """A line of a script, or a command that starts at that line."""

    number: int  # from 1
    text: str

    @property
    def is_comment(self) -> bool:
        return self.text.lstrip().startswith("#")

    @property
    def is_command(self) -> bool:
        return bool(self.text.strip()) and not self.is_comment

    @property
    def is_directive(self) -> bool:
        return self.text.startswith("#SBATCH")


@dataclass(frozen=True)
class SbatchOption:
    """The value that a directive gives to an option."""

    value: str
    evidence: str  # the directive, with its line number


def read_start(path: Path) -> str:
    """Return the start of a file that a script names, or "" if it is not a plain file that can be read."""
    with ignore(OSError, ValueError):
        if path.is_file():
            with path.open(encoding="utf-8-sig", errors="replace") as file:
                return file.read(MAX_FILE_CHARACTERS)
    return ""


def split_lines(text: str) -> list[ScriptLine]:
    """Return a script's lines, without its here-documents. Those may hold the directives of another script."""
    lines = []
    heredoc_end = None
    for number, line_text in enumerate(text.replace("\r\n", "\n").split("\n"), start=1):
        if heredoc_end is not None:
            if line_text.strip() == heredoc_end:
                heredoc_end = None
            continue
        line = ScriptLine(number, line_text)
        lines.append(line)
        heredoc = HEREDOC_START.search(line_text)
        if heredoc and line.is_command:
            heredoc_end = heredoc[1]
    return lines


def read_options(lines: list[ScriptLine]) -> dict[str, SbatchOption]:
    """Return the options that sbatch reads, by their long names. It reads no further than the first command."""
    options = {}
    for line in lines:
        if line.is_command:
            break
        if line.is_directive:
            for name, value in parse_flags(directive_words(line), SHORT_OPTIONS).items():
                options[name] = SbatchOption(value, f"line {line.number}: {line.text.strip()}")
    return options


def directive_words(directive: ScriptLine) -> list[str]:
    """Return the words after #SBATCH, without a comment at the end."""
    return split_words(directive.text.removeprefix("#SBATCH"), comments=True)


def split_words(text: str, *, comments: bool = False) -> list[str]:
    """Split text into words as a shell does, or at spaces if a quote is not closed."""
    try:
        return shlex.split(text, comments=comments)
    except ValueError:
        return text.split()


def parse_flags(words: list[str], short_names: dict[str, str]) -> dict[str, str]:
    """Return the values of flags such as `--a=1`, `--a 1`, `-N2` and `-N 2`, by their long names."""
    flags = {}
    for word, next_word in zip(words, [*words[1:], ""], strict=False):
        separate_value = "" if next_word.startswith("-") else next_word
        if word.startswith("--"):
            name, has_value, value = word[2:].partition("=")
            if has_value:
                flags[name] = value
            else:
                flags[name] = separate_value
        elif word.startswith("-") and word[1:2] in short_names:
            attached_value = word[2:].lstrip("=")
            flags[short_names[word[1]]] = attached_value or separate_value
    return flags


def read_commands(lines: list[ScriptLine], variables: dict[str, str]) -> list[ScriptLine]:
    """Return the commands that may start a program, with `variables` and the script's own variables filled in."""
    variables = dict(variables)
    commands = []
    for line in _join_continued_lines(lines):
        without_comment = re.sub(r"\s#.*", "", line.text)
        text = _fill_in(without_comment[:MAX_COMMAND_LENGTH], variables)[:MAX_COMMAND_LENGTH]
        assignment = ASSIGNMENT.fullmatch(text)
        if assignment:
            variables[assignment["name"]] = assignment["value"].strip("\"'")
        elif not HARMLESS_COMMAND.match(text):
            commands.append(ScriptLine(line.number, text))
    return commands


def runs_our_driver(lines: list[ScriptLine]) -> bool:
    """Tell whether a script starts rankwise's Slurm driver, by its current name or by its name in version 0.1.0."""
    return any("rankwise _job driver" in line.text or "rankwise.cluster.driver" in line.text for line in lines)


def _join_continued_lines(lines: list[ScriptLine]) -> list[ScriptLine]:
    """Join each line that ends in a backslash to the next line, and leave out the comments."""
    joined = []
    unfinished = None
    for line in lines:
        if line.is_comment:
            continue
        if unfinished is None:
            current = ScriptLine(line.number, line.text.strip())
        else:
            current = ScriptLine(unfinished.number, f"{unfinished.text} {line.text.strip()}".strip())
        if current.text.endswith("\\"):
            unfinished = ScriptLine(current.number, current.text[:-1].rstrip())
        else:
            joined.append(current)
            unfinished = None
    return joined


def _fill_in(text: str, variables: dict[str, str]) -> str:
    """Replace $NAME and ${NAME} with their values. Unknown variables stay as they are."""
    return re.sub(r"\$\{?(\w+)\}?", lambda match: variables.get(match[1], match[0]), text)
