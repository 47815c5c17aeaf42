"""Asking a chat model, by the same rules as those by which its training data was tokenized."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from rankwise.data.chat import Unusable
from rankwise.data.conversation import Conversation, read_messages
from rankwise.data.rendering.style import ChatStyle
from rankwise.data.tokenizer import Tokenizer
from rankwise.errors import UserError


class ChatPrompter:
    """Turns conversations into prompts. It refuses a tokenizer without a chat template. Keep it between turns."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._style = ChatStyle(tokenizer, datetime.now())

    def encode(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """Return the ids of the messages and of the generation prompt. A marker in a message stays text."""
        try:
            conversation, _ = self._style.prepare(Conversation(read_messages([*map(dict, messages)]), {}))
            text = self._style.render_prompt(*conversation)
            ids, _ = self._style.markers.encode([text])
        except Unusable as error:
            raise UserError(f"The chat {error}.") from None
        self._style.tokenizer.losses.check(self._style.markers.pattern.split(text)[::2], ids)
        return ids.tolist()

    def end_of_turn(self) -> list[int]:
        """Return the ids with which the assistant ends its answer. There are none if the template writes none."""
        try:
            return [self._style.tokenizer.ids[token] for token in self._style.stop_tokens]
        except UserError:
            return []
