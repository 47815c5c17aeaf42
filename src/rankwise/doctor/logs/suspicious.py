"""Finding the lines that look like errors, although no pattern knows them. A verdict must not overlook them."""

import re

from rankwise.doctor.logs.parse import LogLine
from rankwise.doctor.logs.signs import Sign
from rankwise.doctor.logs.tracebacks import CONTINUES, WARNING

ERROR = re.compile(
    r"\b(ERROR|FATAL|CRITICAL|PANIC)\b|\w(Error|Exception)[:(]|^Traceback \(most|\bAbort(ed|ing)\b|core dumped"
    r"|(?i:(^|[:\]-] ?|fatal |an )(error|fatal|panic|exception)(:|!| in | occurred| while| \w+ing ))"
    r"|Permission denied|Read-only file system|Operation not permitted|Execution halted|: line \d+: |^make.*\*\*\*"
)
DOUBT = re.compile(
    r"(?i)\b(errors?|fail(ed|ure|s)|cannot|can't|could ?n[o']t|unable to|not found|no such|invalid|denied|missing"
    r"|does not exist|unsupported|not (available|supported)|exiting|refused)\b|\d: E "
)
# A measurement, a setting or a count of zero, as in "test error: 0.03", "on_error=skip" and "0 failed".
NO_PROBLEM = re.compile(
    r"(?i)\b(errors?|failed|failures?)( rate)?\W{1,4}([-+]?\d|none\b|nan\b)|\b(0|no|without) (\w+ )?(errors?|fail)"
    r"|(mean|median|squared?|absolute|relative|standard|std|train\w*|test|val\w*)[ _]error|error (rate|bars?|analysis)"
    r"|std_?err|--error|\berror=|pip's dependency resolver"
)
ANY_WARNING = re.compile(r"(?i)warn(ing)?s?\b|\[W\d* |^W\d{4} |\d: [WI] |^wandb: ")
UNKNOWN_KINDS = (Sign.PLAIN, Sign.BUSY, Sign.START, Sign.OWN_MESSAGE)
MAX_LINES = 3000  # that are searched, from the end
MAX_DOUBT_LINES = 100
MAX_DOUBT_CHARACTERS = 300  # a longer line is probably a sample of text
MAX_SHOWN = 3


def looks_like_error(line: LogLine) -> bool:
    """Return whether a line that no pattern knows clearly reports an error."""
    return _matches(ERROR, line) and not WARNING.search(line.message) and not CONTINUES.search(line.message)


def raises_doubt(line: LogLine) -> bool:
    """Return whether a line that no pattern knows has a word such as "cannot" or "failed"."""
    return len(line.message) <= MAX_DOUBT_CHARACTERS and _matches(DOUBT, line) and not is_warning(line)


def is_warning(line: LogLine) -> bool:
    """Return whether the line is a warning, or the line of source code that Python prints below one."""
    return bool(ANY_WARNING.search(line.message))


def list_suspicious(lines: list[LogLine]) -> list[LogLine]:
    """List the last few different lines that look most like errors, in their order."""
    recent = lines[-MAX_LINES:]
    found = [line for line in recent if looks_like_error(line) or (line.kind is Sign.SETBACK and not line.handled)]
    if not found:
        found = [line for line in recent[-MAX_DOUBT_LINES:] if raises_doubt(line)]
    by_template = {line.template: line for line in found}
    return list(by_template.values())[-MAX_SHOWN:]


def _matches(words: re.Pattern[str], line: LogLine) -> bool:
    if line.kind not in UNKNOWN_KINDS:
        return False
    return bool(words.search(line.message)) and not NO_PROBLEM.search(line.message)
