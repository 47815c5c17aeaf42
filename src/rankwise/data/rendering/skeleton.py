"""The skeleton of a chat: the same chat, with a number in the place of each text.

A template's output for a skeleton shows which characters come from which message, whatever the messages say. The words
that a template looks for, such as </think>, stay in the skeleton, and so does the white space around each text. So the
template treats it like the real chat.
"""

import re
from enum import StrEnum
from typing import NamedTuple

from rankwise.data.conversation import Message
from rankwise.data.rendering.markers import Words

SLOT_PREFIX = "46158203977310592846"
SLOT = re.compile(SLOT_PREFIX + "([0-9]{7})")
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


class SlotKind(StrEnum):
    CONTENT = "content"
    REASONING = "reasoning"
    TOOL_NAME = "tool name"


class Slot(NamedTuple):
    message: int
    kind: SlotKind


def slot_text(number: int) -> str:
    """Return what stands for a text in a skeleton."""
    return f"{SLOT_PREFIX}{number:07}"


class Skeleton:
    def __init__(self, messages: list[Message], keywords: Words) -> None:
        self.slots: list[Slot] = []
        self.texts: list[str] = []  # what each slot stands for
        self._keywords = keywords
        self.messages = [self._replace_texts(index, message) for index, message in enumerate(messages)]

    def _replace_texts(self, index: int, message: Message) -> Message:
        replaced = dict(message)
        if "reasoning_content" in message:
            reasoning = self._replace_text(message["reasoning_content"], Slot(index, SlotKind.REASONING))
            replaced |= dict.fromkeys(REASONING_FIELDS, reasoning)
        if message["content"] is not None:
            replaced["content"] = self._replace_content(index, message)
        if "tool_calls" in message:
            replaced["tool_calls"] = []
            for call in message["tool_calls"]:
                name = self._add(call["function"]["name"], Slot(index, SlotKind.TOOL_NAME))
                replaced["tool_calls"].append(call | {"function": call["function"] | {"name": name}})
        return replaced

    def _replace_content(self, index: int, message: Message) -> str:
        """Replace a content. Even an empty one gets a slot, if nothing else would show where the message is."""
        slot = Slot(index, SlotKind.CONTENT)
        content = message["content"]
        if "tool_calls" in message or message["role"] in ("system", "developer"):
            return self._replace_text(content, slot)
        last_text = content
        if message["role"] == "assistant" and self._keywords.occur_in(content):  # its reasoning may be left out
            last_text = self._keywords.pattern.split(content)[-1]
        if last_text.strip():
            return self._replace_text(content, slot)
        return self._replace_text(content.removesuffix(last_text), slot) + self._add(last_text, slot)

    def _replace_text(self, text: str, slot: Slot) -> str:
        if not self._keywords.occur_in(text):
            return self._replace_words(text, slot)
        pieces = self._keywords.pattern.split(text)  # every second piece is a keyword
        pieces[::2] = [self._replace_words(piece, slot) for piece in pieces[::2]]
        return "".join(pieces)

    def _replace_words(self, text: str, slot: Slot) -> str:
        """Replace a text, apart from the white space around it."""
        words = text.strip()
        if not words:
            return text
        start = text.index(words[0])
        return text[:start] + self._add(words, slot) + text[start + len(words) :]

    def _add(self, text: str, slot: Slot) -> str:
        self.slots.append(slot)
        self.texts.append(text)
        return slot_text(len(self.slots) - 1)
