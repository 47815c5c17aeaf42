"""Writing a chat with its template, and finding the characters that are trained.

1. `style.py` learns the template's habits, and `markers.py` hides the markers that are typed in the messages.
2. The template writes the real chat. That text is what gets tokenized.
3. It also writes the chat's skeleton (`skeleton.py`), in which `layout.py` finds the assistant's turns. Most chats have
   the same skeleton as an earlier one, so this step is rare.
4. The two outputs are laid over each other. If they do not fit, the chat is refused: a mask is never guessed.
"""

from itertools import accumulate

from rankwise.data.chat import Unusable
from rankwise.data.conversation import Conversation, Message
from rankwise.data.folder import TrainOn
from rankwise.data.rendering.layout import OTHER_TEMPLATE, ChatLayout, LayoutFinder
from rankwise.data.rendering.markers import REASONING_TAGS, Words
from rankwise.data.rendering.skeleton import Skeleton
from rankwise.data.rendering.style import ChatStyle

MAX_REMEMBERED_CHARS = 2**22  # in the layouts


class ChatText(str):
    """A chat as its template writes it. If it has typed markers, their codes stand in their place."""

    __slots__ = ("has_typed_marker", "layout", "trained")
    trained: list[tuple[int, int]]  # the start and the stop of each trained stretch, in order
    layout: ChatLayout
    has_typed_marker: bool

    def pieces(self) -> list[str]:
        """Cut the text so that every second piece is trained. The first and the last one are not."""
        pieces = []
        position = 0
        for start, stop in self.trained:
            pieces += [self[position:start], self[start:stop]]
            position = stop
        return [*pieces, self[position:]]


class ChatRenderer:
    def __init__(self, style: ChatStyle, train_on: TrainOn) -> None:
        self.style = style
        self.train_on = train_on
        self._keywords = Words([*style.template.keywords, *REASONING_TAGS])
        self._finder = LayoutFinder(style)
        self._layouts: dict[str, ChatLayout] = {}
        self._remembered_chars = 0

    def render(self, conversation: Conversation) -> ChatText:
        """Write a chat, and find what is trained. A reason for `Unusable` follows the words "The chat"."""
        prepared, has_typed_marker = self.style.prepare(conversation)
        text = ChatText(self.style.template.render(*prepared))
        skeleton = Skeleton(prepared.messages, self._keywords)
        text.layout = self._find_layout(skeleton, prepared)
        text.has_typed_marker = has_typed_marker
        if self.train_on == "all":
            text.trained = [(0, len(text))]
            return text

        starts = _fit_exactly(text, text.layout, skeleton) or self._fit_loosely(text, text.layout)
        text.trained = []
        for index in self._choose_answers(conversation.messages):
            start, stop = text.layout.turns[index]
            text.trained.append((starts[start.literal] + start.offset, starts[stop.literal] + stop.offset))
        text.trained.sort()
        return text

    def _choose_answers(self, messages: list[Message]) -> list[int]:
        """Return the indexes of the messages that are trained."""
        answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        if self.train_on == "last":
            answers = answers[-1:]
        answers = [index for index in answers if "weight" not in messages[index]]
        if not answers:
            raise Unusable("has an empty mask, because its answers have the weight 0. Give one of them the weight 1")
        return answers

    def _find_layout(self, skeleton: Skeleton, conversation: Conversation) -> ChatLayout:
        key = repr((skeleton.messages, conversation.variables))
        if key not in self._layouts:
            layout = self._finder.find(skeleton, conversation.variables)
            if self._remembered_chars > MAX_REMEMBERED_CHARS:
                self._layouts.clear()
                self._remembered_chars = 0
            self._layouts[key] = layout
            self._remembered_chars += len(key) + sum(map(len, layout.literals))
        return self._layouts[key]

    def _fit_loosely(self, text: str, layout: ChatLayout) -> list[int]:
        """Find where each literal begins if the template has changed the texts, as by quoting a tool's result.

        The literals are placed as early and as late as they can be. A turn is certain if both ways agree on it.
        """
        literals = layout.literals
        earliest = _place_early(text, literals)
        backwards = _place_early(text[::-1], [literal[::-1] for literal in reversed(literals)])[::-1]
        needed = {place.literal for turn in layout.turns.values() for place in turn}
        if earliest and self.style.markers.count(text) == layout.markers:
            latest = [len(text) - stop - len(literal) for stop, literal in zip(backwards, literals, strict=True)]
            if all(earliest[index] == latest[index] for index in needed):
                return earliest
        raise Unusable(
            "has answers whose start and end cannot be found for certain, because what the chat template writes around "
            f"the messages depends on their text. {OTHER_TEMPLATE}"
        )


def _fit_exactly(text: str, layout: ChatLayout, skeleton: Skeleton) -> list[int]:
    """Return where each literal begins, if the text is the layout with the skeleton's texts in its slots."""
    pieces = [""] * (2 * len(layout.literals) - 1)
    pieces[::2] = layout.literals
    pieces[1::2] = [skeleton.texts[number] for number in layout.slots]
    if "".join(pieces) != text:
        return []
    return list(accumulate(map(len, pieces), initial=0))[::2]


def _place_early(text: str, literals: list[str]) -> list[int]:
    """Return the earliest start of each literal, or nothing. The first one begins the text, and the last ends it."""
    last_start = len(text) - len(literals[-1])
    position = len(literals[0])
    if not text.startswith(literals[0]) or not text.endswith(literals[-1]) or position > last_start:
        return []
    starts = [0]
    for literal in literals[1:-1]:
        start = text.find(literal, position, last_start)
        if start < 0:
            return []
        starts.append(start)
        position = start + len(literal)
    return [*starts, last_start]
