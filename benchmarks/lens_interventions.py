"""Compare the lens's interventions with TransformerLens's, on the CPU and in fp32.

Both libraries load the same model and the same lens file. The script fails if any logit of the next token differs by
more than 1e-4. TransformerLens needs an older transformers than the tests use, so it is not among their packages.
"""

import argparse
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.tools.analysis import JacobianLens

from rankwise.api import lens

TOLERANCE = 1e-4
PARTS = 10


def compare_logits(ours: Any, theirs: Any, bridge: Any, prompt: str, words: list[str]) -> float:
    """Print the largest difference in a logit for each intervention, and return the largest of all."""
    tokens = torch.tensor([ours.encode(prompt)])
    ids = [ours.find_token(word, "--words") for word in words]
    _, clean = bridge.run_with_cache(tokens)
    steered = lens.steer(ours, prompt, words[1], max_tokens=0)
    swapped = lens.swap(ours, prompt, *words, max_tokens=0)
    many = swapped.layers
    cases = {
        "no change": (steered.before, []),
        "steer": (steered.after, theirs.steering_hooks(bridge, ids[1], steered.layers, alpha=lens.DEFAULT_STRENGTH)),
        "steer, many layers": (
            lens.steer(ours, prompt, words[1], strength=0.05, layers=many, max_tokens=0).after,
            theirs.steering_hooks(bridge, ids[1], many, alpha=0.05),
        ),
        "swap": (swapped.after, theirs.swap_hooks(bridge, *ids, many, clamp_to=clean)),
        "swap, one layer, twice": (
            lens.swap(ours, prompt, *words, strength=2, layers=steered.layers, max_tokens=0).after,
            theirs.swap_hooks(bridge, *ids, steered.layers, alpha=2),
        ),
        "ablate": (lens.ablate(ours, prompt, words, max_tokens=0).after, theirs.ablation_hooks(bridge, ids, many)),
    }
    print(f"{'':26}{'difference':>12}{'effect':>10}")
    differences = []
    for name, (run, hooks) in cases.items():
        expected = bridge.run_with_hooks(tokens, fwd_hooks=hooks)[0, -1, : len(run.logits)]
        differences.append(float((run.logits - expected).abs().max()))
        print(f"{name:26}{differences[-1]:12.1e}{(run.logits - steered.before.logits).abs().max():10.2f}")
    return max(differences)


def compare_decomposition(ours: Any, theirs: Any, bridge: Any, prompt: str) -> bool:
    """Print how the two decompositions differ, and return whether they have the same tokens."""
    ((layer, parts),) = lens.decompose(ours, prompt, k=PARTS, max_tokens=0).parts.items()
    found = theirs.decompose(bridge, torch.tensor([ours.encode(prompt)]), layer, position=-1, k=PARTS)
    expected = dict(zip(found.support.tolist(), found.coordinates.tolist(), strict=True))
    if expected.keys() != {part.id for part in parts}:
        print("The decompositions have different tokens.")
        return False
    difference = max(abs(part.weight / expected[part.id] - 1) for part in parts)
    print(f"The decompositions have the same {len(parts)} tokens. Their weights differ by {difference:.1e}, relative.")
    return True


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lens", type=Path, help="the file of a lens that was fitted without --tokens")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="The capital of France is the city of")
    parser.add_argument("--words", nargs=2, default=["France", "China"], metavar="WORD")
    args = parser.parse_args()

    ours = lens.load(args.lens, args.model, device="cpu", dtype="fp32")
    bridge = TransformerBridge.boot_transformers(args.model, device="cpu", dtype=torch.float32)
    theirs = JacobianLens.load(str(args.lens))
    print(f"TransformerLens {version('transformer-lens')}, {args.model}")
    difference = compare_logits(ours, theirs, bridge, args.prompt, args.words)
    has_same_parts = compare_decomposition(ours, theirs, bridge, args.prompt)
    if difference > TOLERANCE or not has_same_parts:
        sys.exit("The libraries differ.")


if __name__ == "__main__":
    main()
