"""Time one prompt's Jacobians by rankwise and by the reference library's algorithm, in turn in one process.

The reference's algorithm is written out here: the prompt is copied 8 times, and each of width / 8 backward passes gives
8 rows. Whenever rankwise has done another fraction of its work, the reference does the same fraction of its own, so
that both run under the same load. They also share the model, the allocator's settings and the number of threads.

With --tokens, the comparison is between rankwise's full fit and its fit of only those tokens' vectors.
"""

import argparse
import json
import math
import time
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

from rankwise.core import device as devices
from rankwise.lens.decoder import Decoder
from rankwise.lens.estimator import Estimator, find_budget
from rankwise.lens.options import split_words
from rankwise.lens.source import ModelSource
from rankwise.lens.window import Layers, ScoredWindow, ignore_progress
from rankwise.lens.words import find_token

COPIES = 8
ATTENTION_TRIAL_SECONDS = 5
MIN_ATTENTION_TRIALS = 2
CORPUS_LINES = 100
TOKEN_FIT_REPEATS = 3


def reference_passes(decoder: Decoder, window: ScoredWindow, layers: Layers) -> Iterator[Tensor | None]:
    """Yield None after the forward pass, and then the rows that each backward pass gives."""
    tokens = decoder.batch(window.tokens, COPIES)
    outputs = decoder.residuals(tokens, [*layers.sources, layers.target], traced=True)
    target = outputs[layers.target]
    sources = [outputs[layer] for layer in layers.sources]
    cotangent = torch.zeros_like(target)
    yield None
    for first in range(0, decoder.width, COPIES):
        cotangent.zero_()
        cotangent[range(COPIES), window.start : -1, range(first, first + COPIES)] = 1
        gradients = torch.autograd.grad(target, sources, cotangent, retain_graph=True)
        yield torch.stack([gradient[:, window.start : -1].float().mean(1).cpu() for gradient in gradients])


def read_clocks(device: torch.device) -> Tensor:
    """Return the wall time and the CPU time, once the device has finished its work."""
    devices.synchronize(device)
    return torch.tensor([time.perf_counter(), time.process_time()], dtype=torch.float64)


