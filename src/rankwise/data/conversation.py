"""Turning a record into entire conversations, with their tool calls and reasoning.

`chat.py` knows the shapes of records. It keeps only a prompt and its response, which is all that the lens needs.
"""

import json
from typing import Any, NamedTuple

from rankwise.data import chat
from rankwise.data.chat import Record, Unusable, clean_fields, decode_messages, first_filled, starts_with_dict

KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool")
TOOL_ROLES = ("observation", "function", "function_response", "ipython")  # other names for "tool"
CALL_ROLE = "function_call"  # ShareGPT's name for an assistant that calls a tool
WEIGHT_KEYS = ("weight", "train")
# All other keys of a message are passed on to the template as they are.
READ_KEYS = {"role", "from", "content", "value", "tool_calls", CALL_ROLE, *WEIGHT_KEYS, *chat.REASONING_KEYS}

# It has the strings `role` and `content`. It may have `reasoning_content`, `tool_calls` and `weight`, which is 0.
Message = dict[str, Any]


class Conversation(NamedTuple):
    messages: list[Message]
    variables: dict[str, Any]  # for the template, such as `tools`


def is_chat(record: Record) -> bool:
    """Decide whether a record is meant as a chat. It may still be unusable."""
    record = clean_fields(record)
    if any(key in record for key in chat.CHAT_KEYS) or starts_with_dict(record.get("prompt")):
        return True
    has_prompt = any(key in record for key in chat.PROMPT_KEYS)
    return has_prompt and any(key in record for key in chat.RESPONSE_KEYS + chat.ANSWER_KEYS)


def conversations_in(record: Record) -> list[Conversation]:
    """Return a conversation for each response in a record. A reason for `Unusable` follows the words "The chat"."""
    record = clean_fields(record)
    stored = first_filled(record, chat.CHAT_KEYS)
    if stored is None:
        context = _read_prompt(record)
        endings = _read_responses(record)
    else:
        context = read_messages(stored)
        endings = [[]]
        if not _has_answer(context):
            endings = _read_responses(record)
    system = first_filled(record, ("system", "system_prompt"))
    if isinstance(system, str) and context[0]["role"] != "system":
        context = [{"role": "system", "content": system}, *context]

    variables = _read_variables(record)
    conversations = [Conversation(context + ending, variables) for ending in endings]
    if not conversations or not all(_has_answer(each.messages) for each in conversations):
        raise Unusable("has no assistant turn that answers a message, so there is nothing to train on. Add the answer")
    return conversations


def read_messages(stored: Any) -> list[Message]:
    """Convert messages in OpenAI's format or in ShareGPT's to the form that chat templates read."""
    stored = decode_messages(stored)
    if not isinstance(stored, list) or not stored:
        raise Unusable(f"has {stored!r:.60} as its messages. Give a list of objects with a role and a content")
    messages = []
    for number, message in enumerate(stored, 1):
        try:
            messages.append(_read_message(message))
        except Unusable as error:
            raise Unusable(f"has a bad message {number}: {error}") from None
    return messages


def _has_answer(messages: list[Message]) -> bool:
    return any(message["role"] == "assistant" for message in messages[1:])


def _read_message(stored: Any) -> Message:
    if not isinstance(stored, dict):
        raise Unusable(f"it is {stored!r:.60}. Give an object with a role and a content")
    if len(stored) == 2 and stored.get("role") in KNOWN_ROLES and isinstance(stored.get("content"), str):
        return {"role": stored["role"], "content": stored["content"]}  # most are like this, and it saves time

    stored = clean_fields(stored)
    role = _read_role(stored)
    content = stored.get("content", stored.get("value"))
    calls = stored.get("tool_calls") or stored.get(CALL_ROLE)
    if role == CALL_ROLE:
        role, content, calls = "assistant", "", content
    reasoning = first_filled(stored, chat.REASONING_KEYS)
    if content is None and not calls and not reasoning:
        raise Unusable(f"it has no content, only {list(stored)!r:.100}. Add its text as `content`")

    message: Message = {"role": role, "content": _read_content(content, role)}
    if reasoning and role == "assistant":
        message["reasoning_content"] = _read_content(reasoning, role)
    if calls:
        message["tool_calls"] = _read_calls(calls, role)
    if not _is_trained(stored):
        message["weight"] = 0
    return message | {key: value for key, value in stored.items() if key not in READ_KEYS}


def _read_role(message: Record) -> str:
    given = message.get("role", message.get("from"))
    if given is None:
        raise Unusable(f"it has no role, only {list(message)!r:.100}. Add a `role`, such as user or assistant")
    role = str(given).strip().lower()
    role = chat.ROLES.get(role, role)
    if role in TOOL_ROLES:
        return "tool"
    if role not in (*KNOWN_ROLES, CALL_ROLE):
        raise Unusable(f"its role {given!r:.60} is unknown. Use system, user, assistant or tool")
    return role


