"""One prompt's Jacobians from a sweep down the blocks.

Each scored position holds a matrix of cotangents, which starts as rows of the identity at the target. When the sweep
reaches a layer, the mean of that matrix over the positions gives those rows of the layer's Jacobian. A block's forward
pass is repeated when the sweep gets there, which costs as much as one row.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from rankwise.lens.decoder import Decoder, Rows
from rankwise.lens.fast.attention import AttentionBackward
from rankwise.lens.fast.families import BlockParts, NormPlace, rotary_tables
from rankwise.lens.fast.forward import BlockTrace, Rotary, run_block
from rankwise.lens.fast.memory import Tiling
from rankwise.lens.fast.mlp import MlpBackward, MlpMethod
from rankwise.lens.fast.projection import Basis, Projection
from rankwise.lens.window import Layers, OnProgress, ScoredWindow


class BackwardPass:
    def __init__(self, decoder: Decoder, layers: Layers, *, few_rows: bool = False) -> None:
        self.decoder = decoder
        self.layers = layers
        self.blocks = [BlockParts.from_module(module, decoder.config) for module in decoder.blocks]
        self.crossed_layers = range(layers.target, layers.sources[0], -1)
        self.bases: dict[int, Basis] = {}
        # bf16 has no digits to spare for a change of basis, and for few rows it costs more than it saves.
        if decoder.dtype == torch.float32 and not few_rows:
            for layer in self.crossed_layers:
                self.bases[layer] = Basis.from_down_projection(_down_projection_with_norm(self.blocks[layer]))

    @torch.no_grad()
    def jacobians(self, window: ScoredWindow, rows: Rows, tiling: Tiling, on_progress: OnProgress) -> Tensor:
        """Return these rows of the Jacobians, as [source layer, row, width] in fp32."""
        width = self.decoder.width
        device = self.decoder.device
        sources = list(self.layers.sources)
        inputs, rotaries = self._forward(window)
        result = torch.empty(len(sources), len(rows), width, device=device)
        buffer = torch.empty(min(tiling.rows, len(rows)), window.scored, width, device=device)
        for first in range(0, len(rows), tiling.rows):
            sweep_rows = self.decoder.cotangents(rows[first : first + tiling.rows])
            count = len(sweep_rows)
            cotangents = buffer[:count]
            cotangents[:] = self._basis(self.layers.target, tiling).enter(sweep_rows)[:, None]
            for blocks_done, layer in enumerate(self.crossed_layers):
                steps = self._cross_block(layer, inputs[layer], rotaries[layer], window.start, cotangents, tiling)
                for fraction in steps:
                    sweep_fraction = (blocks_done + fraction) / len(self.crossed_layers)
                    on_progress((first + count * sweep_fraction) / len(rows))
                source = layer - 1  # its output is this block's input
                if source in sources:
                    mean = self._basis(source, tiling).leave(cotangents.mean(1))
                    result[sources.index(source), first : first + count] = mean
        return result

    def _basis(self, layer: int, tiling: Tiling) -> Basis:
        """Return the basis in which the cotangents of that layer's output are kept."""
        if tiling.mlp_method is MlpMethod.MATRICES and layer in self.bases:
            return self.bases[layer]
        return Basis()

    def _forward(self, window: ScoredWindow) -> tuple[list[Tensor], list[Rotary]]:
        """Return each block's input and rotary embedding. No scored position sees the last token, so it is cut."""
        model = self.decoder.model.get_decoder()
        tokens = self.decoder.batch(window.tokens)
        inputs = [model.embed_tokens(tokens)[0, :-1].float()]
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        rotaries = []
        for layer in range(self.layers.target + 1):
            cos, sin = rotary_tables(model, layer, inputs[0], positions[None])
            rotaries.append(Rotary(cos[0, :-1], sin[0, :-1]))
        for layer in range(self.layers.target):
            inputs.append(run_block(self.blocks[layer], inputs[-1], rotaries[layer]).output)
        return inputs, rotaries

    def _cross_block(
        self, layer: int, x: Tensor, rotary: Rotary, start: int, cotangents: Tensor, tiling: Tiling
    ) -> Iterator[float]:
        """Take the cotangents from a block's output to its input `x`, in place. Yield the fraction that is done."""
        block = self.blocks[layer]
        trace = run_block(block, x, rotary)
        above = self._basis(layer, tiling)
        below = self._basis(layer - 1, tiling)

        mlp = MlpBackward(block, trace, start, above, below)
        steps = mlp.backward(cotangents, tiling.mlp_method, tiling.mlp_positions)
        del mlp  # so that its weights are freed when the steps end
        for fraction in steps:
            yield fraction / 2

        for fraction in _cross_attention(block, trace, rotary, start, below, cotangents, tiling):
            yield (1 + fraction) / 2


def _cross_attention(
    block: BlockParts, trace: BlockTrace, rotary: Rotary, start: int, basis: Basis, cotangents: Tensor, tiling: Tiling
) -> Iterator[float]:
    """Take the cotangents through attention and its skip connection, in place. Yield the fraction that is done."""
    module = block.attention
    dtype = module.o_proj.weight.dtype
    qkv_weights = [module.q_proj.weight, module.k_proj.weight, module.v_proj.weight]
    norm_before = trace.norm(NormPlace.BEFORE_ATTENTION, start)
    norm_after = trace.norm(NormPlace.AFTER_ATTENTION, start)
    query_norm = trace.norm(NormPlace.QUERIES, start)
    key_norm = trace.norm(NormPlace.KEYS, start)
    into_branch = Projection.into_branch(module.o_proj.weight, norm_after, basis, dtype)
    out_of_branch = Projection.out_of_branch(torch.cat(qkv_weights), norm_before, basis, dtype)
    attention = AttentionBackward(block, trace, rotary, start)

    chunks = cotangents.split(tiling.attention_rows)
    for done, chunk in enumerate(chunks, 1):
        d_qkv = attention.backward(into_branch(chunk), tiling.attention_tile)
        d_queries, d_keys, _ = d_qkv.split([len(weight) for weight in qkv_weights], 2)
        if query_norm:
            query_norm.backward_in_place(d_queries)
        if key_norm:
            key_norm.backward_in_place(d_keys)
        out_of_branch.add_to(chunk, d_qkv)
        yield done / len(chunks)


def _down_projection_with_norm(block: BlockParts) -> Tensor:
    """Return the MLP's down projection, times the weight of the norm after it if there is one."""
    norm = block.norms.get(NormPlace.AFTER_MLP)
    if norm is None:
        return block.mlp.down_proj.weight
    return norm.weight[:, None] * block.mlp.down_proj.weight
