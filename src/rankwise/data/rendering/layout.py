"""Finding the assistant's turns in a template's output for a skeleton.

A turn begins where the generation prompt would end, because from there on the model writes. It ends with the first
end-of-turn token after the message's last text. Only the entire chat is searched, and never the output for its first
messages, because templates such as Qwen3's write a turn differently once more turns follow.
"""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from rankwise.data.chat import Unusable
from rankwise.data.rendering.skeleton import SLOT, Skeleton, SlotKind, slot_text
from rankwise.data.rendering.style import ChatStyle

MAX_REMEMBERED_HEADERS = 256
UNIT = re.compile(r"\s*(<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|\S)")  # a tag, a word or a sign, with the white space before it
# A generation prompt may open the reasoning, which the template leaves out of an earlier turn.
OPENS_REASONING = re.compile(r"\s*(<[^<>]*>)?[^\s\w]*\w*(think|thought)", re.IGNORECASE)
CLOSES_REASONING = re.compile(r"\s*</think>")
OTHER_TEMPLATE = "Change the chat, or give another --chat-template"


class TextPosition(NamedTuple):
    """A position in the text that the template writes itself."""

    literal: int
    offset: int


@dataclass(frozen=True)
class ChatLayout:
    literals: list[str]  # the template's own text: before the first slot, between the slots, and after the last one
    slots: list[int]  # the number of the slot after each literal but the last
    turns: dict[
        int, tuple[TextPosition, TextPosition]
    ]  # the start and the stop for each assistant message, by its index
    markers: int  # how many the text has
    left_out: frozenset[str]  # the kinds of text that the template does not write


class LayoutFinder:
    def __init__(self, style: ChatStyle) -> None:
        self._style = style
        self._header_lengths: dict[tuple[str, str, str], int] = {}

    def find(self, skeleton: Skeleton, variables: dict[str, Any]) -> ChatLayout:
        """Write a skeleton with the template, and find its turns."""
        text = self._style.template.render(skeleton.messages, variables)
        pieces = SLOT.split(text)
        literals = pieces[::2]
        slots = [int(number) for number in pieces[1::2]]
        positions = _locate_messages(skeleton, slots)
        left_out = _find_left_out(skeleton, set(slots), positions)
        if "tools" in variables and "tools" not in self._style.template.names:
            left_out.add("the list of tools")

        turns = {}
        for index, message in enumerate(skeleton.messages):
            if message["role"] != "assistant":
                continue
            first = positions[index][0]
            previous = slots[first - 1] if first else None
            header_length = self._measure_header(skeleton, variables, index, previous, literals[first])
            turns[index] = TextPosition(first, header_length), self._find_stop(literals, positions, index)
        return ChatLayout(literals, slots, turns, self._style.markers.count(text), frozenset(left_out))

    def _find_stop(self, literals: list[str], positions: dict[int, list[int]], index: int) -> TextPosition:
        """Return the place after the token that ends an assistant's message."""
        last = positions[index][-1]
        end = self._style.turn_ends.pattern.search(literals[last + 1])
        if end is None:
            raise Unusable(
                f"gets no end-of-turn token after message {index + 1} from the chat template, so the model could not "
                f"learn to stop there. {OTHER_TEMPLATE}"
            )
        return TextPosition(last + 1, end.end())

    def _measure_header(
        self, skeleton: Skeleton, variables: dict[str, Any], index: int, previous: int | None, gap: str
    ) -> int:
        """Return how much of `gap` belongs to the prompt. It lies between the slot `previous` and message `index`."""
        roles = [message["role"] for message in skeleton.messages[max(0, index - 1) : index]]
        options = {name: value for name, value in variables.items() if name != "tools"}
        key = (repr(roles), repr(options), gap)
        if key not in self._header_lengths:  # otherwise a long chat would be written once for each of its turns
            length = self._compare_with_prompt(skeleton, variables, index, previous, gap)
            if length is None:
                raise Unusable(
                    f"has no clear start of message {index + 1}: the chat template begins it with {gap[-60:]!r}, "
                    f"which does not match the template's generation prompt. {OTHER_TEMPLATE}"
                )
            if len(self._header_lengths) == MAX_REMEMBERED_HEADERS:
                self._header_lengths.clear()
            self._header_lengths[key] = length
        return self._header_lengths[key]

    def _compare_with_prompt(
        self, skeleton: Skeleton, variables: dict[str, Any], index: int, previous: int | None, gap: str
    ) -> int | None:
        earlier = skeleton.messages[:index]
        if previous is not None and any(message["role"] == "user" for message in earlier):
            _, found, ending = self._style.render_prompt(earlier, variables).rpartition(slot_text(previous))
            return _match_prompt(ending, gap) if found else None

        # The assistant speaks first. Many templates cannot write a prompt for that, so its usual header is looked for.
        header = self._style.header
        first_unit = UNIT.match(header)
        if first_unit is None:
            return None
        start = gap.rfind(first_unit[1])
        while start >= 0:
            length = _match_prompt(header, gap[start:])
            if length is not None:
                return start + length
            start = gap.rfind(first_unit[1], 0, start)
        return None


