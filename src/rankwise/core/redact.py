"""Keeping passwords and keys out of what is passed on to other people."""

import os
import re

MASK = "[hidden]"
MIN_LENGTH = 6  # shorter values, such as the 1 of USE_TOKEN=1, are switches
PREFIX = 12  # of a value in a line that was cut short
# Not TOKENIZERS_PARALLELISM, max_tokens or "token 50257": the word ends the name, and a value is more than a number.
NAME = (
    r"(?:[\w.-]{0,60}[_.-])?(?:(?:api|access|secret|private|auth).?(?:key|token)|token|secret|credentials?|jwt|passphrase)"
    r"|\w{0,60}passw(?:or)?d|\w{1,60}_(?:key|pass|pwd|pat|auth|dsn|webhook)(?:_id|_url)?|\w{0,60}secret_\w{1,60}"
)
LABELLED = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"""((?<![\w.])(?:{NAME})['"]?\s?[=:]\s?)(?:"[^"]{{{MIN_LENGTH},}}"|'[^']{{{MIN_LENGTH},}}'|(?!\d{{1,9}}\b)\S{{{MIN_LENGTH},}})""",
        rf"(--(?:{NAME}|key) )\S{{{MIN_LENGTH},}}",
        r"(\b(?:bearer|authorization:\s*\w+) )[\w.+/=-]{8,}",
        r"(://)[^\s/@]+(?=@)",
        r"()\b(?-i:hf_[A-Za-z]{30}|gh[pousr]_\w{20}|github_pat_|sk-[\w-]{20}|xox[a-z]-|AKIA[A-Z0-9]{16}|eyJ[\w-]{10})[\w.-]*",
    )
]
RANDOM = re.compile(r"\b(?=\w*\d\w*\d)(?=\w*[A-Za-z])\w*[A-Za-z0-9]{24}\w*")
# Hiding a harmless word costs nothing, but refusing a job for one does, so these are narrower.
MIN_SURE_LENGTH = 16
SURE_NAME = r"(?:\w*_)?(?:API_?KEY|ACCESS_KEY|SECRET_KEY|TOKEN|SECRET|PASSWORD)"
SURE = re.compile(
    rf"\b({SURE_NAME})=['\"]?[\w+-][\w+/=.-]{{15,}}|(--[\w-]*(?:api.?key|password))[= ]"
    r"|(--[\w-]*(?:token|key|secret))[= ]'?(?=\w*[0-9])[A-Za-z0-9]{24}|\bhf_[A-Za-z]{30}"
)


def in_environment() -> dict[str, str]:
    """Return the environment's secrets by name. A path, such as that of a file of credentials, is no secret."""
    return {
        name: value
        for name, value in os.environ.items()
        if re.fullmatch(NAME, name, re.IGNORECASE) and len(value) >= MIN_LENGTH and not value.startswith("/")
    }


def surely_in(text: str) -> list[str]:
    """Return the names of what is surely a secret in the text."""
    names = []
    for name, value in in_environment().items():
        if re.fullmatch(SURE_NAME, name) and len(value) >= MIN_SURE_LENGTH and value in text:
            names.append(name)
    for match in SURE.finditer(text):
        names.append(match[match.lastindex] if match.lastindex else "a Hugging Face token")
    return names


def without(text: str, values: list[str]) -> str:
    """Hide these values, and any other that the text calls a secret or that has the form of a known key."""
    for value in sorted(values, key=len, reverse=True):
        if value[:PREFIX] in text:
            text = re.sub(rf"{re.escape(value[:PREFIX])}\S*", MASK, text.replace(value, MASK))
    for pattern in LABELLED:
        text = pattern.sub(rf"\1{MASK}", text)
    return text


def without_random(text: str) -> str:
    """Hide long random words, hashes included. A job's output may hold keys that this process has never seen."""
    return RANDOM.sub(MASK, text)
