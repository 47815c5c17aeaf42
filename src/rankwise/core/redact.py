"""Keeping passwords and keys out of what rankwise writes and prints. `find` alone decides what is a secret.

A wrong guess hides a word in a message, or refuses a job script. In this field "token" and "key" are everyday words,
so after such a label only a value that looks like a key counts.
"""

import os
import re
import string
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

MASK = "[hidden]"
MIN_LENGTH = 6  # shorter values, such as the 1 of USE_TOKEN=1, are switches
PREFIX = 12  # of a value in a line that was cut short
MAX_NAME_LENGTH = 80
NAME_CHARACTERS = string.ascii_letters + string.digits + "_.-"

# How a label ends. So TOKENIZERS_PARALLELISM and max_tokens are no labels.
LABEL_END = (
    r"(?:key(?:_id|_base)?|token|secret|pass(?:word|wd|phrase)?|pwd|pat|credentials?|auth|jwt|dsn|cookie"
    r"|sig(?:nature)?|webhook(?:_url)?)"
)
LABELLED = re.compile(
    rf"""(?P<word>{LABEL_END})(?:
        (?P<assigned> \\?['"]?\]?[ \t]{{0,40}}[=:][ \t]{{0,40}} )  # key=, "key": and environ["KEY"] =
        | \\?['"],\s{{0,40}}(?=\\?['"])  # the next item of a list, as in sys.argv
        | ['"]?[ \t]{{1,40}}(?:is[ ]|\\\r?\n[ \t]{{0,40}})?  # the next word of a command or a sentence
    )""",
    re.VERBOSE,
)
NAME = re.compile(rf"(?:^|[_.-]|[a-z](?=[A-Z]))(?i:{LABEL_END})$")
SURE_NAME = re.compile(
    r"(?:passw(?:or)?d|passphrase|secret|secret.?key.?base|credentials?|[_-](?:pass|pwd)|(?:api|access|secret|private"
    r"|auth|refresh|hf|hub|huggingface|github|gitlab|wandb|openai|license).?(?:key|token))$",
    re.IGNORECASE,
)
HARMLESS_NAME = re.compile(
    r"(?:^|[_.-])(?:(?:eos|bos|eot|eod|pad|unk|mask|sep|cls|end|start|stop|special|image|next|first|last|per).?token"
    r"|(?:text|sort|cache|input|output|label|data|column|field|loss|metric|primary|public|missing|unknown).?key"
    r"|(?:forward|backward|first|second).?pass)$",
    re.IGNORECASE,
)
VALUE = re.compile(r"""(?:\w{1,20}\()?b?\\?(?:"([^"\n]{1,4000}?)\\?"|'([^'\n]{1,4000}?)\\?')|([^\s'"]{1,1000})""")
# A path, a variable, a placeholder or code only says where a secret is. The rest are switches and numbers.
NO_SECRET = re.compile(
    r"(?:~?/|\.\.?/)[\w./ -]*$|\$[{(A-Z_]|[<{\[`*]|--[a-z]|[\w.]+[(\[]|(?:args|self|cfg|config|os)\.[\w.]+$"
    r"|(?i:disabled|enabled|required|default)$|\d{1,9}$|\d{1,9}\.\d{1,20}(?:e[+-]?\d{1,3})?[a-z]{0,2}$"
)
LIKE_KEY = re.compile(r"(?=.*[A-Za-z])(?=.{8})(?=.*\d.*\d|.*-.*-|[^_./]{20})[\w+][\w+/=.:~!@#%^*-]*", re.ASCII)
# A key is also what looks something up. Then it has words and short numbers, as in gpt2-124M and layers.12.mlp.
NAME_PART = r"[A-Za-z]{0,15}(?:\d{1,5}[A-Za-z]?)?"
LIKE_NAME = re.compile(rf"(?=.*\d){NAME_PART}(?:[_./-]{NAME_PART}){{1,20}}")
LIKE_KEY_IN_PROSE = re.compile(r"(?=.*[A-Za-z])(?=(?:.*\d){4})[\w+=-]{16,}", re.ASCII)
KNOWN_FORMS = {
    "a password in a URL": re.compile(r"://[^\s/@:]{0,200}:(?!\$[{(A-Z_])([^\s/]{1,500})@"),
    "a token in a URL": re.compile(r"://([\w.-]{20,500})@"),
    "a bearer token": re.compile(r"(?:earer|EARER) (?![a-z]{1,15}\b(?!-))([\w.+/=-]{8,})"),
    "an Authorization header": re.compile(r"""uthorization['"]?: {0,4}['"]?\w{1,20} (?![a-z]+ )([\w.+/=-]{8,})"""),
    "a key after `login`": re.compile(r"""wandb['",]{0,3} ['"]?login['",]{0,3} (?:--\w+ )?['"]?(\w[\w-]{15,})"""),
    "a private key": re.compile(r"BEGIN [A-Z ]{0,20}PRIVATE KEY-----\s*((?:[\w+/=\\]{16,}\s*)*[\w+/=\\]+)"),
    "a Hugging Face token": re.compile(r"(hf_[A-Za-z0-9]{30,})"),
    "a key of a known form": re.compile(
        r"((?:gh[pousr]_\w{20}|github_pat_\w|glpat-[\w-]{20}|sk-(?<!\wsk-)(?=[\w-]{0,99}\w{16})|xox[a-z]-\w|AKIA[A-Z0-9]{16}"
        r"|wandb_v1_\w|AIza[\w-]{35}|eyJ[\w-]{10,500}\.)[\w.-]*)"
    ),
}
RANDOM = re.compile(r"\b(?=\w*\d\w*\d)(?=\w*[A-Za-z])\w*[A-Za-z0-9]{24}\w*")

