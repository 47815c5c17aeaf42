"""Showing single tokens as text."""

from collections.abc import Collection
from typing import Any

INVALID = "\ufffd"  # what a decoder writes for part of a character
MAX_TOKENS_PER_CHARACTER = 8
MAX_WORDS_SHOWN = 12

# A byte-level tokenizer writes a printable byte as that character, and the other bytes, in order, as the characters
# from 256 up. The tokenizers library cannot undo that for part of a character: its decoder gives INVALID.
UNPRINTABLE_BYTES = [*range(33), *range(127, 161), 173]
BYTE_OF_CHARACTER = {chr(byte): byte for byte in range(256) if byte not in UNPRINTABLE_BYTES}
BYTE_OF_CHARACTER |= {chr(256 + index): byte for index, byte in enumerate(UNPRINTABLE_BYTES)}


def token_text(tokenizer: Any, token: int) -> str:
    """Return a token as text, with its leading space. Part of a character is shown as its bytes, such as \\xe6\\x9d."""
    # Decode it after another token, because SentencePiece drops the first space of a text.
    anchor = tokenizer.encode("a", add_special_tokens=False)[-1:]
    anchor_text = tokenizer.decode(anchor, clean_up_tokenization_spaces=False)
    text = tokenizer.decode([*anchor, token], clean_up_tokenization_spaces=False).removeprefix(anchor_text)
    if text and INVALID not in text:
        return text

    piece = tokenizer.convert_ids_to_tokens(token) or f"<{token}>"
    is_byte_level = not piece.isascii() and all(character in BYTE_OF_CHARACTER for character in piece)
    if INVALID in text and is_byte_level:
        return bytes(BYTE_OF_CHARACTER[character] for character in piece).decode(errors="backslashreplace")
    return piece


def format_words(words: Collection[str]) -> str:
    """List tokens' texts for a message, each in quotes."""
    text = ", ".join(map(repr, list(words)[:MAX_WORDS_SHOWN]))
    if len(words) > MAX_WORDS_SHOWN:
        text += f" and {len(words) - MAX_WORDS_SHOWN:,} more"
    return text


def prompt_labels(tokenizer: Any, tokens: list[int]) -> list[str]:
    """Return a text for each token. A character of several tokens is shown at the last, with "…" at the others."""
    labels = []
    pending: list[int] = []
    for token in tokens:
        pending.append(token)
        text = tokenizer.decode(pending)
        if text.endswith(INVALID) and len(pending) < MAX_TOKENS_PER_CHARACTER:
            labels.append("…")
            continue
        if len(pending) == 1:
            text = token_text(tokenizer, token)
        labels.append(text)
        pending = []
    return labels
