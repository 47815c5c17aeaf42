"""A conversation with a chat model."""

from collections.abc import Callable
from dataclasses import replace

from rankwise.core.console import log, plural
from rankwise.data.documents import SURROGATE
from rankwise.data.rendering.prompt import ChatPrompter
from rankwise.errors import UserError
from rankwise.model.generate import Sampler, check_prompt, continue_all, text_after
from rankwise.model.load import LoadedModel

DECODE_CONTEXT_TOKENS = 4  # the prompt's last tokens, which decide how the first new tokens are decoded
INCOMPLETE_CHARACTER = "\ufffd"  # a token may hold only some of a character's bytes

Message = dict[str, str]


class Chat:
    """A conversation with a model. Only `ask`, `messages` and `was_cut` are public."""

    def __init__(self, loaded: LoadedModel, sampler: Sampler, max_tokens: int, system: str | None) -> None:
        tokenizer = loaded.needed_tokenizer()
        if not tokenizer.settings.get("chat_template"):
            raise UserError(
                f"{loaded.name} has no chat template, so it is not a chat model. "
                "Leave --chat out, or first tune the model on chats."
            )
        self._prompter = ChatPrompter(tokenizer)
        self._loaded = replace(loaded, stops=loaded.stops + self._prompter.end_of_turn())
        self._sampler = sampler
        self._max_tokens = max_tokens
        self.was_cut = False  # whether the last answer ended at max_tokens, before the model had finished
        self.messages: list[Message] = []
        if system is not None:
            self.messages.append(_make_message("system", system))

    def ask(self, text: str, *, on_text: Callable[[str], None] | None = None) -> str:
        """Return the model's answer, and add both to `messages`. `on_text` gets each piece as it is written."""
        question = _make_message("user", text)
        prompt = self._encode([*self.messages, question])
        shown = ""

        def show(answer: str) -> None:
            nonlocal shown
            if on_text and len(answer) > len(shown):
                on_text(answer[len(shown) :])
                shown = answer

        def show_so_far(prompt: list[int], new: list[int]) -> bool:
            if on_text:
                show(self._decode(prompt, new).rstrip(INCOMPLETE_CHARACTER))
            return False

        (new_tokens,) = continue_all(self._loaded, [prompt], self._max_tokens, self._sampler, show_so_far)
        answer = self._decode(prompt, new_tokens)
        show(answer)
        self.was_cut = len(new_tokens) == self._max_tokens
        self.messages += [question, {"role": "assistant", "content": answer}]
        return answer

    def _decode(self, prompt: list[int], new: list[int]) -> str:
        return text_after(self._loaded, prompt[-DECODE_CONTEXT_TOKENS:], new)

    def _encode(self, messages: list[Message]) -> list[int]:
        """Return the prompt's ids. Leave out the oldest exchanges until there is room for an answer."""
        context = self._loaded.context
        limit = context - min(self._max_tokens, context // 2)
        system = [message for message in messages[:1] if message["role"] == "system"]
        turns = messages[len(system) :]
        left_out = 0
        ids = self._prompter.encode(messages)
        while len(ids) > limit and len(turns) - left_out > 2:
            left_out += 2
            ids = self._prompter.encode(system + turns[left_out:])
        if left_out:
            log.info(f"The model takes {context:,} tokens, so it does not see the first {plural(left_out, 'message')}.")
        check_prompt(self._loaded, ids)
        return ids


def _make_message(role: str, text: str) -> Message:
    if SURROGATE.search(text):
        raise UserError(f"The message {text!r:.80} is not valid UTF-8. Check the terminal's encoding.")
    return {"role": role, "content": text}
