"""Filling tensors with fresh or stored values. A rank handles only the rows it holds, never a whole model."""

import zlib
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from rankwise.errors import UserError
from rankwise.store.checkpoints import TensorFiles

INIT_STD = 0.02
INIT_BLOCK_ROWS = 128


class Rows(NamedTuple):
    """The rows of a tensor that this rank holds, from row `start` on."""

    local: Tensor
    start: int
    on_every_shard: bool = False  # the tensor is not cut at all

    @property
    def stop(self) -> int:
        return self.start + len(self.local)

    def fill(self, start: int, stop: int, read: Callable[[slice], Tensor]) -> int:
        """Copy what overlaps from a source that has rows `start` to `stop`. Returns how many rows that was."""
        first, last = max(start, self.start), min(stop, self.stop)
        if first < last:
            self.local[first - self.start : last - self.start] = read(slice(first - start, last - start))
        return max(0, last - first)


@torch.no_grad()
def initialise(weights: Mapping[str, Rows], seed: int) -> None:
    """Each block of rows has a random stream of its own, so the values are the same for any layout and device."""
    for name, rows in weights.items():
        if rows.local.ndim == 1:
            rows.local.fill_(1.0)
            continue
        for start in range(rows.start - rows.start % INIT_BLOCK_ROWS, rows.stop, INIT_BLOCK_ROWS):
            random = np.random.default_rng([seed, zlib.crc32(name.encode()), start])
            block = torch.from_numpy(random.standard_normal((INIT_BLOCK_ROWS, rows.local.shape[1]), np.float32))
            rows.fill(start, start + INIT_BLOCK_ROWS, (block * INIT_STD).__getitem__)


@torch.no_grad()
def load(tensors: Mapping[str, Rows], source: TensorFiles, stored_name: Callable[[str], str] = str) -> None:
    with ExitStack() as open_files:

        @cache
        def opened(file: str) -> Any:
            return open_files.enter_context(safe_open(source.folder / file, "pt"))

        for name, rows in tensors.items():
            key, filled = stored_name(name), 0
            for file, start, stop in source.pieces.get(key, []):
                if start < rows.stop and rows.start < stop:
                    filled += rows.fill(start, stop, opened(file).get_slice(key).__getitem__)
            if filled != len(rows.local):
                raise UserError(f"{source.folder} lacks {key}, or part of it. Was it copied here from another run?")
