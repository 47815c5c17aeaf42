"""One prompt's Jacobians by rankwise and by the reference library's algorithm, timed in turn in one process.

The reference's algorithm is written out here: the prompt is copied 8 times, and each of width / 8 backward passes gives
8 rows. Whenever rankwise has done another share of its work, the reference does the same share of its own, so that
both meet the same machine. They also share the model, the allocator's settings and the number of threads.
"""

import argparse
import json
import math
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from rankwise.core import device
from rankwise.lens.decoder import Decoder
from rankwise.lens.estimator import Estimator, find_budget
from rankwise.lens.source import ModelSource
from rankwise.lens.window import Layers, Window

COPIES = 8


def reference(decoder: Decoder, window: Window, layers: Layers) -> Iterator[Tensor | None]:
    """Yields None after the forward pass, and then each backward pass's rows."""
    outputs = decoder.residuals(decoder.batch(window.tokens, COPIES), [*layers.sources, layers.target], traced=True)
    target, sources = outputs[layers.target], [outputs[layer] for layer in layers.sources]
    cotangent = torch.zeros_like(target)
    yield None
    for first in range(0, decoder.width, COPIES):
        cotangent.zero_()
        cotangent[range(COPIES), window.start : -1, range(first, first + COPIES)] = 1
        gradients = torch.autograd.grad(target, sources, cotangent, retain_graph=True)
        yield torch.stack([gradient[:, window.start : -1].float().mean(1).cpu() for gradient in gradients])


def clocks(where: torch.device) -> Tensor:
    device.synchronize(where)
    return torch.tensor([time.perf_counter(), time.process_time()], dtype=torch.float64)


def best_attention(decoder: Decoder, window: Window) -> str:
    """From the quickest of some backward passes through one block, taken in turn for 5 seconds."""
    passes, seconds = {}, {"eager": math.inf, "sdpa": math.inf}
    for name in seconds:
        decoder.model.set_attn_implementation(name)
        passes[name] = reference(decoder, window, Layers([0], 1))
        next(passes[name])
    end = time.perf_counter() + 5
    for turn in range(decoder.width // COPIES):
        for name in seconds if turn < 2 or time.perf_counter() < end else ():
            before = clocks(decoder.device)
            next(passes[name])
            seconds[name] = min(seconds[name], float((clocks(decoder.device) - before)[0]))
    print("A pass through one block, s:", ", ".join(f"{name} {took:.3f}" for name, took in seconds.items()))
    return min(seconds, key=seconds.__getitem__)


def race(decoder: Decoder, window: Window, layers: Layers, passes: int) -> None:
    where = decoder.device
    decoder.model.set_attn_implementation(attention := best_attention(decoder, window))
    before = clocks(where)
    estimator = Estimator(decoder, layers, find_budget(where, 2))
    estimator.check(window)
    print(f"rankwise's start-up, once a fit: {(clocks(where) - before)[0]:.1f} s")
    assert estimator.sweep, "the fast path does not serve this model"

    before, steps = clocks(where), reference(decoder, window, layers)
    next(steps)
    forward, backward, rows = clocks(where) - before, torch.zeros(2, dtype=torch.float64), []

    def catch_up(share: float) -> None:
        while len(rows) < round(share * passes):
            before = clocks(where)
            rows.append(next(steps))
            backward.add_(clocks(where) - before)

    before = clocks(where)
    found = estimator(window, catch_up)
    ours, expected = clocks(where) - before - backward, torch.cat(rows, 1)
    theirs = forward + backward * (decoder.width / COPIES / passes)
    error = ((found[:, : expected.shape[1]] - expected).norm(dim=(1, 2)) / expected.norm(dim=(1, 2))).max()
    print(f"{len(window.tokens)} tokens, {window.scored} scored, {layers.target} blocks, on {device.name(where)}")
    print(f"{'':26}{'wall, s':>10}{'CPU, s':>10}")
    for name, pair in [(f"reference ({attention})", theirs), ("rankwise", ours), ("ratio", theirs / ours)]:
        print(f"{name:26}{pair[0]:10.2f}{pair[1]:10.2f}")
    print(f"The worst layer differs by {error:.1e} on {expected.shape[1]} rows.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="JSON Lines with a `text` field; the prompt is its opening")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--context", type=int, default=16, help="unscored tokens")
    parser.add_argument("--window", type=int, default=111, help="scored tokens; one more follows them")
    parser.add_argument("--blocks", type=int, help="go back through only this many, from the bottom (default: all)")
    parser.add_argument("--passes", type=int, help="time only this many of the reference's equal passes, and scale")
    args = parser.parse_args()

    device.tune_allocators()
    source = ModelSource(args.model)
    decoder, length = source.load(device.default_device(), args.dtype), args.context + args.window + 1
    with args.corpus.open() as lines:
        text = "\n".join(json.loads(line)["text"] for line, _ in zip(lines, range(100), strict=False))
    tokens = source.tokenizer(text, truncation=True, max_length=length).input_ids
    target = args.blocks or len(decoder.blocks) - 1
    race(decoder, Window(tokens, args.context), Layers(range(target), target), args.passes or decoder.width // COPIES)


if __name__ == "__main__":
    main()
