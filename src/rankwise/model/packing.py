"""Telling a model where the chats of a micro-batch start, and which of its tokens are trained.

This does not go through the model's arguments, so that a user's loss can call `model(inputs)` as it does for plain
text.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rankwise.core import device as devices
from rankwise.data.batches import PADDING
from rankwise.data.chat_batches import PackedRows
from rankwise.errors import UserError

# The trained tokens are filled up to a multiple of this. A size of 0 or 1 would need a compilation of its own.
TRAINED_ALIGNMENT = 8


class ChatBounds(NamedTuple):
    """Where each chat starts when the rows are joined into one, followed by the number of tokens.

    That number is repeated up to a fixed length, so a compiled block sees the same shapes for any number of chats.
    """

    on_device: Tensor
    on_host: Tensor  # reading this copy does not make the host wait for the device


class Packing(NamedTuple):
    positions: Tensor  # [rows, seq_len]
    bounds: ChatBounds
    trained: Tensor  # the places of the trained tokens when the rows are joined into one
    trained_targets: Tensor

    def select_trained(self, values: Tensor) -> Tensor:
        """Turn [rows, seq_len, size] into [trained tokens, size]."""
        return values.flatten(0, 1).index_select(0, self.trained)


_current: Packing | None = None  # not per thread, because a GPU's backward pass recomputes in a thread of its own


def upload_packing(rows: PackedRows, device: torch.device) -> Packing:
    """Work out on the host all that has a varying size, and put it on the device."""
    tokens = rows.positions.size
    starts = np.flatnonzero(rows.positions == 0)
    bounds = np.pad(starts, (0, tokens + 1 - len(starts)), constant_values=tokens).astype(np.int32)

    trained = np.flatnonzero(rows.targets != PADDING)
    filling = (0, TRAINED_ALIGNMENT - len(trained) % TRAINED_ALIGNMENT)
    trained_targets = np.pad(rows.targets.ravel()[trained], filling, constant_values=PADDING)
    return Packing(
        positions=devices.upload(rows.positions, device),
        bounds=ChatBounds(devices.upload(bounds, device), torch.from_numpy(bounds)),
        trained=devices.upload(np.pad(trained, filling), device),
        trained_targets=devices.upload(trained_targets, device),
    )


@contextmanager
def use_packing(packing: Packing | None) -> Iterator[None]:
    """Make the packing apply to every forward pass in the block. None means plain text."""
    global _current
    _current = packing
    try:
        yield
    finally:
        _current = None


def current_packing() -> Packing | None:
    return _current


def packing_of(inputs: Tensor) -> Packing | None:
    """Return the packing that applies to a model's inputs, or None for plain text."""
    if _current is not None and inputs.shape != _current.positions.shape:
        raise UserError(
            f"The loss called the model with inputs of the shape {list(inputs.shape)}, but the chats were packed for "
            f"{list(_current.positions.shape)}. Call the model with all of the inputs, and cut its result instead."
        )
    return _current
