"""Deciding whether the input is plain text or chats, and telling the user what may be a mistake in either."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import datetime

from rankwise.core.console import log, plural
from rankwise.data.chat_documents import starts_with_chats, starts_with_text
from rankwise.data.documents import Documents, FilePiece
from rankwise.data.folder import ChatSettings, TrainOn
from rankwise.data.inputs import list_names
from rankwise.data.readers.base import BrokenRecord, normalize_name
from rankwise.data.records import is_plain_text
from rankwise.data.rendering.markers import Words, added_tokens
from rankwise.data.rendering.masks import ChatText
from rankwise.data.rendering.style import ChatStyle
from rankwise.data.tokenizer import Tokenizer
from rankwise.errors import UserError, ignore

# The keys of `count_notes`, beside the kinds of text that a template leaves out.
TYPED_MARKER = "typed marker"
EMPTY_ANSWER = "empty answer"
SAMPLED_FILES = 8
SAMPLED_CHARS = 2**18  # of each of them
MAX_CHARS_PER_MARKER = 20_000  # text with fewer markers than that only mentions them


def holds_chats(pieces: Sequence[FilePiece], field: str, *, has_chat_options: bool) -> bool:
    """Decide whether to read chats. Records that have both a text and a chat are text, unless an option says so."""
    if has_chat_options:
        plain = [piece.source.name for piece in pieces if piece.size and is_plain_text(piece.source, field)]
        if plain:
            raise UserError(
                f"--chat-template and --train-on are for chats, but this is plain text: {list_names(plain, 3)}. "
                "Leave out these options, or give only files of chats."
            )
        return True
    if not starts_with_text(pieces, field):
        return starts_with_chats(pieces, field)
    is_default = normalize_name(field) == "text"
    if is_default and starts_with_chats(pieces[:1], field, max_records=1):
        log.info("The input has both chats and a field `text`, which is used. For the chats, add --train-on assistant.")
    return False


def plan_chats(tokenizer: Tokenizer, train_on: TrainOn) -> ChatSettings:
    """Check that the tokenizer's template can be trained with, and return what the manifest records about it."""
    if not tokenizer.settings.get("chat_template"):
        raise UserError(
            f"The input holds chats, but the tokenizer {tokenizer.name} has no chat template. Use a chat model's, "
            "or add --chat-template plain or --chat-template FILE. If one field has all the text, use --text-field."
        )
    now = datetime.now()
    style = ChatStyle(tokenizer, now)
    end_of_turn = [tokenizer.ids[token] for token in style.stop_tokens]
    missing = style.find_missing_markers()
    if missing:
        log.warning(
            f"The chat template writes {list_names(missing, 3)}, which {tokenizer.name} splits into ordinary tokens. "
            "That works, but check that this is the template that you want."
        )
    return ChatSettings(
        train_on=train_on,
        end_of_turn=end_of_turn,
        template_sha256=hashlib.sha256(json.dumps(tokenizer.settings, sort_keys=True).encode()).hexdigest(),
        date=now.isoformat(timespec="seconds") if "strftime_now" in style.template.names else None,
    )


def count_notes(chats: Iterable[ChatText]) -> Counter[str]:
    """Count the chats that have a typed marker or an empty answer, and those that the template shortens."""
    notes: Counter[str] = Counter()
    for chat in chats:
        for kind in chat.layout.left_out:
            notes[kind] += 1
        if chat.has_typed_marker:
            notes[TYPED_MARKER] += 1
        if chat.has_empty_answer:
            notes[EMPTY_ANSWER] += 1
    return notes


def store_notes(settings: ChatSettings, notes_of_parts: Iterable[dict[str, int] | None]) -> None:
    """Add up what `count_notes` has found in each part, for the manifest."""
    notes: Counter[str] = Counter()
    for each in notes_of_parts:
        notes.update(each)
    settings.typed_markers = notes.pop(TYPED_MARKER, 0)
    settings.empty_answers = notes.pop(EMPTY_ANSWER, 0)
    settings.left_out = dict(sorted(notes.items()))


def warn_of_notes(settings: ChatSettings) -> None:
    """Say where the tokens differ from what the user may expect."""
    for kind, chats in settings.left_out.items():
        advice = "If you need it, give another --chat-template."
        if kind == "reasoning":
            advice = "Many templates keep it only after the last question, and some never do."
        log.warning(f"The chat template leaves out {kind} in {plural(chats, 'chat')}. {advice}")
    if settings.empty_answers:
        log.warning(
            f"In {plural(settings.empty_answers, 'chat')}, an answer is empty, which teaches the model to say nothing. "
            "If that is a mistake, remove such chats and tokenize again."
        )
    if settings.typed_markers:
        log.warning(
            f"In {plural(settings.typed_markers, 'chat')}, a message has one of the tokenizer's markers in it. That "
            "stays ordinary text. If you have put the messages through a chat template, give them without it."
        )


def warn_of_markers_in_text(pieces: Sequence[FilePiece], field: str, tokenizer: Tokenizer) -> None:
    """Warn of plain text that is full of markers. It is most often chats that were put through their template."""
    markers = Words(text for text, token in added_tokens(tokenizer).items() if token.special)
    step = max(1, len(pieces) // SAMPLED_FILES)
    for piece in pieces[::step][:SAMPLED_FILES]:
        sample = _read_sample(piece, field)
        found = markers.pattern.findall(sample)
        if len(found) >= max(2, len(sample) / MAX_CHARS_PER_MARKER):
            [(marker, _)] = Counter(found).most_common(1)
            log.warning(
                f"{piece.source.name} is full of markers such as {marker}, which stay ordinary text here, so a model "
                "would not learn them. Give chats as records with `messages`, without the template, and with "
                "--train-on assistant. Give other text with one record for each document, without markers."
            )
            return


def _read_sample(piece: FilePiece, field: str) -> str:
    texts = []
    chars = 0
    with ignore(UserError):  # the job reports it, when it gets there
        for record in Documents([piece], field).hashed():
            text = "" if isinstance(record, BrokenRecord) else record[0][:SAMPLED_CHARS]
            texts.append(text)
            chars += len(text) + 1
            if chars >= SAMPLED_CHARS:
                break
    return "".join(texts)