_remembered: dict[str, str] = {}  # the name of each value that `remember` was given


@dataclass(frozen=True)
class Secret:
    """The place of a secret in a text."""

    name: str  # what a message may call it
    start: int
    end: int


def find(text: str, known: dict[str, str] | None = None) -> list[Secret]:
    """Return the secrets in a text: known values, values that the text labels as secret, and keys of a known form.

    `known` has the name of each value. By default, these are the secrets that this process was given.
    """
    secrets = list(_find_labelled(text))
    for name, pattern in KNOWN_FORMS.items():
        secrets += [Secret(name, *match.span(1)) for match in pattern.finditer(text)]
    for value, name in (_known_values() if known is None else known).items():
        secrets += _find_value(text, value, name)
    return sorted(secrets, key=lambda secret: secret.start)


def without(text: str, values: Sequence[str] | None = None) -> str:
    """Hide the secrets in a text. `values` replaces the secrets that this process was given."""
    known = None if values is None else dict.fromkeys(values, "a secret")
    pieces = []
    position = 0
    for secret in find(text, known):
        if secret.start >= position:
            pieces += [text[position : secret.start], MASK]
        position = max(position, secret.end)
    return "".join(pieces) + text[position:]


def without_in(content: Any, key: str = "") -> Any:
    """Hide the secrets in nested settings. The key of a value is its label."""
    if isinstance(content, dict):
        return {name: without_in(value, str(name)) for name, value in content.items()}
    if isinstance(content, list):
        return [without_in(value, key) for value in content]
    if not isinstance(content, str):
        return content
    if _is_secret(key, content):
        return MASK
    return without(content)


def without_random(text: str) -> str:
    """Hide long random words, hashes included. A job's output may hold keys that this process has never seen."""
    return RANDOM.sub(MASK, text)


def remember(words: Sequence[str]) -> None:
    """Learn the secrets in a command, so that this process also hides them where they appear without their label."""
    for text in (repr(list(words)), *words):
        for secret in find(text, {}):
            if secret.end - secret.start >= MIN_LENGTH:
                _remembered[text[secret.start : secret.end]] = secret.name


def in_environment() -> dict[str, str]:
    """Return the environment's secrets by name."""
    return {name: os.environ[name] for name in os.environ if _is_label(name) and _is_secret(name, os.environ[name])}


def _known_values() -> dict[str, str]:
    return _remembered | {value: name for name, value in in_environment().items()}


@lru_cache(maxsize=1024)
def _is_label(name: str) -> bool:
    return bool(SURE_NAME.search(name) or NAME.search(name)) and not HARMLESS_NAME.search(name)


def _is_secret(name: str, value: str) -> bool:
    if len(value) < MIN_LENGTH or not _is_label(name) or NO_SECRET.match(value):
        return False
    if SURE_NAME.search(name):
        return True
    if name.lower().endswith("key") and LIKE_NAME.fullmatch(value):
        return False
    return bool(LIKE_KEY.fullmatch(value))


def _find_labelled(text: str) -> Iterator[Secret]:
    # This keeps the positions, and is several times as fast as a pattern that ignores the case.
    lower_case = text.encode("ascii", "replace").lower().decode()
    for label in LABELLED.finditer(lower_case):
        value = VALUE.match(text, label.end())
        name = _name_at(text, label)
        if value is None or not _is_label(name):
            continue
        start, end = value.span(value.lastindex or 0)
        if value[3]:
            end = start + len(_without_what_follows(value[3]))
        is_prose = label["assigned"] is None and not name.startswith("-")
        if is_prose and not LIKE_KEY_IN_PROSE.fullmatch(text, start, end):
            continue
        if _is_secret(name, text[start:end]):
            yield Secret(name, start, end)


def _name_at(text: str, label: re.Match[str]) -> str:
    """Return the whole name whose end has matched."""
    end = label.end("word")
    before = text[max(0, end - MAX_NAME_LENGTH) : end]
    return before[len(before.rstrip(NAME_CHARACTERS)) :]


def _without_what_follows(word: str) -> str:
    """Cut a value that has no quotes before the next parameter of a URL, and before punctuation."""
    return re.split(r"[&;,](?=[\w-]+=)", word)[0].rstrip(".,;:)]}`\\")


def _find_value(text: str, value: str, name: str) -> list[Secret]:
    if value[:PREFIX] not in text:
        return []
    pattern = re.escape(value)
    if value.isalpha() and len(value) < PREFIX:  # a weak password, such as "student", may be a part of any path
        pattern = rf"(?<![\w/.-]){pattern}(?![\w/-])"
    elif len(value) > PREFIX and "://" not in value:
        pattern += rf"|{re.escape(value[:PREFIX])}[\w+/=-]*"
    return [Secret(name, *match.span()) for match in re.finditer(pattern, text)]
