"""Cutting a bash script into simple commands, and telling which of them are sure to run."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from rankwise.doctor.script_text import split_lines

GAP = re.compile(r"(?:[ \t]|\\\n)*(?:#[^\n]*)?")
REDIRECTION = re.compile(r"\d*(?:<<<|<<-?|>>|[<>]&|>\||[<>](?!\())|&>>?")
OPERATOR = re.compile(r"&&|\|\||;;&?|\|&|[;&|()\n]")
ASSIGNMENT = re.compile(r"(?P<name>[A-Za-z_]\w*)(?P<operator>(\[[^\]]*\])?\+?=)(?P<value>.*)", re.DOTALL)
WORD_PIECE = re.compile(
    r"""\\(?P<escaped>.)|(?P<quote>["'])|\$(?P<name>[A-Za-z_]\w*)|\$\{(?P<braced>\w+)\}|(?P<plain>.)""", re.DOTALL
)
CLOSING = {"(": ")", "{": "}", '"': '"', "'": "'", "`": "`"}

BLOCK_STARTS = ("if", "case", "while", "until", "select", "for", "{")
BLOCK_ENDS = ("fi", "esac", "done", "}")
OTHER_KEYWORDS = ("then", "else", "elif", "do", "!")
ALWAYS_ENTERED = ("for", "(", "{")
TESTS = ("[", "[[", "test", "command", "type", "which", "hash", "grep", "false", "(")


@dataclass
class Command:
    """A simple command. Its words are as they were written, with their quotes."""

    line: int
    words: list[str] = field(default_factory=list)
    redirected: list[str] = field(default_factory=list)  # the words after < and >
    word_lines: list[int] = field(default_factory=list)  # the line on which each word starts
    ending: str = "\n"  # the operator after it
    is_optional: bool = False  # it may not run, or the script expects that it may fail
    is_nested: bool = False  # it is in a block, a pipe or the background, so what it sets may not last


def read_commands(text: str) -> list[Command]:
    """Return a script's commands, up to a quote that is never closed. A function's header is `function NAME`."""
    commands = []
    blocks: list[str] = []
    before = Command(0)  # the last command of the same list, if it ends in an operator such as &&
    is_after_test = False
    is_function_next = False
    for command in _split(text):
        while command.words and command.words[0] in (*BLOCK_STARTS, *BLOCK_ENDS, *OTHER_KEYWORDS):
            keyword = command.words.pop(0)
            command.word_lines.pop(0)
            if keyword in BLOCK_ENDS:
                del blocks[-1:]
            elif keyword in BLOCK_STARTS:
                is_conditional = is_function_next or is_after_test or before.ending == "||"
                blocks.append("if" if is_conditional else keyword)
                is_function_next = False
            if keyword in ("for", "select", "case"):
                command.words.insert(0, keyword)
                command.word_lines.insert(0, command.line)
                break

        is_pattern = "case" in blocks and command.ending in (")", "|") and blocks[-1] != "("
        if command.words and not is_pattern:
            if command.ending == "(" and command.words[0] not in ("function", "for", "[["):
                command.words.insert(0, "function")
                command.word_lines.insert(0, command.line)
            is_function_next = command.words[0] == "function"
            may_be_skipped = is_after_test or before.ending == "||" or not set(blocks) <= set(ALWAYS_ENTERED)
            command.is_optional = may_be_skipped or command.ending == "||"
            command.is_nested = may_be_skipped or bool(blocks) or command.ending in ("|", "&") or before.ending == "|"
            if before.ending == "||" and command.words[0] == "exit":  # so the failure is not expected after all
                before.is_optional = before.is_nested
            commands.append(command)
            if is_function_next and command.words[-1] == "{":
                blocks.append("if")
                is_function_next = False

        if command.ending == "(":
            is_conditional = is_after_test or before.ending == "||" or (is_function_next and not command.words)
            blocks.append("if(" if is_conditional else "(")
        elif command.ending == ")" and blocks[-1:] in (["("], ["if("]):
            blocks.pop()
        if command.words or command.ending != "\n":  # a list goes on over the line break after &&
            is_test = not command.words or command.words[0] in TESTS or command.words[-1] == "]]"
            is_after_test = command.ending in ("&&", "||") and (is_after_test or is_test or command.ending == "||")
            before = command
        elif before.ending not in ("&&", "||", "|"):
            before = command
    return commands


def expand(word: str, variables: Mapping[str, str]) -> list[str] | None:
    """Return the words that bash makes of a word, or None if it has a pattern, a command or an unknown variable."""
    if word == "~" or word.startswith("~/"):
        word = "${HOME}" + word[1:]
    words = [""]
    quote = ""
    for piece in WORD_PIECE.finditer(word):
        name = piece["name"] or piece["braced"]
        if quote == "'" and piece[0] == "\\'":  # a backslash means nothing there
            words[-1] += "\\"
            quote = ""
        elif piece["quote"] and quote in ("", piece["quote"]):
            quote = "" if quote else piece["quote"]
        elif quote == "'":
            words[-1] += piece[0]
        elif name:
            if name not in variables or (not quote and re.search(r"[*?\[]", variables[name])):
                return None
            first, *others = [variables[name]] if quote else re.split(r"\s+", variables[name])
            words[-1] += first
            words += others
        elif piece["escaped"]:
            if quote and piece["escaped"] not in '$`"\\\n':
                words[-1] += "\\"
            words[-1] += piece["escaped"].replace("\n", "")
        elif piece[0] in "$`\0" or (not quote and piece[0] in "*?[{(") or (piece[0] == "~" and not piece.start()):
            return None
        else:
            words[-1] += piece[0]
    return [each for each in words if each or re.search("[\"']", word)]


def _split(script: str) -> Iterator[Command]:
    """Yield the words between the script's operators, even if there are none."""
    lines = split_lines(script)
    text = "\n".join(line.text for line in lines) + "\n\n"  # the last line may end in a backslash
    position = 0
    line_index = 0
    command = Command(1)
    is_redirected = False
    while position < len(text):
        gap = GAP.match(text, position)
        start = gap.end() if gap else position
        line_index += text.count("\n", position, start)
        number = lines[min(line_index, len(lines) - 1)].number
        if not command.words:
            command.line = number

        redirection = REDIRECTION.match(text, start)
        operator = OPERATOR.match(text, start)
        if redirection:
            position = redirection.end()
            is_redirected = True
        elif operator:
            position = operator.end()
            command.ending = operator[0]
            yield command
            command = Command(number)
            is_redirected = False
        else:
            position = _find_word_end(text, start)
            if position == len(text):
                return
            if is_redirected:
                command.redirected.append(text[start:position])
            else:
                command.words.append(text[start:position])
                command.word_lines.append(number)
            is_redirected = False
        line_index += text.count("\n", start, position)


def _find_word_end(text: str, start: int) -> int:
    """Return the index after the word at `start`. That is the text's length if a quote or a bracket stays open."""
    awaited: list[str] = []  # the characters that close what is open
    index = start
    while index < len(text):
        character = text[index]
        inside = awaited[-1] if awaited else ""
        before = text[index - 1] if index > start else " "
        opens_bracket = (character in "({" and before == "$") or (
            character == "(" and (inside == ")" or (not inside and before in "=<>@!+*?"))
        )
        if character == inside:
            awaited.pop()
        elif inside == "'":
            pass
        elif character == "\\":
            index += 1
        elif opens_bracket or character in '"`' or (character == "'" and inside != '"'):
            awaited.append(CLOSING[character])
        elif character == "#" and inside == ")" and before.isspace():  # a comment in an array
            index = text.index("\n", index)
        elif not inside and character in " \t\n;&|()<>" and index > start:
            return index
        index += 1
    return len(text)
