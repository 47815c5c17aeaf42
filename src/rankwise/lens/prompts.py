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
from rankwise.errors import UserError, first_line
from rankwise.lens.corpus import PromptCorpus

# Some templates, such as Llama 3.2's, write the date. With the real one, a prompt would be another one tomorrow.
TODAY = datetime(2025, 1, 1)
ASKS_THE_DATE = re.compile(r"""strftime_now\(\s*("[^"]*"|'[^']*')\s*\)""")


class Prompt(BaseModel):
    id: str  # a hash of `tokens` and `start`, before any response was sampled
    record: str
    half: int  # 0 or 1, for the split-half error
    start: int
    tokens: list[int]
    dtype: str | None = None  # in which its Jacobian was computed, once it has been


@dataclass(frozen=True)
class PromptEncoder:
    """How an example becomes a window."""

    tokenizer: Any
    skip_first: int
    max_seq_len: int
    response_window_len: int
    generate: bool

    def __call__(self, example: Example) -> tuple[list[int], int]:
        """The tokens, and the first scored position."""
        if example.text:
            tokens = self.tokenizer(example.text, truncation=True, max_length=self.max_seq_len).input_ids
            start = self.skip_first
        else:
            context, response = self._exchange(example)
            # One token more than the window, because the last is not scored.
            tokens = (context + response[: self.response_window_len + 1])[: self.max_seq_len]
            start = max(self.skip_first, len(context) if response or self.generate else 0)
            if start >= self.max_seq_len - 1:
                raise Unusable(f"the prompt leaves no room for a response in {self.max_seq_len} tokens")
        if len(tokens) - 1 <= start and not self.generate:
            raise Unusable(f"too short to have a position to score after --skip-first {self.skip_first}")
        return tokens, start

    def _exchange(self, example: Example) -> tuple[list[int], list[int]]:
        """The two are tokenized apart, as they were when the response was written."""
        prompt, response = example.prompt, example.response
        if isinstance(prompt, str) or self._is_templated(prompt):
            text = prompt if isinstance(prompt, str) else prompt[0][1]
            specials = not (self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token))
        elif self.tokenizer.chat_template:
            text, specials = chat_text(self.tokenizer, prompt), False
            if text.rstrip().endswith("<think>"):  # some templates open the reasoning themselves
                response = response.removeprefix("<think>").removeprefix("\n")
        else:
            text, specials = "\n\n".join(content for _, content in prompt), True
            if not text[-1:].isspace() and not response[:1].isspace():
                text += "\n"
        context = self.tokenizer.encode(text, add_special_tokens=specials, verbose=False)
        return context, self.tokenizer.encode(response, add_special_tokens=False, verbose=False)

    def _is_templated(self, turns: Turns) -> bool:
        markers = (token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special)
        return len(turns) == 1 and turns[0][1].startswith(tuple(markers))


def chat_text(tokenizer: Any, turns: Turns) -> str:
    """Up to where the assistant starts to answer."""
    messages = [{"role": role, "content": content} for role, content in turns]
    template = ASKS_THE_DATE.sub(lambda call: TODAY.strftime(call[1]), tokenizer.get_chat_template())
    try:
        return tokenizer.apply_chat_template(
            messages, chat_template=template, add_generation_prompt=True, tokenize=False
        )
    except TemplateError as error:
        raise Unusable(f"refused by the chat template ({first_line(error):.100})") from None


def choose(
    corpus: PromptCorpus, cutting: PromptEncoder, seed: int, offset: int, count: int
) -> tuple[list[Prompt], str]:
    """The usable prompts numbered `offset` to `offset + count` in the shuffled corpus, and the corpus's fingerprint."""
    wanted = offset + count
    reach = 2 * wanted + 1000
    while True:
        head = corpus.head(reach, seed)
        usable, passed_over = _first_usable(head.examples, cutting, wanted)
        if len(usable) == wanted or reach >= head.distinct:
            break
        reach *= 8

    unit = "passages" if set(corpus.file_kinds) == {"text"} else "records"
    log.info(f"{corpus.name}: {head.records:,} {unit}, {head.distinct:,} distinct examples.")
    skipped = head.skipped + passed_over
    for reason, number in skipped.most_common():
        log.info(f"  Skipped {number:,}{' of those drawn' if reason in passed_over else ''}: {reason}.")
    for key, number in head.unread.most_common():
        log.warning(
            f"`{key}`, in {number:,} of the records, is not read. To fit on the reasoning too, put it at the "
            "start of the response as the model writes it, such as between <think> and </think>."
        )
    if not usable:
        raise UserError(
            f"No record of {corpus.name} can be used: {skipped.most_common()[0][0]}. "
            "Give other --data, a lower --skip-first, or a higher --max-seq-len if the model takes one."
        )
    if len(usable) <= offset:
        raise UserError(f"--offset {offset} is past the {len(usable):,} usable prompts of {corpus.name}. Lower it.")
    if len(usable) < wanted:
        log.warning(f"There are only {len(usable) - offset:,} prompts to fit on, not {count:,}.")
    return usable[offset:], head.fingerprint


def _first_usable(
    examples: list[tuple[str, Example]], cutting: PromptEncoder, count: int
) -> tuple[list[Prompt], Counter[str]]:
    usable: dict[str, Prompt] = {}
    skipped: Counter[str] = Counter()
    for where, example in examples:
        if len(usable) == count:
            break
        try:
            tokens, start = cutting(example)
        except Unusable as reason:
            skipped[str(reason)] += 1
            continue
        name = hashlib.sha256(f"{start} {tokens}".encode()).hexdigest()[:24]
        if name in usable:
            skipped["the same tokens as another, once cut to length"] += 1
        else:
            usable[name] = Prompt(id=name, record=where, half=len(usable) % 2, start=start, tokens=tokens)
    return list(usable.values()), skipped
