"""Finding the long commands that a lost or misplaced backslash has cut in two, or joined to the next one."""

import re

from rankwise.doctor.preflight.commands import Command
from rankwise.doctor.preflight.problem import Problem
from rankwise.verdict import CauseId

# An option, or one of Hydra's settings that cannot be a shell variable.
ARGUMENT = re.compile(r"""["']?(--?[A-Za-z]|\+\+?[A-Za-z_][\w./]*=|[A-Za-z_]\w*[./][\w./]+=)""")
GLUED_OPTION = re.compile(r"\w\\\n--\w[^\"']*$")
USUAL_COMMAND = re.compile(r"echo|srun|torchrun|python[\d.]*|conda|deactivate|date|wait")
FIX = (
    "End each line of a command, except its last, with a space and a backslash. Put nothing after the backslash, "
    "and no comment or empty line between the lines."
)


def find_broken_continuations(commands: list[Command], lines: list[str]) -> list[tuple[int, Problem]]:
    """Return each problem with the number of the line to repair. `lines` are all the lines of the script."""
    problems = []
    for before, command in zip([None, *commands], commands, strict=False):
        if command.words[0] == "exit" and not command.is_nested:  # people keep their notes below it
            break
        is_argument = ARGUMENT.match(command.words[0])
        if before and is_argument and before.ending == "\n" and not ARGUMENT.match(before.words[0]):
            problems.append(_explain_cut(before, command, lines))
        elif before and before.words[-1].endswith("\\ ") and before.words[0] != "echo":
            problems.append(_explain_cut(before, command, lines, is_certain=False))
        problems += _find_joined_lines(command, lines)
    return problems


def _explain_cut(before: Command, rest: Command, lines: list[str], *, is_certain: bool = True) -> tuple[int, Problem]:
    number = before.word_lines[-1] + before.words[-1].count("\n")
    text = lines[number - 1]
    if re.search(r"\\\s+#", text):
        reason = "has a comment after its backslash"
    elif re.search(r"\\\s+$", text):
        reason = "has a space after its backslash"
    elif not text.endswith("\\") or re.search(r"\s#", text):
        reason = "does not end in a backslash"
    elif lines[number].strip():
        reason = "is followed by a comment"
    else:
        reason = "is followed by an empty line"
    summary = f"Line {number} {reason}, so the command ends there."
    if is_certain:
        summary += f" It runs without {rest.words[0][:80]}, which bash takes for a new command on line {rest.line}."
    return number, Problem(CauseId.SCRIPT_ERROR, summary, FIX, is_certain)


def _find_joined_lines(command: Command, lines: list[str]) -> list[tuple[int, Problem]]:
    has_program = False
    for word, number in zip(command.words, command.word_lines, strict=True):
        if GLUED_OPTION.search(word):
            summary = f"Line {number} has no space before its backslash, so two arguments become one."
            return [(number, Problem(CauseId.SCRIPT_ERROR, summary, FIX))]
        if has_program and USUAL_COMMAND.fullmatch(word) and lines[number - 1].startswith(word):
            summary = f"Line {number - 1} ends in a backslash, so `{word}` on the next line becomes an argument."
            fix = "If that line is a command of its own, remove the backslash."
            return [(number - 1, Problem(CauseId.SCRIPT_ERROR, summary, fix, is_certain=False))]
        has_program = has_program or word.endswith(".py")
    return []
