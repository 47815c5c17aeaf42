"""Fills tensors with initial or stored values. A rank handles only the rows that it holds, never the whole model."""

import zlib
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from rankwise.config import InitConfig
from rankwise.core.architectures import ARCHITECTURES, NormPlacement
from rankwise.errors import UserError
from rankwise.store.checkpoints import TensorFiles

DEFAULT_INIT = InitConfig()
INIT_BLOCK_ROWS = 128
# The last weights of a block's attention and of its MLP.
BRANCH_ENDS = {
    NormPlacement.POST: ("post_attention_layernorm.weight", "post_feedforward_layernorm.weight"),
    NormPlacement.PRE: ("o_proj.weight", "down_proj.weight"),
}


class Rows(NamedTuple):
    """The rows of a tensor that this rank holds, from row `start` on."""

    local: Tensor
    start: int
    on_every_shard: bool = False  # the tensor is not sharded at all
    may_be_infinite: bool = False  # as in a mask. Anywhere else, such a value shows that the run has diverged

    @property
    def stop(self) -> int:
        return self.start + len(self.local)

    def overlaps(self, start: int, stop: int) -> bool:
        """Tell whether this rank may hold any of the rows from `start` to `stop`."""
        return start < self.stop and self.start < stop

    def fill(self, start: int, stop: int, source: Any) -> int:
        """Copy our rows from `source`, which holds the rows from `start` to `stop`. Return how many were copied.

        `source` is a tensor or a slice of a safetensors file. Only the rows that are needed are read from it.
        """
        first = max(start, self.start)
        end = min(stop, self.stop)
        if first >= end:
            return 0
        self.local[first - self.start : end - self.start] = source[first - start : end - start]
        return end - first


@torch.no_grad()
def initialise(weights: Mapping[str, Rows], seed: int, init: InitConfig = DEFAULT_INIT, arch: str = "olmo2") -> None:
    """Set the norms to a constant, and the matrices to normal random values.

    Each block of rows has its own random stream, so the values are the same for any layout and any device.
    """
    outer_stds = {"embed_tokens.weight": init.embedding_std, "lm_head.weight": init.head_std}
    branch_ends = BRANCH_ENDS[ARCHITECTURES[arch].norm]
    for name, rows in weights.items():
        scale = init.branch_scale if name.endswith(branch_ends) else 1.0
        if rows.local.ndim == 1:
            rows.local.fill_(scale)
            continue
        std = scale * outer_stds.get(name, init.matrix_std)
        columns = rows.local.shape[1]
        first_block_start = rows.start - rows.start % INIT_BLOCK_ROWS
        for start in range(first_block_start, rows.stop, INIT_BLOCK_ROWS):
            random = np.random.default_rng([seed, zlib.crc32(name.encode()), start])
            block = torch.from_numpy(random.standard_normal((INIT_BLOCK_ROWS, columns), np.float32))
            rows.fill(start, start + INIT_BLOCK_ROWS, block * std)


@torch.no_grad()
def load(tensors: Mapping[str, Rows], source: TensorFiles, stored_name: Callable[[str], str] = str) -> None:
    """Fill the tensors from stored files. `stored_name` turns a tensor's name into its name in those files."""
    with ExitStack() as open_files:

        @cache
        def open_once(file: str) -> Any:
            return open_files.enter_context(safe_open(source.folder / file, "pt"))

        for name, rows in tensors.items():
            key = stored_name(name)
            filled = 0
            for piece in source.pieces.get(key, []):
                if rows.overlaps(piece.start, piece.stop):
                    filled += rows.fill(piece.start, piece.stop, open_once(piece.file).get_slice(key))
            if filled != len(rows.local):
                raise UserError(f"{source.folder} lacks {key}, or part of it. Was it copied here from another run?")
