"""Learning how a template writes turns, by giving it a few small chats."""

import json
import re
from collections.abc import Iterator
from datetime import datetime
from functools import cached_property
from typing import Any

from rankwise.data.chat import Unusable
from rankwise.data.conversation import Conversation, Message, decode_json
from rankwise.data.rendering.markers import REASONING_TAGS, Markers, Words, added_tokens
from rankwise.data.rendering.template import PLAIN, ChatTemplate
from rankwise.data.tokenizer import Tokenizer
from rankwise.errors import UserError

QUESTION, ANSWER, NEXT, FUNCTION = (f"5820417396{number}" for number in range(4))
ASKING = {"role": "user", "content": QUESTION}
ANSWERING = {"role": "assistant", "content": ANSWER}
ASKING_AGAIN = {"role": "user", "content": NEXT}
CALL_ID = "call12345"
RESULT = {"role": "tool", "content": NEXT, "name": "result", "tool_call_id": CALL_ID}
ARGUMENTS_JSON = '{"x":"y"}'  # a template that writes an object would add a space
LOOKS_LIKE_MARKER = re.compile(r"<\|[^<>\s]+\|>|<(?:start|end)_of_turn>")


class ChatStyle:
    """A tokenizer's chat template, with its markers and its habits."""

    def __init__(self, tokenizer: Tokenizer, now: datetime) -> None:
        self.tokenizer = tokenizer
        self.template = ChatTemplate(tokenizer, now)
        self._added = Words(added_tokens(tokenizer)).pattern
        self._sample = self._try([ASKING, ANSWERING, ASKING_AGAIN])
        self.markers = Markers(tokenizer, self._sample + self._try([ASKING, ANSWERING]))

    def prepare(self, conversation: Conversation) -> tuple[Conversation, bool]:
        """Put a conversation into the form that the template reads. Also returns whether it has a typed marker."""
        messages = []
        loose_text = []
        for message in conversation.messages:
            if len(message) > 2 or message["role"] == "developer":
                messages.append(self._adapt(message))
                loose_text.append(repr(messages[-1]))
            else:
                messages.append(message)
                loose_text.append(message["content"])
        variables = conversation.variables
        if variables:
            loose_text.append(repr(variables))
        prepared = Conversation(messages, variables)
        if not self.markers.occur_in("\n".join(loose_text)):
            return prepared, False
        hidden = Conversation([self._hide_markers(message) for message in messages], self.markers.hide(variables))
        return hidden, hidden != prepared

    def render_prompt(self, messages: list[Message], variables: dict[str, Any]) -> str:
        """Write a chat up to the point where the assistant begins to answer."""
        return self.template.render(messages, variables, prompt=True) + self.forgotten_header

    @cached_property
    def header(self) -> str:
        """The generation prompt. It is empty if the template has no header for the assistant, as Mistral's."""
        without = self._added.split(self._try([ASKING]))
        prompted = self._try([ASKING], prompt=True)
        for piece in without:  # Phi-3's ends with its EOS only if there is no generation prompt
            if not prompted.startswith(piece):
                break
            prompted = prompted.removeprefix(piece)
        return prompted + self.forgotten_header

    @cached_property
    def forgotten_header(self) -> str:
        """The assistant's header, if the template has one but ignores `add_generation_prompt`."""
        prompted = self._try([ASKING], prompt=True)
        before_answer, found, _ = self._sample.partition(ANSWER)
        if self._has_generation_prompt or not found or not before_answer.startswith(prompted):
            return ""
        return before_answer.removeprefix(prompted).rstrip(" ")  # a space belongs to the answer's first token

    @cached_property
    def stop_tokens(self) -> list[str]:
        """The tokens with which the assistant hands over: after an answer, and after calling a tool."""
        stops = [self._find_end_of_answer()]
        after_call = self._find_end_of_call(stops[0])
        if after_call in self.markers.words and after_call not in stops:
            stops.append(after_call)
        return stops

    @cached_property
    def turn_ends(self) -> Words:
        """The stop tokens, and the token that takes their place in an earlier turn, as <|end|> does in gpt-oss."""
        in_earlier_turn = self._tokens_after(ANSWER, self._sample)[:1]
        after_question = self._tokens_after(QUESTION, self._try([ASKING]))[:1]
        is_replaced = self.stop_tokens[0] not in self._tokens_after(ANSWER, self._sample)
        if is_replaced and in_earlier_turn == after_question:  # so it is not the header of the next turn
            return Words(self.stop_tokens + in_earlier_turn)
        return Words(self.stop_tokens)

    def find_missing_markers(self) -> list[str]:
        """Return what looks like a marker in the template's output, but is not a token."""
        return sorted(set(LOOKS_LIKE_MARKER.findall(self._added.sub(" ", self._sample))))

    @cached_property
    def _has_generation_prompt(self) -> bool:
        return self._try([ASKING]) != self._try([ASKING], prompt=True)

    def _find_end_of_answer(self) -> str:
        text = self._render_exchange()
        at_end = self._tokens_after(ANSWER, text)
        if not at_end:
            ending = text.partition(ANSWER)[2].strip()
            problem = "The chat template writes no token after an answer"
            if ending:
                problem = f"The chat template ends an answer with {ending!r:.80}, which is not a token of "
                problem += self.tokenizer.name
            raise UserError(
                f"{problem}. So the model could not learn when to stop. Give --chat-template {PLAIN}, or a template "
                "that ends each answer with {{ eos_token }}, or use the chat model that the template was made for."
            )
        if not self._has_generation_prompt:  # the next header may follow, so only the first token is sure to be an end
            return at_end[0]
        return _last_shared(at_end, self._tokens_after(ANSWER, self._sample)) or at_end[0]

    def _render_exchange(self) -> str:
        """Write a question and its answer, and refuse a template that cannot even do that."""
        try:
            text = self.template.render([ASKING, ANSWERING], {})
        except Unusable as error:
            raise UserError(f"Even a chat of one question and one answer {error}.") from None
        if ANSWER not in text:
            raise UserError(
                "The chat template does not write the assistant's messages, so the mask would be empty and nothing "
                "would be trained. Give a --chat-template that writes the `content` of each of the `messages`."
            )
        return text

    def _find_end_of_call(self, end_of_answer: str) -> str | None:
        if self._call_form is None:
            return None
        at_end = self._tokens_after(FUNCTION, self._try([ASKING, self._call_form]))
        two_calls = self._call_form | {"tool_calls": 2 * self._call_form["tool_calls"]}
        if end_of_answer in at_end + self._tokens_after(FUNCTION, self._try([ASKING, two_calls])):
            return end_of_answer
        return _last_shared(at_end, self._tokens_after(FUNCTION, self._try([ASKING, self._call_form, RESULT])))

    @cached_property
    def _call_form(self) -> Message | None:
        """A message with a tool call in a form that the template writes, or None if it writes none."""
        return next((call for call in _calls() if FUNCTION in self._try([ASKING, call])), None)

    @cached_property
    def _writes_json_strings(self) -> bool:
        """Whether arguments that are a string of JSON are written as they are, and not quoted a second time."""
        return any(ARGUMENTS_JSON in self._try([ASKING, call]) for call in _calls())

    def _adapt(self, message: Message) -> Message:
        """Give a message the fields that the template reads, in the form that it needs."""
        names = self.template.names
        kept = ("role", "content", "reasoning_content", "tool_calls")
        adapted = {key: value for key, value in message.items() if key in kept or key in names}
        if adapted["role"] == "developer" and "developer" not in names:
            adapted["role"] = "system"
        if "reasoning_content" in adapted:
            adapted["thinking"] = adapted["reasoning"] = adapted["reasoning_content"]
        if "tool_calls" in adapted and self._call_form:
            adapted["content"] = adapted["content"] or self._call_form["content"]
            adapted["tool_calls"] = [self._adapt_call(call, self._call_form) for call in adapted["tool_calls"]]
        return adapted

    def _adapt_call(self, call: dict[str, Any], form: Message) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        needs_string = isinstance(form["tool_calls"][0]["function"]["arguments"], str)
        if needs_string and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False, default=str)
        elif not self._writes_json_strings:
            arguments = decode_json(arguments)
        return call | {"function": call["function"] | {"arguments": arguments}}

    def _hide_markers(self, message: Message) -> Message:
        hidden: Message = self.markers.hide(message)
        if message["role"] == "assistant":
            hidden["content"] = self.markers.hide(message["content"], keep=REASONING_TAGS)
        return hidden

    def _tokens_after(self, word: str, text: str) -> list[str]:
        """Return the added tokens between a word and the next message."""
        after = text.partition(word)[2].partition(NEXT)[0]
        return self._added.findall(after)

    def _try(self, messages: list[Message], *, prompt: bool = False) -> str:
        """Write a small chat. Returns nothing if the template refuses it."""
        try:
            return self.template.render(messages, {}, prompt=prompt)
        except Unusable:
            return ""


def _calls() -> Iterator[Message]:
    """Yield a message with a tool call, in each form that some template needs. The usual form comes first."""
    for content in ("", None):
        for arguments in (json.loads(ARGUMENTS_JSON), ARGUMENTS_JSON):
            call = {"type": "function", "id": CALL_ID, "function": {"name": FUNCTION, "arguments": arguments}}
            yield {"role": "assistant", "content": content, "tool_calls": [call]}


def _last_shared(first: list[str], second: list[str]) -> str | None:
    """Return the last item of the beginning that two lists have in common."""
    shared = None
    for one, other in zip(first, second, strict=False):
        if one != other:
            break
        shared = one
    return shared
