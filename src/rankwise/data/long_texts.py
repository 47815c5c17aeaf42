"""Encoding a long text in overlapping windows, because a tokenizer needs over 100 bytes of memory for each character.

A window's first and last tokens may be wrong, since they lack their neighbours. So the overlap of two windows is also
encoded alone. If its second half ends the earlier window and its first half begins the later one, then both windows
have a boundary between tokens in its middle, and they are joined there. This needs no knowledge of the tokenizer.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

WINDOW_CHARS = 2**18
OVERLAP_CHARS = 2**11
MAX_SHIFTS = 130  # in a long run of one character, the overlap must begin where a token does

Ids = NDArray[Any]
EncodeSpan = Callable[[int, int], Ids]  # it encodes text[start:stop]


def encode_in_windows(encode: EncodeSpan, length: int) -> tuple[Ids, bool]:
    """Return the ids of a text of `length` characters, and whether they are those of the text in one piece."""
    stop = min(length, WINDOW_CHARS)
    window = encode(0, stop)
    dtype = window.dtype
    finished = bytearray()  # unlike a list of arrays, it need not be copied at the end
    is_exact = True
    while stop < length:
        next_stop = min(length, stop + WINDOW_CHARS)
        joined = _join(encode, window, stop, next_stop)
        if joined is None:  # no text is lost, but a token that would have crossed this place is split
            is_exact = False
            joined = window, encode(stop, next_stop)
        earlier, window = joined
        finished += earlier.tobytes()
        stop = next_stop
    finished += window.tobytes()
    return np.frombuffer(finished, dtype), is_exact


def _join(encode: EncodeSpan, earlier: Ids, stop: int, next_stop: int) -> tuple[Ids, Ids] | None:
    """Encode the window after `earlier`, which ends at `stop`. Returns the two without their overlap, if they agree."""
    for shift in range(MAX_SHIFTS):
        start = stop - OVERLAP_CHARS - shift
        overlap = encode(start, stop)
        middle = len(overlap) // 2
        kept = len(earlier) - len(overlap[middle:])
        if kept >= 0 and np.array_equal(earlier[kept:], overlap[middle:]):
            later = encode(start, next_stop)
            if np.array_equal(later[:middle], overlap[:middle]):
                return earlier[:kept], later[middle:]
            return None
    return None
