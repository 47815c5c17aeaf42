"""From a word that a user types to the one token that stands for it."""

import re
from typing import Any

from rankwise.data.documents import SURROGATE
from rankwise.errors import UserError
from rankwise.lens.token_text import token_text

TOKEN_ID = re.compile(r"id:([0-9]{1,18})")
MAX_PIECES_SHOWN = 6


def find_token(tokenizer: Any, word: str, vocab: int, flag: str) -> int:
    """Return the token of a word, or of "id:N". `flag` is for messages.

    Within a sentence a word follows a space, so "Paris" means " Paris" if the tokenizer has that token.
    """
    if not isinstance(word, str) or not word or SURROGATE.search(word):
        raise UserError(f"{flag} {word!r:.60} is empty or not text. Give a word, or a token's number as in id:42.")
    by_id = TOKEN_ID.fullmatch(word)
    if by_id:
        token = int(by_id[1])
    else:
        token = _encode_word(tokenizer, word, flag)
    if token >= vocab:
        raise UserError(f"{flag} {word} is the token {token}, but the model's are 0 to {vocab - 1}. Give another word.")
    return token


def _encode_word(tokenizer: Any, word: str, flag: str) -> int:
    forms = [word] if word[0].isspace() else [f" {word}", word]
    # SentencePiece adds a space of its own, so each form is looked for in the tokens of all spellings.
    encodings = [tokenizer.encode(text, add_special_tokens=False, verbose=False) for text in (*forms, word.strip())]
    tokens_by_text = {token_text(tokenizer, token): token for tokens in encodings for token in set(tokens[:2])}
    for form in forms:
        if form in tokens_by_text:
            return tokens_by_text[form]

    pieces = [f"{token_text(tokenizer, token)!r} (id:{token})" for token in encodings[0][:MAX_PIECES_SHOWN]]
    raise UserError(
        f"{flag} {word!r:.60} is not one token of this model. It starts with {', '.join(pieces)}. "
        "Give one of these pieces, or another word."
    )
