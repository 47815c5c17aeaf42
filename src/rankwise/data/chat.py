"""Turning a record of a corpus into plain text, or into a prompt and its response.

Corpora name their fields in many ways. docs/lens-fitting.md lists the formats that this module knows.
"""

import json
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from rankwise.errors import ignore

FORMATS = ("auto", "text", "messages", "prompt-response", "rollout", "question-answer", "prompt-only")
TEXT_KEYS = ("text", "content")
CHAT_KEYS = ("messages", "conversations", "conversation")
PROMPT_KEYS = ("prompt", "source_prompt", "question", "problem", "instruction", "query", "input")
RESPONSE_KEYS = ("response", "completion", "output", "responses", "completions", "generations")
ANSWER_KEYS = ("solution", "answer")  # a worked answer in some corpora, and a bare label in others
LABELLED_KEYS = ("reward_model", "source_prompt")  # they mark DAPO-Math, where `solution` is always a label
ROLLOUT_KEYS = ("gts", "step")  # they mark the rollouts that verl writes
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
MESSAGE_KEYS = ({"role", "content"}, {"from", "value"}, {"role", "tool_calls"})
ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}

WORD = re.compile(r"(?<![\\\w])[^\W\d_]{2,}")  # not a TeX command, and not a variable of one letter
IDEOGRAPH = re.compile("[\u3040-\u9fff]")
# An answer that reaches one of these is a worked answer, and not a label.
MIN_WORDS = 6
MIN_IDEOGRAPHS = 12
MIN_STEPS = 2

Record = dict[str, Any]


class Turn(NamedTuple):
    role: str
    content: str


Turns = tuple[Turn, ...]


class Unusable(Exception):
    """A record cannot be used. The message is the reason, written to follow "Skipped 12: "."""


@dataclass(frozen=True)
class Example:
    """Either plain `text`, or a `prompt` that may have a `response`."""

    text: str = ""
    prompt: Turns | str = ""  # a string has been through a chat template already
    response: str = ""
    from_answer: bool = False  # the response comes from a field that may also hold labels


def examples_in(record: Record, corpus_format: str) -> list[Example]:
    """Return an example for each response in a record, or one if it has none. `corpus_format` is one of FORMATS."""
    record = clean_fields(record)
    text = first_filled(record, TEXT_KEYS)
    chat = decode_messages(first_filled(record, CHAT_KEYS))

    may_be_text = corpus_format in ("auto", "prompt-only") and text and not chat
    if corpus_format == "text" or (may_be_text and not _has_prompt_and_response(record)):
        if not isinstance(text, str):
            raise Unusable("no text")
        return [Example(text=text)]

    if chat and corpus_format in ("auto", "messages", "prompt-only"):
        turns, response = _split_chat(turns_of(chat), corpus_format)
        turns = _with_system_prompt(record, turns)
        if response is not None:
            return [Example(prompt=turns, response=response)]
        return _with_responses(record, turns, corpus_format)

    if corpus_format == "messages":
        raise Unusable("no messages")
    return _with_responses(record, find_prompt(record, corpus_format), corpus_format)


def clean_fields(record: Record) -> Record:
    """Drop null fields and lower the names. Parquet gives every record every column, and spreadsheets use capitals."""
    return {key.strip().lower(): value for key, value in record.items() if value is not None}


def turns_of(messages: Any) -> Turns:
    """Convert a list of messages, in OpenAI's format or in ShareGPT's, to turns."""
    if not _is_list_of_dicts(messages):
        raise Unusable("messages that are not a list of roles and contents")
    turns = []
    for message in messages:
        role = message.get("role") or message.get("from")
        content: Any = message.get("content") or message.get("value") or ""
        if _is_list_of_dicts(content):
            parts = [part.get("text") for part in content]
            if all(isinstance(part, str) for part in parts):
                content = "".join(parts)
        if not isinstance(role, str) or not isinstance(content, str):
            raise Unusable("a message without a role, or with more than text")
        role = role.lower()
        turns.append(Turn(ROLES.get(role, role), content))
    return tuple(turns)


def reasoning_key(record: Record) -> str | None:
    """Return the name of a separate field for reasoning, in the record or in one of its messages."""
    places = [record]
    for value in map(decode_messages, record.values()):
        if starts_with_dict(value):
            places += [message for message in value if isinstance(message, dict)]
    for place in places:
        for key in REASONING_KEYS:
            if place.get(key):
                return key
    return None


