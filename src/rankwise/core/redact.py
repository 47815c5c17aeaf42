"""Keeping passwords and keys out of what is passed on to other people."""

import os
import re

MASK = "[hidden]"
SHORTEST = 6  # shorter values, such as the 1 of USE_TOKEN=1, are switches
PREFIX = 12  # of a value in a line that was cut short
# Not TOKENIZERS_PARALLELISM, max_tokens or "token 50257": the word ends the name, and a value is more than a number.
NAME = (
    r"(?:[\w.-]{0,60}[_.-])?(?:(?:api|access|secret|private|auth).?(?:key|token)|token|secret|credentials?|jwt|passphrase)"
    r"|\w{0,60}passw(?:or)?d|\w{1,60}_(?:key|pass|pwd|pat|auth|dsn|webhook)(?:_id|_url)?|\w{0,60}secret_\w{1,60}"
)
LABELLED = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"""((?<![\w.])(?:{NAME})['"]?\s?[=:]\s?)(?:"[^"]{{{SHORTEST},}}"|'[^']{{{SHORTEST},}}'|(?!\d{{1,9}}\b)\S{{{SHORTEST},}})""",
        rf"(--(?:{NAME}|key) )\S{{{SHORTEST},}}",
        r"(\b(?:bearer|authorization:\s*\w+) )[\w.+/=-]{8,}",
        r"(://)[^\s/@]+(?=@)",
        r"()\b(?-i:hf_[A-Za-z]{30}|gh[pousr]_\w{20}|github_pat_|sk-[\w-]{20}|xox[a-z]-|AKIA[A-Z0-9]{16}|eyJ[\w-]{10})[\w.-]*",
    )
]
RANDOM = re.compile(r"\b(?=\w*\d\w*\d)(?=\w*[A-Za-z])\w*[A-Za-z0-9]{24}\w*")
# Hiding a harmless word costs nothing, but refusing a job for one does, so these are narrower.
SURE_NAME = r"(?:\w*_)?(?:API_?KEY|ACCESS_KEY|SECRET_KEY|TOKEN|SECRET|PASSWORD)"
SURE = re.compile(
    rf"\b({SURE_NAME})=['\"]?[\w+-][\w+/=.-]{{15,}}|(--[\w-]*(?:api.?key|password))[= ]"
    r"|(--[\w-]*(?:token|key|secret))[= ]'?(?=\w*[0-9])[A-Za-z0-9]{24}|\bhf_[A-Za-z]{30}"
)


def in_environment() -> dict[str, str]:
    """By name. A path, such as that of a file of credentials, is no secret."""
    return {
        name: value
        for name, value in os.environ.items()
        if re.fullmatch(NAME, name, re.IGNORECASE) and len(value) >= SHORTEST and not value.startswith("/")
    }


def surely_in(text: str) -> list[str]:
    """The names of the secrets in the text."""
    known = in_environment().items()
    names = [name for name, value in known if re.fullmatch(SURE_NAME, name) and len(value) >= 16 and value in text]
    return names + [found[1] or found[2] or found[3] or "a Hugging Face token" for found in SURE.finditer(text)]


def without(text: str, values: list[str]) -> str:
    """The text without these values, or any other that it calls a secret or that has a known key's form."""
    for value in sorted(values, key=len, reverse=True):
        if value[:PREFIX] in text:
            text = re.sub(rf"{re.escape(value[:PREFIX])}\S*", MASK, text.replace(value, MASK))
    for pattern in LABELLED:
        text = pattern.sub(rf"\1{MASK}", text)
    return text


def without_random(text: str) -> str:
    """For a job's own output, which may hold keys that this process has never seen. Hashes go too."""
    return RANDOM.sub(MASK, text)
