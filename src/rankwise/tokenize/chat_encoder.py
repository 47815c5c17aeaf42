"""Encoding chats, and carrying their masks over from characters to tokens.

A token is trained if any of its characters is. Each chat is encoded in one piece, so its ids are those of
`apply_chat_template`. fastokens does not say where its tokens are in the text, so the tokens are spelled out again, and
each answer is looked for in that spelling. If one is not there, as after a normalizer has changed it, the slower
reference encodes that chat.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rankwise.data.chat import Unusable
from rankwise.data.chat_folder import TRAINED_BIT
from rankwise.data.loss.parts import byte_characters
from rankwise.data.rendering.masks import ChatRenderer, ChatText
from rankwise.data.tokenizer import Tokenizer
from rankwise.errors import UserError
from rankwise.tokenize.engine import EncodedTexts, Engine, concatenate

SPELLED_TOKENS = 2**19  # at a time, because that takes 16 bytes of memory for each byte of text
BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
SPACE_MARK = "\u2581"  # SentencePiece writes it for a space


class ChatEncoder:
    """Several threads may call `encode` at once."""

    def __init__(self, engine: Engine, renderer: ChatRenderer) -> None:
        self._engine = engine
        self._markers = renderer.style.markers
        self._trains_all = renderer.train_on == "all"
        self._turn_ends = [token.encode() for token in renderer.style.turn_ends.words]
        spellings = _spell_vocabulary(engine.tokenizer)
        self._vocabulary_bytes = np.frombuffer(b"".join(spellings), np.uint8)
        self._sizes = np.fromiter(map(len, spellings), np.int32)
        self._places = np.cumsum(self._sizes, dtype=np.int32) - self._sizes  # in `_vocabulary_bytes`
        self._is_marker = np.zeros(len(spellings), bool)
        self._is_marker[self._markers.ids] = True

    def encode(self, chats: Sequence[ChatText], check_seed: int | None) -> EncodedTexts:
        """Encode chats as a shard stores them, with TRAINED_BIT set in each trained id."""
        encoded = self._engine.encode(chats, check_seed)
        if not chats:
            return encoded
        trained, unsure = self._find_trained_tokens(chats, encoded)
        stored = replace(encoded, ids=_with_mask(encoded.ids, trained, encoded.bounds[:-1]))
        if not unsure:
            return stored
        ids_of_chats = [stored.ids_of(index) for index in range(len(chats))]
        for index in unsure:
            ids_of_chats[index] = self._encode_slowly(chats[index])
        return replace(concatenate(ids_of_chats), losses=encoded.losses)

    def _find_trained_tokens(
        self, chats: Sequence[ChatText], encoded: EncodedTexts
    ) -> tuple[NDArray[np.bool_], list[int]]:
        """Return the mask of all the ids, and the chats for which it may be wrong."""
        ids = encoded.ids
        marker_counts = np.diff(np.searchsorted(np.flatnonzero(self._is_marker[ids]), encoded.bounds)).tolist()
        spelled, token_starts = self._spell(ids)
        chat_starts = token_starts[encoded.bounds].tolist()

        edges = []  # the start and the stop of each trained stretch of `spelled`
        unsure = []
        for index, chat in enumerate(chats):
            found = None
            if not chat.has_typed_marker and marker_counts[index] == chat.layout.markers:
                found = self._find_answers(chat, spelled, chat_starts[index], chat_starts[index + 1])
            if found is None:
                unsure.append(index)
            else:
                edges += found

        # These are the tokens that hold the first byte of an answer, and the first byte after it.
        token_edges = np.searchsorted(token_starts, np.array(edges, np.int32), side="right") - 1
        stretches = np.diff([0, *token_edges.tolist(), len(ids)])
        return np.repeat(np.arange(len(stretches)) % 2 == 1, stretches), unsure

    def _spell(self, ids: NDArray[Any]) -> tuple[bytes, NDArray[np.int32]]:
        """Return the text of some tokens, and where each of them begins in it. The last entry is the text's length."""
        sizes = self._sizes[ids]
        starts = np.zeros(len(ids) + 1, np.int32)
        np.cumsum(sizes, out=starts[1:])
        pieces = []
        for first in range(0, len(ids), SPELLED_TOKENS):
            block = slice(first, min(len(ids), first + SPELLED_TOKENS))
            places = np.repeat(self._places.take(ids[block]) - starts[block], sizes[block])
            places += np.arange(starts[block.start], starts[block.stop], dtype=np.int32)
            pieces.append(self._vocabulary_bytes.take(places).tobytes())
        return b"".join(pieces), starts

    def _find_answers(self, chat: ChatText, spelled: bytes, position: int, limit: int) -> list[int] | None:
        """Return the start and the stop of each answer in spelled[position:limit], or None if one is not there."""
        if self._trains_all:
            return [position, limit]
        edges = []
        done = 0
        for start, stop in chat.trained:
            before = chat[done:start].encode()
            answer = chat[start:stop].encode()
            if spelled.startswith(before + answer, position, limit):
                found = position + len(before)
            else:  # the tokenizer has changed the prompt, as by adding a space after a marker
                found = spelled.find(answer, position, limit)
                if found < 0 or self._count_turns(spelled[position:found]) != self._count_turns(before):
                    return None
            position = found + len(answer)
            edges += [found, position]
            done = stop
        return edges

    def _count_turns(self, text: bytes) -> int:
        """Count the ends of turns. That tells an answer from an earlier message with the same words."""
        return sum(map(text.count, self._turn_ends))

    def _encode_slowly(self, chat: ChatText) -> NDArray[np.uint32]:
        try:
            ids, trained = self._markers.encode(chat.pieces())
        except Unusable as error:
            raise UserError(f"The chat that ends with {chat[-200:]!r} {error}.") from None
        if self._trains_all:
            trained[:] = True
        return _with_mask(ids, trained, [0])


def _with_mask(ids: NDArray[Any], trained: NDArray[np.bool_], chat_starts: list[int]) -> NDArray[np.uint32]:
    trained[chat_starts] = False  # nothing comes before the first token, from which to predict it
    stored = trained.astype(np.uint32)
    stored *= np.uint32(TRAINED_BIT)
    stored |= ids
    return stored


def _spell_vocabulary(tokenizer: Tokenizer) -> list[bytes]:
    """Return the bytes of text that each id stands for. If they are wrong for some tokenizer, it is only slower."""
    spellings = [b""] * tokenizer.vocab
    pre_tokenizer = tokenizer.backend.pre_tokenizer
    is_byte_level = pre_tokenizer is not None and b'"ByteLevel"' in pre_tokenizer.__getstate__()
    to_bytes = {ord(character): byte for character, byte in byte_characters().items()}
    for token, number in tokenizer.ids.items():
        if is_byte_level:
            spellings[number] = token.translate(to_bytes).encode("latin-1", "replace")
        elif BYTE_TOKEN.fullmatch(token):
            spellings[number] = bytes.fromhex(token[3:5])
        else:
            spellings[number] = token.replace(SPACE_MARK, " ").encode()
    for number, added in tokenizer.backend.get_added_tokens_decoder().items():
        spellings[number] = added.content.encode()
    return spellings