def fastest_attention(decoder: Decoder, window: ScoredWindow) -> str:
    """Return the attention implementation with the quickest backward pass through one block."""
    best_seconds = {"eager": math.inf, "sdpa": math.inf}
    passes = {}
    for name in best_seconds:
        decoder.model.set_attn_implementation(name)
        passes[name] = reference_passes(decoder, window, Layers([0], 1))
        next(passes[name])

    deadline = time.perf_counter() + ATTENTION_TRIAL_SECONDS
    for trial in range(decoder.width // COPIES):
        if trial >= MIN_ATTENTION_TRIALS and time.perf_counter() >= deadline:
            break
        for name in best_seconds:
            before = read_clocks(decoder.device)
            next(passes[name])
            wall_seconds, _ = read_clocks(decoder.device) - before
            best_seconds[name] = min(best_seconds[name], float(wall_seconds))
    print("A pass through one block, s:", ", ".join(f"{name} {took:.3f}" for name, took in best_seconds.items()))
    return min(best_seconds, key=best_seconds.get)


def start_estimator(decoder: Decoder, window: ScoredWindow, layers: Layers, tokens: Sequence[int] = ()) -> Estimator:
    """Do the work that rankwise does once for each fit, and print its time."""
    before = read_clocks(decoder.device)
    estimator = Estimator(decoder, layers, find_budget(decoder.device, sharers=2), tokens=tokens)
    estimator.check_fast_path(window)
    wall_seconds, _ = read_clocks(decoder.device) - before
    print(f"rankwise's start-up, once a fit: {wall_seconds:.1f} s")
    return estimator


def compare(decoder: Decoder, window: ScoredWindow, layers: Layers, timed_passes: int) -> None:
    """Run both algorithms in turn, and print their times and the difference between their results."""
    device = decoder.device
    attention = fastest_attention(decoder, window)
    decoder.model.set_attn_implementation(attention)
    estimator = start_estimator(decoder, window, layers)
    assert estimator.fast_path, "the fast path does not support this model"

    before = read_clocks(device)
    passes = reference_passes(decoder, window, layers)
    next(passes)
    forward_time = read_clocks(device) - before
    backward_time = torch.zeros(2, dtype=torch.float64)
    reference_rows = []

    def let_reference_catch_up(fraction: float) -> None:
        while len(reference_rows) < round(fraction * timed_passes):
            before = read_clocks(device)
            reference_rows.append(next(passes))
            backward_time.add_(read_clocks(device) - before)

    before = read_clocks(device)
    jacobians = estimator(window, let_reference_catch_up)
    rankwise_time = read_clocks(device) - before - backward_time
    reference_time = forward_time + backward_time * (decoder.width / COPIES / timed_passes)

    print_times(decoder, window, layers, {f"reference ({attention})": reference_time, "rankwise": rankwise_time})

    expected = torch.cat(reference_rows, 1)
    row_count = expected.shape[1]
    errors = (jacobians[:, :row_count] - expected).norm(dim=(1, 2)) / expected.norm(dim=(1, 2))
    print(f"The worst layer differs by {errors.max():.1e} on {row_count} rows.")


def compare_tokens(decoder: Decoder, window: ScoredWindow, layers: Layers, tokens: list[int]) -> None:
    """Time the full fit once and the fit of `tokens` a few times, and print the difference between their vectors."""
    results = []
    times = {}
    for name, chosen, repeats in [("all tokens", [], 1), (f"{len(tokens)} tokens", tokens, TOKEN_FIT_REPEATS)]:
        estimator = start_estimator(decoder, window, layers, chosen)
        before = read_clocks(decoder.device)
        for _ in range(repeats):
            result = estimator(window, ignore_progress)
        times[name] = (read_clocks(decoder.device) - before) / repeats
        results.append(result)
    print_times(decoder, window, layers, times)

    jacobians, vectors = results
    expected = decoder.head[tokens].float().cpu() @ jacobians
    errors = (vectors - expected).norm(dim=2) / expected.norm(dim=2)
    print(f"The worst vector differs by {errors.max():.1e}.")


def print_times(decoder: Decoder, window: ScoredWindow, layers: Layers, times: dict[str, Tensor]) -> None:
    """Print two times for a prompt, and the first divided by the second."""
    device_name = devices.name(decoder.device)
    print(f"{len(window.tokens)} tokens, {window.scored} scored, {layers.target} blocks, on {device_name}")
    print(f"{'':26}{'wall, s':>10}{'CPU, s':>10}")
    slow, fast = times.values()
    for name, (wall, cpu) in (times | {"ratio": slow / fast}).items():
        print(f"{name:26}{wall:10.2f}{cpu:10.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="JSON Lines with a `text` field; the prompt is its opening")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--context", type=int, default=16, help="unscored tokens")
    parser.add_argument("--window", type=int, default=111, help="scored tokens; one more follows them")
    parser.add_argument("--blocks", type=int, help="go back through only this many, from the bottom (default: all)")
    parser.add_argument("--passes", type=int, help="time only this many of the reference's equal passes, and scale")
    parser.add_argument("--tokens", metavar="WORD,...", help="compare a fit of these tokens with the full fit")
    args = parser.parse_args()

    devices.tune_allocators()
    source = ModelSource(args.model)
    decoder = source.load(devices.default_device(), args.dtype)
    with args.corpus.open() as lines:
        text = "\n".join(json.loads(line)["text"] for line in islice(lines, CORPUS_LINES))
    tokens = source.tokenizer(text, truncation=True, max_length=args.context + args.window + 1).input_ids
    target = args.blocks or len(decoder.blocks) - 1
    window = ScoredWindow(tokens, args.context)
    layers = Layers(range(target), target)
    if args.tokens:
        words = split_words(args.tokens, "--tokens")
        chosen = [find_token(source.tokenizer, word, source.vocab, "--tokens") for word in words]
        compare_tokens(decoder, window, layers, chosen)
    else:
        compare(decoder, window, layers, timed_passes=args.passes or decoder.width // COPIES)


if __name__ == "__main__":
    main()
