"""How the fast path divides its work to stay within a memory budget.

The estimates count the tensors that the other modules of this package make. A test compares them with the real peak.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

from rankwise.lens.fast.attention import KEYS_AT_ONCE, AttentionTile
from rankwise.lens.fast.mlp import MlpMethod
from rankwise.lens.window import ScoredWindow

FP32 = 4  # bytes
# A GPU is fastest with few, large products. A CPU is fastest when the operands stay in its cache.
GPU_MLP_BYTES = 2**30
GPU_ATTENTION_BYTES = 2**31
GPU_ROW_MULTIPLE = 8
CPU_MLP_BYTES = 2**25
# Writing and reading one number of a position's matrix A takes as long as this many multiply-adds.
GPU_FORMING_COST = 512
CPU_FORMING_COST = 96
# Windows of more scored positions than these get larger tiles.
MEDIUM_WINDOW = 256
LONG_WINDOW = 512


@dataclass(frozen=True)
class Sizes:
    """The dimensions of a model and a prompt, and the bytes that the fast path needs for them."""

    blocks: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    length: int  # tokens in the prompt
    scored: int  # positions
    item_size: int  # bytes of a number in the matrix products: 4 or 2

    @classmethod
    def from_config(cls, config: Any, window: ScoredWindow, item_size: int) -> Self:
        """Take the dimensions from one of transformers' configs."""
        return cls(
            blocks=config.num_hidden_layers,
            width=config.hidden_size,
            hidden=config.intermediate_size,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
            length=len(window.tokens),
            scored=window.scored,
            item_size=item_size,
        )

    @property
    def qkv_width(self) -> int:
        """The width of queries, keys and values together."""
        return (self.heads + 2 * self.kv_heads) * self.head_dim

    def cotangent_bytes(self, rows: int) -> int:
        """Return the bytes of the cotangents in a sweep of this many rows."""
        return FP32 * self.scored * rows * self.width

    def kept_bytes(self) -> int:
        """Return the bytes that are kept for all blocks: each one's input and Jacobian, and in fp32 its basis."""
        square_matrices = 1
        if self.item_size == FP32:
            square_matrices += 2  # the basis and its inverse
        return FP32 * self.blocks * self.width * (self.length + square_matrices * self.width)

    def block_bytes(self) -> int:
        """Return the bytes for the current block: its activations, and the weights and tables of one branch."""
        activations = FP32 * self.length * (5 * self.hidden + 5 * self.qkv_width + 6 * self.width)
        mlp = FP32 * (8 * self.hidden * (self.width + self.scored) + 4 * self.width**2)

        queries = self.scored * self.heads
        map_size = self.head_dim**2
        tables = self.item_size * queries * (map_size + self.scored)
        projections = FP32 * 4 * self.qkv_width * (self.width + self.scored)
        forming_maps = FP32 * (3 * queries // self.kv_heads * (map_size + self.length) + 2 * KEYS_AT_ONCE * map_size)
        return activations + max(mlp, tables + projections + forming_maps)

    def mlp_bytes_per_position(self, rows: int, method: MlpMethod) -> int:
        """Return the work space for one position in the MLP's backward pass."""
        input_and_output = 2 * FP32 * rows * self.width
        inner = self.item_size * self.hidden * self.width
        if method is MlpMethod.MATRICES:
            return inner + self.item_size * self.width**2 + input_and_output
        d_hidden = self.item_size * rows * self.hidden
        if method is MlpMethod.INNER:
            return inner + d_hidden + input_and_output
        return 3 * d_hidden + input_and_output

    def attention_bytes_per_row(self, keys_per_tile: int) -> int:
        """Return the work space for one row in attention's backward pass."""
        scores = 2 * self.heads // self.kv_heads * keys_per_tile
        products = self.item_size * (4 * self.qkv_width + scores)
        input_and_output = 2 * FP32 * (self.heads * self.head_dim + self.width)
        return self.scored * (products + input_and_output)


@dataclass(frozen=True)
class Tiling:
    """How much the fast path does at once."""

    rows: int  # of the Jacobians, in one sweep
    mlp_method: MlpMethod
    mlp_positions: int
    attention_rows: int
    attention_tile: AttentionTile
    peak_bytes: int


def make_tiling(sizes: Sizes, rows: int, *, on_gpu: bool, mlp_method: MlpMethod) -> Tiling:
    """Return the tiling for sweeps of `rows` rows, with the given method for the MLP."""
    if on_gpu:
        tile, attention_rows = _attention_on_gpu(sizes)
        mlp_bytes = GPU_MLP_BYTES
    else:
        tile, attention_rows = _attention_on_cpu(sizes)
        mlp_bytes = CPU_MLP_BYTES
    attention_rows = min(attention_rows, rows)
    mlp_bytes = min(mlp_bytes, sizes.block_bytes() // 2)  # a small model may have a small budget
    bytes_per_position = sizes.mlp_bytes_per_position(rows, mlp_method)
    mlp_positions = min(max(1, mlp_bytes // bytes_per_position), sizes.scored)

    work_space = max(mlp_positions * bytes_per_position, attention_rows * sizes.attention_bytes_per_row(tile.keys))
    peak_bytes = sizes.kept_bytes() + sizes.block_bytes() + work_space + sizes.cotangent_bytes(rows)
    return Tiling(rows, mlp_method, mlp_positions, attention_rows, tile, peak_bytes)


def tiling_for_rows(sizes: Sizes, rows: int, *, on_gpu: bool) -> Tiling:
    """Return the tiling for sweeps of `rows` rows, with the cheapest method for the MLP."""
    forming = sizes.hidden * (GPU_FORMING_COST if on_gpu else CPU_FORMING_COST)
    costs = {
        MlpMethod.ROWS: 3 * sizes.hidden * rows,
        MlpMethod.INNER: forming + 2 * sizes.hidden * rows,
        MlpMethod.MATRICES: forming + sizes.width * (sizes.hidden + rows),
    }
    return make_tiling(sizes, rows, on_gpu=on_gpu, mlp_method=min(costs, key=costs.__getitem__))


def tiling_for_budget(sizes: Sizes, budget: int, *, on_gpu: bool) -> Tiling:
    """Return the tiling with the fewest equal sweeps that fit in `budget` bytes, or else sweeps of one row."""
    for sweeps in range(1, sizes.width):
        tiling = tiling_for_rows(sizes, math.ceil(sizes.width / sweeps), on_gpu=on_gpu)
        if tiling.peak_bytes <= budget:
            return tiling
    return tiling_for_rows(sizes, 1, on_gpu=on_gpu)


def _attention_on_gpu(sizes: Sizes) -> tuple[AttentionTile, int]:
    """Return the tile, and the number of rows to handle at once."""
    keys = 256 if sizes.scored > MEDIUM_WINDOW else 64
    rows = GPU_ATTENTION_BYTES // sizes.attention_bytes_per_row(keys)
    rows -= rows % GPU_ROW_MULTIPLE
    return AttentionTile(keys, queries=sizes.scored * sizes.heads), max(GPU_ROW_MULTIPLE, rows)


def _attention_on_cpu(sizes: Sizes) -> tuple[AttentionTile, int]:
    """Return the tile, and the number of rows to handle at once."""
    if sizes.scored > LONG_WINDOW:
        return AttentionTile(keys=192, queries=192), 16
    if sizes.scored > MEDIUM_WINDOW:
        return AttentionTile(keys=64, queries=384), 32
    return AttentionTile(keys=32, queries=384), 32