def _read_content(content: Any, role: str) -> str:
    """Return the text of a content, which may be a list of parts, or any JSON that a tool has returned."""
    if content is None:
        return ""
    if isinstance(content, str):
        return content
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, dict) else part for part in content]
        is_result = role == "tool" and not starts_with_dict(content)
        if all(isinstance(part, str) for part in parts) and not is_result:
            return "".join(map(str, parts))
    if role == "tool":
        return json.dumps(content, ensure_ascii=False, default=str)
    raise Unusable(f"its content {content!r:.80} is not only text. Give a string, or a list of text parts")


def _read_calls(stored: Any, role: str) -> list[dict[str, Any]]:
    """Convert tool calls to OpenAI's format. Their arguments stay an object or a string of JSON."""
    if role != "assistant":
        raise Unusable(f"it has tool calls, but the role {role}. Only the assistant calls tools")
    stored = decode_json(stored)
    calls = []
    for call in stored if isinstance(stored, list) else [stored]:
        match call:
            case {"function": {"name": str()} as function}:
                others = clean_fields(call)
            case {"name": str()} as function:
                others = clean_fields({"id": call.get("id")})
            case _:
                raise Unusable(f"its tool call {call!r:.80} has no name. Give an object with a name and arguments")
        arguments = function.get("arguments") or function.get("parameters") or {}
        calls.append({"type": "function"} | others | {"function": {"name": function["name"], "arguments": arguments}})
    return calls


def _is_trained(message: Record) -> bool:
    """Read the `weight` of OpenAI's format, or axolotl's `train`, which can take a message out of the loss."""
    for key in WEIGHT_KEYS:
        if key in message:
            if message[key] not in (0, 1):
                raise Unusable(f"its {key} is {message[key]!r:.60}. Give 1 to train on it, or 0 not to")
            return bool(message[key])
    return True


def _read_prompt(record: Record) -> list[Message]:
    """Return the messages before the response, in a record that keeps the two apart."""
    stored = decode_messages(first_filled(record, chat.PROMPT_KEYS))
    if isinstance(stored, list):
        messages = read_messages(stored)
        for message in messages:
            if message["role"] == "assistant":  # it is part of the prompt
                message["weight"] = 0
        return messages
    if not isinstance(stored, str):
        raise Unusable(f"has no messages and no prompt. Its filled fields are {_filled_fields(record)!r:.200}. Add one")
    turns = chat.find_prompt(record, "auto")
    if isinstance(turns, str):
        raise Unusable("is a rollout, whose prompt has been through a chat template already. Give it as messages")
    *system, question = [turn._asdict() for turn in turns]
    return [*system, *_read_history(record), question]


def _filled_fields(record: Record) -> list[str]:
    return [key for key in record if first_filled(record, (key,))]


def _read_history(record: Record) -> list[Message]:
    """Return the earlier turns of an Alpaca record, which are pairs of a question and an answer."""
    history = decode_json(record.get("history") or [])
    if starts_with_dict(history):
        return read_messages(history)
    messages = []
    for pair in history if isinstance(history, list) else [history]:
        match pair:
            case [str(question), str(answer)]:
                messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
            case _:
                raise Unusable(f"has {pair!r:.60} in its history. Give pairs of a question and an answer")
    return messages


def _read_responses(record: Record) -> list[list[Message]]:
    """Return the messages of each response. There is one response in most records."""
    stored = decode_messages(first_filled(record, chat.RESPONSE_KEYS))
    if starts_with_dict(stored):
        return [read_messages(stored)]
    if stored is None:
        stored = _find_answer(record)
    reasoning = first_filled(record, chat.REASONING_KEYS)
    responses = []
    for text in stored if isinstance(stored, list) else [stored]:
        if type(text) in (str, int, float) and str(text).strip():
            responses.append(read_messages([{"role": "assistant", "content": str(text), "reasoning": reasoning}]))
    return responses


def _find_answer(record: Record) -> Any:
    """Return a worked answer, or else a short one. A label for a reward, as in DAPO-Math, is no answer."""
    if any(key in record for key in chat.LABELLED_KEYS):
        return None
    solution = record.get("solution")
    if isinstance(solution, str) and chat.is_worked(solution):
        return solution
    for key in (*chat.RESPONSE_KEYS, "answer"):
        if type(record.get(key)) in (int, float):  # also 0, which does not count as filled
            return record[key]
    return first_filled(record, ("answer", "solution"))


def _read_variables(record: Record) -> dict[str, Any]:
    """Return the record's `tools`, and what it has in `chat_template_kwargs`."""
    variables = decode_json(record.get("chat_template_kwargs") or {})
    if not isinstance(variables, dict):
        raise Unusable(f"has {variables!r:.60} as its chat_template_kwargs. Give an object")
    variables = {name: value for name, value in variables.items() if value is not None}
    tools = decode_json(record.get("tools") or record.get("functions") or [])
    if not isinstance(tools, list):
        raise Unusable(f"has {tools!r:.60} as its tools. Give a list of their JSON schemas")
    if tools:
        variables["tools"] = [decode_json(tool) for tool in tools]
    return variables


def decode_json(value: Any) -> Any:
    """Decode a string of JSON, as in a cell of a table. Return any other value unchanged."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value
