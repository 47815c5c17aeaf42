"""One prompt's Jacobians from a sweep down the blocks.

Each scored position holds a matrix of cotangents, which starts as rows of the identity at the target. Its mean over
the positions, on reaching a layer, is those rows of that layer's Jacobian. A block's forward pass is done again when
the sweep gets there, at the cost of one row.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from rankwise.lens.decoder import Decoder
from rankwise.lens.fast.attention import Attention
from rankwise.lens.fast.forward import Rotary, Trace, run_block
from rankwise.lens.fast.memory import Cuts
from rankwise.lens.fast.mlp import Mlp
from rankwise.lens.fast.projection import Basis, Projection
from rankwise.lens.window import Layers, Tick, Window

FAMILIES = ("llama", "qwen2", "qwen3", "olmo2")


def serves(config: Any) -> bool:
    return (
        config.model_type in FAMILIES
        and config.hidden_act == "silu"
        and set(getattr(config, "layer_types", None) or []) <= {"full_attention"}
        and getattr(config, "quantization_config", None) is None
    )


class BackwardPass:
    def __init__(self, decoder: Decoder, layers: Layers) -> None:
        self.decoder, self.layers = decoder, layers
        self.crossed = range(layers.target, layers.sources[0], -1)
        exact = decoder.dtype == torch.float32  # bf16 has no digits to spare for a change of basis
        self.bases = {layer: Basis.among(_folded_down(decoder.blocks[layer])) for layer in self.crossed if exact}

    @torch.no_grad()
    def jacobians(self, window: Window, rows: Sequence[int], cuts: Cuts, tick: Tick) -> Tensor:
        """[source layer, row, width], in fp32."""
        decoder, sources = self.decoder, list(self.layers.sources)
        inputs, rotary = self._forward(window)
        result = torch.empty(len(sources), len(rows), decoder.width, device=decoder.device)
        held = torch.empty(window.scored, min(cuts.rows, len(rows)), decoder.width, device=decoder.device)
        for first in range(0, len(rows), cuts.rows):
            some = list(rows[first : first + cuts.rows])
            cotangents = held[:, : len(some)]
            cotangents[:] = self._basis(self.layers.target, cuts).enter(
                torch.eye(decoder.width, device=decoder.device)[some]
            )
            for done, layer in enumerate(self.crossed):
                for share in self._cross(layer, inputs[layer], rotary, window.start, cotangents, cuts):
                    tick((first + len(some) * (done + share) / len(self.crossed)) / len(rows))
                if layer - 1 in sources:
                    mean = self._basis(layer - 1, cuts).leave(cotangents.mean(0))
                    result[sources.index(layer - 1), first : first + len(some)] = mean
        return result

    def _basis(self, layer: int, cuts: Cuts) -> Basis:
        """For the cotangents of that layer's output."""
        return self.bases.get(layer, Basis()) if cuts.by_matrices else Basis()

    def _forward(self, window: Window) -> tuple[list[Tensor], Rotary]:
        """Each block's input. The last token is left out, because no scored position sees it."""
        model, tokens = self.decoder.model.model, self.decoder.batch(window.tokens)
        inputs = [model.embed_tokens(tokens)[0, :-1].float()]
        cos, sin = model.rotary_emb(inputs[0], torch.arange(tokens.shape[1], device=tokens.device)[None])
        rotary = Rotary(cos[0, :-1], sin[0, :-1])
        for block in self.decoder.blocks[: self.layers.target]:
            inputs.append(run_block(block, inputs[-1], rotary).output)
        return inputs, rotary

    def _cross(
        self, layer: int, x: Tensor, rotary: Rotary, start: int, cotangents: Tensor, cuts: Cuts
    ) -> Iterator[float]:
        """Take the cotangents from a block's output to its input, yielding the share that is done."""
        block: Any = self.decoder.blocks[layer]
        trace, below = run_block(block, x, rotary), self._basis(layer - 1, cuts)
        mlp = Mlp(block.mlp, trace, start, self._basis(layer, cuts), below, self.decoder.dtype)
        steps = (mlp.backward_by_matrices if cuts.by_matrices else mlp.backward_by_rows)(cotangents, cuts.mlp_positions)
        del mlp  # so that its weights are freed when the steps end
        yield from (share / 2 for share in steps)
        steps = _cross_attention(block.self_attn, trace, rotary, start, below, cotangents, cuts)
        yield from ((1 + share) / 2 for share in steps)


def _cross_attention(
    module: Any, trace: Trace, rotary: Rotary, start: int, basis: Basis, cotangents: Tensor, cuts: Cuts
) -> Iterator[float]:
    dtype = module.o_proj.weight.dtype
    weights = [module.q_proj.weight, module.k_proj.weight, module.v_proj.weight]
    into = Projection.into_branch(module.o_proj.weight, trace.norm("after attention", start), basis, dtype)
    out_of = Projection.out_of_branch(torch.cat(weights), trace.norm("before attention", start), basis, dtype)
    attention = Attention(trace, rotary, start, module.scaling, dtype)
    chunks = cotangents.split(cuts.attention_rows, 1)
    for done, some in enumerate(chunks, 1):
        projected = attention.backward(into(some), cuts.tile)
        for place, part in zip(("queries", "keys"), projected.split([len(w) for w in weights], 2), strict=False):
            if norm := trace.norm(place, start):
                norm.backward_in_place(part)
        some += out_of(projected)
        yield done / len(chunks)


def _folded_down(block: Any) -> Tensor:
    norm = getattr(block, "post_feedforward_layernorm", None)
    return block.mlp.down_proj.weight if norm is None else norm.weight[:, None] * block.mlp.down_proj.weight
