"""From a record, in any of the shapes that corpora come in, to plain text or to a prompt and its response."""

import json
import re
from dataclasses import dataclass
from typing import Any

from rankwise.errors import ignore

FORMATS = ("auto", "text", "messages", "prompt-response", "rollout", "question-answer", "prompt-only")
TEXT_KEYS = ("text", "content")
CHAT_KEYS = ("messages", "conversations", "conversation")
PROMPT_KEYS = ("prompt", "source_prompt", "question", "problem", "instruction", "query", "input")
RESPONSE_KEYS = ("response", "completion", "output", "responses", "completions", "generations")
ANSWER_KEYS = ("solution", "answer")  # a worked answer in some corpora, and a bare label in others
LABELLED_KEYS = ("reward_model", "source_prompt")  # of DAPO-Math, where `solution` is always the label
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
WORD = re.compile(r"(?<![\\\w])[^\W\d_]{2,}")  # not a TeX command, nor a variable
IDEOGRAPH = re.compile("[\u3040-\u9fff]")

Record = dict[str, Any]
Turns = tuple[tuple[str, str], ...]  # role and content


class Unusable(Exception):
    """The message completes "12 records were skipped: ..."."""


@dataclass(frozen=True)
class Example:
    text: str = ""
    prompt: Turns | str = ""  # a string has been through a chat template already
    response: str = ""
    from_answer: bool = False  # the response is a field that may also hold labels


def examples_in(record: Record, shape: str) -> list[Example]:
    """One for each response. `shape` is one of FORMATS."""
    # Parquet gives every record every column, and spreadsheets capitalise.
    record = {key.strip().lower(): value for key, value in record.items() if value is not None}
    text, chat = _first(record, TEXT_KEYS), _unpacked(_first(record, CHAT_KEYS))
    if shape == "text" or (shape in ("auto", "prompt-only") and text and not chat and not _is_exchange(record)):
        if not isinstance(text, str):
            raise Unusable("no text")
        return [Example(text=text)]
    if chat and shape in ("auto", "messages", "prompt-only"):
        turns = turns_of(chat)
        last = max((place for place, (role, _) in enumerate(turns) if role == "assistant"), default=len(turns))
        if shape == "prompt-only" and last < len(turns) - 1:  # the user has the last word
            last = len(turns)
        if last == 0:
            raise Unusable("no turn before the assistant's")
        prompt: Turns | str = _with_system(record, turns[:last])
        if last < len(turns):
            return [Example(prompt=prompt, response=turns[last][1])]
    elif shape == "messages":
        raise Unusable("no messages")
    else:
        prompt = _prompt(record, shape)

    if shape != "question-answer" and (responses := _responses(_unpacked(_first(record, RESPONSE_KEYS)))):
        return [Example(prompt=prompt, response=response) for response in responses]
    if shape in ("auto", "question-answer") and not any(key in record for key in LABELLED_KEYS):
        for answer in (record.get(key) for key in ANSWER_KEYS):
            if isinstance(answer, str) and is_worked(answer):
                return [Example(prompt=prompt, response=answer, from_answer=True)]
    return [Example(prompt=prompt)]


def reasoning_key(record: Record) -> str | None:
    """The field, of the record or of one of its messages, that keeps reasoning apart from the text. It is not read."""
    lists = (value for value in map(_unpacked, record.values()) if isinstance(value, list))
    holders = [record, *(each for value in lists if value and isinstance(value[0], dict) for each in value)]
    filled = (key for each in holders if isinstance(each, dict) for key in REASONING_KEYS if each.get(key))
    return next(filled, None)


def is_worked(answer: str) -> bool:
    """Whether it has a sentence's worth of words, or steps on several lines. A label such as \\frac{1}{2} has not."""
    steps = [line for line in answer.splitlines() if "=" in line or line.startswith("####")]
    return len(WORD.findall(answer)) >= 6 or len(IDEOGRAPH.findall(answer)) >= 12 or len(steps) >= 2


def _first(record: Record, keys: tuple[str, ...]) -> Any:
    filled = (value for value in map(record.get, keys) if (value.strip() if isinstance(value, str) else value))
    return next(filled, None)


def _is_exchange(record: Record) -> bool:
    """Alpaca has both the parts and their concatenation as `text`."""
    return bool(_first(record, PROMPT_KEYS) and _first(record, RESPONSE_KEYS))


def _prompt(record: Record, shape: str) -> Turns | str:
    prompt = _unpacked(_first(record, ("input", *PROMPT_KEYS) if shape == "rollout" else PROMPT_KEYS))
    if isinstance(prompt, list):
        return _with_system(record, turns_of(prompt))
    if not isinstance(prompt, str):
        raise Unusable("no text, messages or prompt")
    if shape == "rollout" or (prompt is record.get("input") and record.keys() & {"gts", "step"}):
        return prompt
    if prompt is record.get("instruction") and isinstance(more := _first(record, ("input", "context")), str):
        prompt = f"{prompt}\n\n{more}"
    return _with_system(record, (("user", prompt),))


def _with_system(record: Record, turns: Turns) -> Turns:
    system = _first(record, ("system", "system_prompt"))
    return (("system", system), *turns) if isinstance(system, str) and turns[0][0] != "system" else turns


def _unpacked(value: Any) -> Any:
    """Messages that were stored as a string of JSON, as a CSV file must. Anything else is left as it is."""
    if isinstance(value, str) and value.startswith("["):
        with ignore(ValueError, RecursionError):
            if (messages := json.loads(value)) and all(map(_is_message, messages)):
                return messages
    return value


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and (value.keys() >= {"role", "content"} or value.keys() >= {"from", "value"})


def _responses(value: Any) -> list[str]:
    if isinstance(value, list) and value and isinstance(value[0], dict):  # a completion in the form of a chat
        value = [content for role, content in turns_of(value) if role == "assistant"][:1]
    return [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, str) and each.strip()]


def turns_of(messages: Any) -> Turns:
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise Unusable("messages that are not a list of roles and contents")
    turns = []
    for message in messages:
        role, content = message.get("role") or message.get("from"), message.get("content") or message.get("value") or ""
        if isinstance(content, list) and all(isinstance(part, dict) for part in content):
            parts = [part.get("text") for part in content]
            content = "".join(parts) if all(isinstance(part, str) for part in parts) else None
        if not isinstance(role, str) or not isinstance(content, str):
            raise Unusable("a message without a role, or with more than text")
        turns.append((ROLES.get(role.lower(), role.lower()), content))
    return tuple(turns)