def _split_chat(turns: Turns, corpus_format: str) -> tuple[Turns, str | None]:
    """Return the turns before the assistant's last one, and the content of that turn. None means no response."""
    assistant_turns = [index for index, turn in enumerate(turns) if turn.role == "assistant"]
    if not assistant_turns:
        return turns, None
    last = assistant_turns[-1]
    if corpus_format == "prompt-only" and last < len(turns) - 1:  # the chat ends with a new question
        return turns, None
    if last == 0:
        raise Unusable("no turn before the assistant's")
    return turns[:last], turns[last].content


def find_prompt(record: Record, corpus_format: str) -> Turns | str:
    """Return the prompt of a record that is not a chat."""
    keys: tuple[str, ...] = PROMPT_KEYS
    if corpus_format == "rollout":
        keys = ("input", *PROMPT_KEYS)
    prompt = decode_messages(first_filled(record, keys))
    if isinstance(prompt, list):
        return _with_system_prompt(record, turns_of(prompt))
    if not isinstance(prompt, str):
        raise Unusable("no text, messages or prompt")

    looks_like_rollout = prompt is record.get("input") and any(key in record for key in ROLLOUT_KEYS)
    if corpus_format == "rollout" or looks_like_rollout:
        return prompt
    if prompt is record.get("instruction"):
        context = first_filled(record, ("input", "context"))
        if isinstance(context, str):
            prompt = f"{prompt}\n\n{context}"
    return _with_system_prompt(record, (Turn("user", prompt),))


def _with_system_prompt(record: Record, turns: Turns) -> Turns:
    """Put the record's system prompt before the turns, unless they begin with one."""
    system = first_filled(record, ("system", "system_prompt"))
    if isinstance(system, str) and turns[0].role != "system":
        return (Turn("system", system), *turns)
    return turns


def _with_responses(record: Record, prompt: Turns | str, corpus_format: str) -> list[Example]:
    """Pair a prompt with each of the record's responses, or else with its worked answer, or else with nothing."""
    if corpus_format != "question-answer":
        responses = _find_responses(record)
        if responses:
            return [Example(prompt=prompt, response=response) for response in responses]

    has_only_labels = any(key in record for key in LABELLED_KEYS)
    if corpus_format in ("auto", "question-answer") and not has_only_labels:
        for key in ANSWER_KEYS:
            answer = record.get(key)
            if isinstance(answer, str) and is_worked(answer):
                return [Example(prompt=prompt, response=answer, from_answer=True)]
    return [Example(prompt=prompt)]


def _find_responses(record: Record) -> list[str]:
    responses = decode_messages(first_filled(record, RESPONSE_KEYS))
    if starts_with_dict(responses):  # a completion in the form of a chat
        answers = [turn.content for turn in turns_of(responses) if turn.role == "assistant"]
        responses = answers[:1]
    elif not isinstance(responses, list):
        responses = [responses]
    return [response for response in responses if isinstance(response, str) and response.strip()]


def is_worked(answer: str) -> bool:
    """Check whether an answer has a sentence or several steps. A label such as \\frac{1}{2} has neither."""
    steps = [line for line in answer.splitlines() if "=" in line or line.startswith("####")]
    return (
        len(WORD.findall(answer)) >= MIN_WORDS
        or len(IDEOGRAPH.findall(answer)) >= MIN_IDEOGRAPHS
        or len(steps) >= MIN_STEPS
    )


def _has_prompt_and_response(record: Record) -> bool:
    """Check for both fields. They win over `text`, which in Alpaca only repeats them."""
    return bool(first_filled(record, PROMPT_KEYS) and first_filled(record, RESPONSE_KEYS))


def first_filled(record: Record, keys: tuple[str, ...]) -> Any:
    """Return the value of the first of these fields that is not empty or blank, or None."""
    for key in keys:
        value = record.get(key)
        if value and not (isinstance(value, str) and value.isspace()):
            return value
    return None


def decode_messages(value: Any) -> Any:
    """Decode messages that are stored as a string of JSON, as in a CSV file. Return any other value unchanged."""
    if isinstance(value, str) and value.startswith("["):
        with ignore(ValueError, RecursionError):
            messages = json.loads(value)
            if messages and all(map(_is_message, messages)):
                return messages
    return value


def is_list_of_messages(value: Any) -> bool:
    """Decide whether a value is a list that begins with a message."""
    return starts_with_dict(value) and _is_message(value[0])


def _is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    return any(value.keys() >= keys for keys in MESSAGE_KEYS)


def _is_list_of_dicts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def starts_with_dict(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 0 and isinstance(value[0], dict)
