"""Choosing a fit's prompts from a corpus, and turning each into tokens and a window of scored positions."""

import hashlib
import re
from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from jinja2 import TemplateError
from pydantic import BaseModel

from rankwise.core.console import log
from rankwise.data.chat import Example, Turns, Unusable
from rankwise.data.loss.check import check_with_transformers
from rankwise.errors import UserError, first_line
from rankwise.lens.corpus import CorpusHead, DrawnExample, PromptCorpus
from rankwise.lens.window import ScoredWindow

# Some templates, such as Llama 3.2's, write the date. With the real date, a prompt would have other tokens tomorrow.
FIXED_DATE = datetime(2025, 1, 1)
DATE_CALL = re.compile(r"""strftime_now\(\s*("[^"]*"|'[^']*')\s*\)""")
SPARE_EXAMPLES = 1000  # drawn beyond twice the number of prompts, because some examples prove unusable
DRAW_GROWTH = 8  # if that is not enough, the corpus is read again for this many times more
# A long text is cut before it is tokenized, to save memory. What is left has far more tokens than are used.
MAX_CHARS_PER_TOKEN = 32
SPARE_CHARS = 2**16
ID_LENGTH = 24  # hex digits


class Prompt(BaseModel):
    """A tokenized prompt, as plans and checkpoints store it."""

    id: str  # a hash of `tokens` and `start`, before any response was sampled
    record: str  # as "file:number"
    half: int  # 0 or 1, for the split-half error
    start: int  # the first scored position
    tokens: list[int]
    dtype: str | None = None  # in which its Jacobian was computed. None until then

    @property
    def window(self) -> ScoredWindow:
        return ScoredWindow(self.tokens, self.start)


@dataclass(frozen=True)
class PromptEncoder:
    """Turns examples into tokens. Apart from the tokenizer, each field is the flag of the same name."""

    tokenizer: Any
    skip_first: int
    max_seq_len: int
    response_window_len: int
    generate: bool

    def encode(self, example: Example) -> ScoredWindow:
        """Tokenize an example. Raise Unusable if it has no position to score."""
        if example.text:
            text = example.text[: self._max_chars]
            tokens = self.tokenizer(text, truncation=True, max_length=self.max_seq_len).input_ids
            check_with_transformers(self.tokenizer, [text], tokens)
            window = ScoredWindow(tokens, self.skip_first)
        else:
            window = self._encode_exchange(example)
        if window.scored < 1 and not self.generate:
            raise Unusable(f"too short to have a position to score after --skip-first {self.skip_first}")
        return window

    @property
    def _max_chars(self) -> int:
        return SPARE_CHARS + MAX_CHARS_PER_TOKEN * self.max_seq_len

    def _encode_exchange(self, example: Example) -> ScoredWindow:
        context, response = self._tokenize_parts(example)
        response = response[: self.response_window_len + 1]  # one more, because the last token is not scored
        start = self.skip_first
        if response or self.generate:  # the prompt is then only context
            start = max(start, len(context))
        if start >= self.max_seq_len - 1:
            raise Unusable(f"the prompt leaves no room for a response in {self.max_seq_len} tokens")
        return ScoredWindow((context + response)[: self.max_seq_len], start)

    def _tokenize_parts(self, example: Example) -> tuple[list[int], list[int]]:
        """Tokenize the prompt and the response separately, as they were when the response was generated."""
        prompt = example.prompt
        response = example.response[: self._max_chars]
        if not isinstance(prompt, str) and self._is_already_templated(prompt):
            prompt = prompt[0].content

        if isinstance(prompt, str):
            text = prompt
            bos = self.tokenizer.bos_token
            add_special_tokens = not (bos and text.startswith(bos))
        elif self.tokenizer.chat_template:
            text = apply_chat_template(self.tokenizer, prompt)
            add_special_tokens = False
            if text.rstrip().endswith("<think>"):  # some templates open the reasoning themselves
                response = response.removeprefix("<think>").removeprefix("\n")
        else:
            text = "\n\n".join(turn.content for turn in prompt)
            add_special_tokens = True
            if not text[-1:].isspace() and not response[:1].isspace():
                text += "\n"
        if len(text) > self._max_chars:
            raise Unusable(f"the prompt leaves no room for a response in {self.max_seq_len} tokens")
        context = self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        response_tokens = self.tokenizer.encode(response, add_special_tokens=False, verbose=False)
        check_with_transformers(self.tokenizer, [text, response], context + response_tokens)
        return context, response_tokens

    def _is_already_templated(self, turns: Turns) -> bool:
        """Check for a single turn that begins with a special token."""
        if len(turns) != 1:
            return False
        added_tokens = self.tokenizer.added_tokens_decoder.values()
        markers = tuple(token.content for token in added_tokens if token.special)
        return turns[0].content.startswith(markers)


