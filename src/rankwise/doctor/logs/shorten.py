"""Shortening a long log to its head, its tail, and the lines between them that may matter.

Parsing every line would take minutes per gigabyte. So the middle of a log is only scanned for alarm words, a block
at a time. A line's template is its letters in lower case. Lines that differ only in their numbers have the same
template, so a block usually has few templates to scan.
"""

import string
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass

LINE_COST = 100  # a budget is in bytes, and parsing a line takes about as long as this many more bytes
MAX_COPIES = 512  # lines with one template that are kept from the middle; every rank may print the same error
MAX_RARE_TEMPLATES = 50  # a block with more new templates holds ordinary text, such as generated samples
SAMPLE_INTERVAL_BYTES = 2**16
SAMPLE_BYTES = 600

# The words are written as templates, without spaces.
FATAL_WORDS = (b"traceback", b"outofmemory", b"slurmstepd", b"srunerror", b"cudaerror", b"watchdogcaught")
ALARM_WORDS = (b"error", b"fail", b"kill", b"timeout", b"cancelled", b"ncclwarn", b"assertion", b"nvrmxid", b"resum")

TO_LOWER_CASE = bytes.maketrans(f"{string.ascii_uppercase}\r".encode(), f"{string.ascii_lowercase}\n".encode())
NOT_LETTERS = bytes(set(range(256)) - set(f"{string.ascii_letters}\r\n".encode()))


@dataclass(frozen=True)
class _TailBlock:
    complete: bytes
    shortened: bytes  # what remains if the block turns out to be in the middle
    cost: int


def shorten(blocks: Iterator[bytes], budget: int) -> Iterator[bytes]:
    """Yield `budget` bytes from each end of a log, and the lines between them that may matter.

    Each block must end at the end of a line.
    """
    head_cost = 0
    for block in blocks:
        yield block
        head_cost += len(block) + LINE_COST * (block.count(b"\n") + block.count(b"\r"))
        if head_cost > budget:
            break

    # The length of a pipe is not known, so any block may be the last.
    scanner = _AlarmScanner(budget)
    tail: deque[_TailBlock] = deque()
    tail_cost = 0
    for block in blocks:
        templates = block.translate(TO_LOWER_CASE, NOT_LETTERS).split(b"\n")
        cost = len(block) + LINE_COST * len(templates)
        tail.append(_TailBlock(block, scanner.scan(block, templates), cost))
        tail_cost += cost
        while tail_cost - tail[0].cost > budget:
            oldest = tail.popleft()
            tail_cost -= oldest.cost
            yield oldest.shortened
    for tail_block in tail:
        yield tail_block.complete


@dataclass
class _Allowance:
    """How many more bytes of one group of lines may be kept."""

    bytes_left: int


class _AlarmScanner:
    """Picks lines from the middle of a log.

    There are three groups: lines with a fatal word, lines with an alarm word, and other rare lines. Each group has
    its own allowance, so that a flood of warnings cannot hide a fatal error.
    """

    def __init__(self, budget: int) -> None:
        self._fatal = _Allowance(budget)
        self._alarming = _Allowance(budget)
        self._rare = _Allowance(budget // 2)
        self._copies: Counter[bytes] = Counter()
        self._previous_templates: set[bytes] = set()
        self._bytes_since_sample = 0

    def scan(self, block: bytes, templates: list[bytes]) -> bytes:
        """Return the lines of this block that are worth parsing. `templates` has one entry for each line."""
        wanted = self._choose_templates(set(templates))
        kept = []
        if wanted:
            lines = block.replace(b"\r", b"\n").split(b"\n")
            for template, line in zip(templates, lines, strict=True):
                allowance = wanted.get(template)
                if allowance and allowance.bytes_left > 0 and self._copies[template] < MAX_COPIES:
                    allowance.bytes_left -= len(line) + LINE_COST
                    self._copies[template] += 1
                    kept.append(line)
        sample = [line for line in self._sample(block) if line not in kept[-2:]]
        return b"\n".join(kept + sample)

    def _choose_templates(self, templates: set[bytes]) -> dict[bytes, _Allowance]:
        """Return the templates to keep, each with its allowance. Those of the previous block are not new."""
        new = templates - self._previous_templates
        self._previous_templates = templates
        wanted = {}
        if self._rare.bytes_left > 0 and len(new) <= MAX_RARE_TEMPLATES:
            wanted.update(dict.fromkeys(new, self._rare))
        if self._alarming.bytes_left > 0:
            wanted.update(dict.fromkeys(_containing(new, ALARM_WORDS), self._alarming))
        if self._fatal.bytes_left > 0:
            wanted.update(dict.fromkeys(_containing(new, FATAL_WORDS), self._fatal))
        return wanted

    def _sample(self, block: bytes) -> list[bytes]:
        """Return the block's last two lines, at regular intervals. They show whether training continued."""
        self._bytes_since_sample += len(block)
        if self._bytes_since_sample <= SAMPLE_INTERVAL_BYTES:
            return []
        complete_lines = block[-SAMPLE_BYTES:].splitlines()[1:]
        if complete_lines:
            self._bytes_since_sample = 0
        return complete_lines[-2:]


def _containing(templates: set[bytes], words: tuple[bytes, ...]) -> list[bytes]:
    """Return the templates that contain one of the words."""
    all_templates = b"\n".join(templates)
    found = []
    for word in words:
        if word in all_templates:  # one search rules out most words
            found += [template for template in templates if word in template]
    return found
