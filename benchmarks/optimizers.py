"""Wall time to a fixed validation loss on real text: Muon against AdamW, each at three learning rates.

Every trial is an ordinary run of the tiny recipe. The clock runs from its first step, validation and saves included.
Trials of the two optimizers alternate, so that a machine whose speed drifts favours neither.
"""

import argparse
import tempfile
from pathlib import Path

from rankwise import api
from rankwise.recipe import parse_overrides
from rankwise.store.run import RunFolder

RATES = {"muon": ("optim.muon_lr", (0.005, 0.01, 0.02)), "adamw": ("optim.lr", (5e-4, 1e-3, 2e-3))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a JSON Lines or text file")
    parser.add_argument("--target", type=float, required=True, help="the validation loss to reach, in nats a byte")
    parser.add_argument("settings", nargs="*", help="overrides for all trials, such as train.steps=2000")
    args = parser.parse_intermixed_args()

    results = []
    with tempfile.TemporaryDirectory() as scratch:
        api.tokenize(args.text, tokenizer="bytes", out=Path(scratch, "tokens"), val_fraction=0.1)
        common = {"data.path": Path(scratch, "tokens"), "train.steps": 400, "train.batch": 32, "optim.warmup": 40}
        common |= {"eval.every": 20, "eval.tokens": 8192} | parse_overrides(args.settings)
        for index in range(3):
            for name, (key, rates) in RATES.items():
                out = Path(scratch, f"{name}-{index}")
                api.train("tiny", common | {"optim.name": name, key: rates[index]}, out=out)
                results.append((name, rates[index], RunFolder(out).metrics()))

    print(f"| Optimizer | Rate | Steps to {args.target} | Seconds | Final validation loss |\n|---|---|---|---|---|")
    best: dict[str, float] = {}
    for name, rate, rows in sorted(results, key=lambda result: result[:2]):
        reached = "not reached | -"
        if row := next((row for row in rows if row.get("val_loss", float("inf")) <= args.target), None):
            seconds = row["time"] - rows[0]["time"]
            best[name] = min(seconds, best.get(name, seconds))
            reached = f"{row['step']} | {seconds:.1f}"
        print(f"| {name} | {rate} | {reached} | {rows[-1]['val_loss']:.3f} |")
    if len(best) == len(RATES):
        print(f"\nAdamW's best time over Muon's: {best['adamw'] / best['muon']:.2f}x")


if __name__ == "__main__":
    main()