def apply_chat_template(tokenizer: Any, turns: Turns) -> str:
    """Return the text of a chat, up to the point where the assistant starts to answer."""
    messages = [{"role": turn.role, "content": turn.content} for turn in turns]
    template = DATE_CALL.sub(lambda call: FIXED_DATE.strftime(call[1]), tokenizer.get_chat_template())
    try:
        return tokenizer.apply_chat_template(
            messages, chat_template=template, add_generation_prompt=True, tokenize=False
        )
    except TemplateError as error:
        raise Unusable(f"refused by the chat template ({first_line(error):.100})") from None


def choose_prompts(
    corpus: PromptCorpus, encoder: PromptEncoder, seed: int, offset: int, count: int
) -> tuple[list[Prompt], str]:
    """Return `count` usable prompts from `offset` on in the shuffled corpus, and the corpus's fingerprint."""
    needed = offset + count
    to_draw = 2 * needed + SPARE_EXAMPLES
    while True:
        head = corpus.head(to_draw, seed)
        usable, unusable = _first_usable(head.examples, encoder, needed)
        if len(usable) == needed or to_draw >= head.distinct:
            break
        to_draw *= DRAW_GROWTH

    _log_counts(corpus, head, unusable)
    if not usable:
        main_reason, _ = (head.skipped + unusable).most_common()[0]
        raise UserError(
            f"No record of {corpus.name} can be used: {main_reason}. "
            "Give other --data, a lower --skip-first, or a higher --max-seq-len if the model allows it."
        )
    if len(usable) <= offset:
        raise UserError(f"--offset {offset} is past the {len(usable):,} usable prompts of {corpus.name}. Lower it.")
    if len(usable) < needed:
        log.warning(f"There are only {len(usable) - offset:,} prompts to fit on, not {count:,}.")
    return usable[offset:], head.fingerprint


def _first_usable(
    examples: list[DrawnExample], encoder: PromptEncoder, count: int
) -> tuple[list[Prompt], Counter[str]]:
    """Return the first `count` examples that give a prompt, and how many others were skipped for each reason."""
    usable: dict[str, Prompt] = {}
    unusable: Counter[str] = Counter()
    for drawn in examples:
        if len(usable) == count:
            break
        try:
            window = encoder.encode(drawn.example)
        except Unusable as reason:
            unusable[str(reason)] += 1
            continue
        tokens = list(window.tokens)
        prompt_id = hashlib.sha256(f"{window.start} {tokens}".encode()).hexdigest()[:ID_LENGTH]
        if prompt_id in usable:
            unusable["the same tokens as another, once cut to length"] += 1
            continue
        half = len(usable) % 2
        usable[prompt_id] = Prompt(id=prompt_id, record=drawn.location, half=half, start=window.start, tokens=tokens)
    return list(usable.values()), unusable


def _log_counts(corpus: PromptCorpus, head: CorpusHead, unusable: Counter[str]) -> None:
    """Tell the user what the corpus holds. `unusable` counts only among the examples that were tokenized."""
    unit = "passages" if corpus.has_only_text_files() else "records"
    log.info(f"{corpus.name}: {head.records:,} {unit}, {head.distinct:,} distinct examples.")
    for reason, count in (head.skipped + unusable).most_common():
        if reason in unusable:
            log.info(f"  Skipped {count:,} of those drawn: {reason}.")
        else:
            log.info(f"  Skipped {count:,}: {reason}.")
    for key, count in head.unread_reasoning.most_common():
        log.warning(
            f"The field `{key}`, in {count:,} of the records, is not read. To fit on the reasoning too, put it at "
            "the start of the response as the model writes it, for example between <think> and </think>."
        )
