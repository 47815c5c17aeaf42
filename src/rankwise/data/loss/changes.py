"""Finding an example of text that a tokenizer changes or removes before its model sees it."""

import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any

import tokenizers

from rankwise.data.loss.parts import Step, blocks, list_steps, split_at_added_tokens

FULLY_CHECKED_CHARS = 2**18  # after that, only text with a new character is checked, because the check is slow
EXCERPT_CHARS = 12  # on each side of a change
SPACE_MARK = "\u2581"  # SentencePiece writes it for a space
UNICODE_FORMS = ("NFC", "NFD", "NFKC", "NFKD")
REMOVING_STEPS = ("Whitespace", "WhitespaceSplit", "BertPreTokenizer", "CharDelimiterSplit", "UnicodeScripts")
PROBE = "".join(map(chr, range(0x250))) + " a  b\n\n1 東京 😀 "


class ChangeFinder:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        self._steps: list[Any] = [step["type"] for step in list_steps(backend.normalizer) if _may_change(step)]
        self._may_remove = any(map(self._is_removing, list_steps(backend.pre_tokenizer)))
        self._checked_chars = 0
        self._checked_characters: set[str] = set()

    def find(self, texts: Sequence[str]) -> str | None:
        """Describe the first change in the texts, in words that follow the tokenizer's name."""
        if not self._steps and not self._may_remove:
            return None
        for block in self._blocks_to_check(texts):
            if self._describe(block):  # look again, because a marker in it is not changed
                for piece in split_at_added_tokens(self._backend, [block]):
                    change = self._describe(piece)
                    if change:
                        return change
        return None

    def _blocks_to_check(self, texts: Sequence[str]) -> Iterator[str]:
        if not self._may_remove and all(step in UNICODE_FORMS for step in self._steps):
            for form in self._steps:  # Python is fast at this, so all text is checked
                yield from blocks(text for text in texts if not unicodedata.is_normalized(form, text))
            return
        for block in blocks(texts):
            if self._checked_chars < FULLY_CHECKED_CHARS or not self._checked_characters.issuperset(block):
                self._checked_chars += len(block)
                self._checked_characters.update(block)
                yield block

    def _describe(self, text: str) -> str | None:
        if self._steps:
            # A space at the start is what many tokenizers add, and it is also where `blocks` cuts.
            before = text.replace(SPACE_MARK, " ").lstrip(" ")
            after = self._backend.normalizer.normalize_str(text).replace(SPACE_MARK, " ").lstrip(" ")
            if before != after:
                steps = ", ".join(self._steps)
                return f"changes the text with its normalizer ({steps}), as from {_show_difference(before, after)}"
        if self._may_remove:
            removed = self._find_removed(text)
            if removed:
                return f"removes characters when it splits the text into words, such as {removed[:EXCERPT_CHARS]!r}"
        return None

    def _is_removing(self, step: Step) -> bool:
        if step.get("behavior") != "Removed":
            return step["type"] in REMOVING_STEPS
        # Many tokenizers remove all that their pattern for words does not match, and that pattern matches everything.
        return not step.get("invert") or bool(self._find_removed(PROBE))

    def _find_removed(self, text: str) -> str:
        """Return the first part of a text that is in none of its words. One space between words does not count."""
        spans = [span for _, span in self._backend.pre_tokenizer.pre_tokenize_str(text)]
        done = 0
        for start, stop in [*spans, (len(text), len(text))]:
            if text[done:start] not in ("", " "):
                return text[done:start]
            done = stop
        return ""


def _may_change(step: Step) -> bool:
    """Decide whether a step of a normalizer does more than to write the text in another way."""
    if step["type"] == "Replace":
        return (step["pattern"], step["content"]) != ({"String": " "}, SPACE_MARK)
    if step["type"] == "Prepend":
        return step["prepend"] not in (" ", SPACE_MARK)
    return step["type"] != "ByteLevel"


def _show_difference(before: str, after: str) -> str:
    """Show both texts around their first difference. Escapes show a difference that letters would hide."""
    same = 0
    while before[same : same + 1] == after[same : same + 1]:
        same += 1
    excerpt = slice(max(0, same - EXCERPT_CHARS), same + EXCERPT_CHARS)
    return f"{before[excerpt]!a} to {after[excerpt]!a}"