def _match_prompt(prompt: str, text: str) -> int | None:
    """Return the length of a text's beginning that is the end of a prompt, or None if the two differ too much."""
    in_prompt = 0
    in_text = 0
    for expected, actual in zip(UNIT.finditer(prompt), UNIT.finditer(text), strict=False):
        if expected[1] != actual[1]:
            break
        in_prompt = expected.end()
        in_text = actual.end()
    rest = prompt[in_prompt:]
    if rest.strip() and not OPENS_REASONING.match(rest):
        return None
    without_reasoning = CLOSES_REASONING.match(text, in_text)
    if rest.strip() and without_reasoning:  # DeepSeek's header ends with either <think> or </think>
        return without_reasoning.end()
    for character in rest:
        if not character.isspace() or not text.startswith(character, in_text):
            break
        in_text += 1
    return in_text


def _locate_messages(skeleton: Skeleton, slots: list[int]) -> dict[int, list[int]]:
    """Return the positions among `slots` that each message has. Those of an assistant must follow each other."""
    positions: dict[int, list[int]] = {}
    seen = set()
    for position, number in enumerate(slots):
        if number >= len(skeleton.slots):
            raise Unusable("has a number that rankwise uses to find its messages. Remove the chat")
        slot = skeleton.slots[number]
        if slot.kind is SlotKind.TOOL_NAME and number in seen:  # the header of the tool's result repeats it
            continue
        own = positions.setdefault(slot.message, [])
        is_interrupted = bool(own) and own[-1] != position - 1
        if skeleton.messages[slot.message]["role"] == "assistant" and (is_interrupted or number in seen):
            raise Unusable(f"has its message {slot.message + 1} written in several places. {OTHER_TEMPLATE}")
        own.append(position)
        seen.add(number)
    return positions


def _find_left_out(skeleton: Skeleton, written: set[int], positions: dict[int, list[int]]) -> set[str]:
    """Name what the template leaves out. Refuse the chat if that makes an answer wrong, or takes its cause away."""
    left_out = set()
    for number, (index, kind) in enumerate(skeleton.slots):
        if number in written:
            continue
        message = skeleton.messages[index]
        role = message["role"]
        if kind is SlotKind.TOOL_NAME:
            raise Unusable(f"has a tool call in message {index + 1}, which the template leaves out. {OTHER_TEMPLATE}")
        if role in ("system", "developer"):
            if index not in positions:
                left_out.add("the system message")
        elif kind is SlotKind.CONTENT and "tool_calls" in message:
            left_out.add("the text beside a tool call")
        elif _is_last_content(skeleton, number):
            raise Unusable(f"has a {role} message, number {index + 1}, which the template leaves out. {OTHER_TEMPLATE}")
        else:
            left_out.add("reasoning")
    return left_out


def _is_last_content(skeleton: Skeleton, number: int) -> bool:
    """Decide whether a slot is the end of its message's content. Any slots before it may be reasoning."""
    slot = skeleton.slots[number]
    return slot.kind is SlotKind.CONTENT and skeleton.slots[number + 1 : number + 2] != [slot]
