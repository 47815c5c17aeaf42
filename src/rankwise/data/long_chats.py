"""Reporting the chats that are longer than a row.

They are left out, and not cut. A chat that is cut has lost the end of its answer, with the token that teaches a model
to stop.
"""

import numpy as np

from rankwise.core.console import log
from rankwise.data.chat_folder import Chats
from rankwise.data.chat_rows import input_lengths
from rankwise.errors import UserError


def check_lengths(
    chats: Chats, seq_len: int, *, kind: str, key: str = "data.seq_len=", may_refuse: bool = True
) -> None:
    """Warn if some chats are too long, and refuse if most are. In messages, `key` stands before the length."""
    lengths = input_lengths(chats)
    is_too_long = lengths > seq_len
    too_long = int(is_too_long.sum())
    if too_long == 0:
        return
    verb = "is" if too_long == 1 else "are"
    problem = f"{too_long:,} of the {len(chats):,} {kind} in {_name_folders(chats)} {verb} longer than {key}{seq_len}"
    way_out = f"With {key}{lengths.max()} all of them fit"
    if may_refuse and 2 * too_long > len(chats):
        half_fit = np.sort(lengths)[(len(chats) - 1) // 2]
        raise UserError(
            f"{problem}. Chats are never cut, and at least half of them must fit. "
            f"{way_out}, and with {key}{half_fit} half of them do. Raise it, or shorten the chats."
        )
    lost_share = chats.trained_counts[is_too_long].sum() / chats.trained_tokens
    log.warning(f"{problem}, and {verb} left out. That is {lost_share:.1%} of the trained tokens. {way_out}.")


def _name_folders(chats: Chats) -> str:
    first, *others = dict.fromkeys(file.path.parent for file in chats.files)
    if others:
        return f"{first} and the other folders"
    return str(first)
