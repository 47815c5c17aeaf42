"""Counting the characters that a BPE model without an unknown token drops.

Most such models have a token for every byte, and need no check. For the others, each distinct character is tried once
on a copy of the model that does have an unknown token.
"""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property

import tokenizers

from rankwise.data.loss.parts import blocks, byte_characters, find_spans, list_steps, split_at_added_tokens

UTF8_BYTES = frozenset([*range(0xC0), *range(0xC2, 0xF5)])  # the others never occur in text
STAND_IN = "<not in the vocabulary>"


class DropCounter:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        model = backend.model
        # With these, a character may have a token within a word but none at its end.
        self._depends_on_place = bool(model.continuing_subword_prefix or model.end_of_word_suffix)
        self._missing_bytes = self._find_missing_bytes()
        self._is_lost: dict[str, bool] = {}
        self._kept_ascii = b""

    def count(self, texts: Sequence[str]) -> Counter[str]:
        """Return how often each character of the texts is dropped."""
        if self._missing_bytes == []:
            return Counter()
        suspects = self._find_suspects(texts)
        dropped: Counter[str] = Counter()
        if not suspects:
            return dropped
        for text in split_at_added_tokens(self._backend, texts):
            if suspects.isdisjoint(text):
                continue
            if self._depends_on_place:
                for block in blocks([text]):
                    dropped.update(self._find_lost(block))
            else:
                dropped.update(filter(suspects.__contains__, text))
        return dropped

    def _find_missing_bytes(self) -> list[int] | None:
        """Return the bytes that have no token, if a text without them is sure to be kept. Otherwise return None."""
        model = self._backend.model
        if model.byte_fallback and all(model.token_to_id(f"<0x{byte:02X}>") is not None for byte in UTF8_BYTES):
            return []
        is_byte_level = any(step["type"] == "ByteLevel" for step in list_steps(self._backend.pre_tokenizer))
        if not is_byte_level or self._depends_on_place:
            return None
        absent = {byte for char, byte in byte_characters().items() if model.token_to_id(char) is None}
        missing = sorted(absent & UTF8_BYTES)
        if missing and self._backend.normalizer:  # it may make such a byte
            return None
        return missing

    def _find_suspects(self, texts: Sequence[str]) -> set[str]:
        """Return the characters of the texts that may be dropped. Bytes are searched first, as that is much faster."""
        characters: set[str] = set()
        for text in texts:
            content = text.encode()
            if self._missing_bytes is None or any(map(content.__contains__, self._missing_bytes)):
                characters.update(content.translate(None, self._kept_ascii).decode())
        for character in characters.difference(self._is_lost.copy()):  # another thread may be adding to it
            # Alone, and then at the start, in the middle and at the end of a word.
            self._is_lost[character] = bool(self._find_lost(character) or self._find_lost(character * 3))
            if character.isascii() and not self._is_lost[character]:
                self._kept_ascii += character.encode()
        return {character for character in characters if self._is_lost[character]}

    def _find_lost(self, text: str) -> list[str]:
        return find_spans(self._strict, text, token_id=0)

    @cached_property
    def _strict(self) -> tokenizers.Tokenizer:
        """A copy of the tokenizer that writes the id 0 for each dropped character. It needs no merges."""
        model = self._backend.model
        tokens = [STAND_IN, *self._backend.get_vocab(with_added_tokens=False)]
        strict = tokenizers.Tokenizer(
            tokenizers.models.BPE(
                {token: number for number, token in enumerate(tokens)},
                [],
                unk_token=STAND_IN,
                byte_fallback=model.byte_fallback,
                continuing_subword_prefix=model.continuing_subword_prefix or "",
                end_of_word_suffix=model.end_of_word_suffix or "",
            )
        )
        strict.normalizer = self._backend.normalizer
        strict.pre_tokenizer = self._backend.pre_tokenizer
        return strict
