"""Measures the recipe auto: the steps that it saves, what each part gives, its best rates by width, and a ladder.

    python benchmarks/recipe.py TOKENS --results losses.jsonl [--parts speed ablation widths ladder]

It is made for one GPU. On a CPU it trains smaller models, in about half an hour. The ladder needs 20 tokens for each
parameter of its largest size. Each loss is added to the results file, and a run that is there is not trained again.
"""

import argparse
import itertools
import statistics
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from side_by_side import AT_ONCE, DEVICE, read_corpus, train_together

from rankwise.config import Config
from rankwise.model.shape import default_hidden, resolve_shape
from rankwise.plan.auto import derive
from rankwise.recipe import load_config, validate
from rankwise.sweep.scaling_law import fit_law

Settings = dict[str, Any]


@dataclass(frozen=True)
class Scale:
    """How much a device can afford."""

    run: Settings  # of every run but the ladder's
    steps: int
    short_steps: int  # for the ablation and the rates
    widths: tuple[int, int]
    savings: tuple[float, ...]  # auto gets this many times fewer steps
    muon_rates: tuple[float, ...]  # these two are the grid for tuning the defaults
    adamw_rates: tuple[float, ...]
    rate_factors: tuple[float, ...]
    ladder: tuple[str, ...]
    settings: Settings  # of every run


ON_GPU = Scale(
    run={"model.layers": 4, "data.seq_len": 128, "train.batch": 16},
    steps=1000,
    short_steps=800,
    widths=(128, 256),
    savings=(1.15, 1.3, 1.6, 2.0),
    muon_rates=(0.0025, 0.005, 0.01, 0.02),
    adamw_rates=(1e-3, 3e-3, 1e-2),
    rate_factors=(0.25, 0.5, 1, 2, 4),
    ladder=("100k", "200k", "400k", "800k", "1.6M", "3.2M"),
    settings={"eval.tokens": 2**19},
)
ON_CPU = Scale(
    run={"model.layers": 2, "train.batch": 8},
    steps=600,
    short_steps=150,
    widths=(64, 128),
    savings=(1.15, 1.3),
    muon_rates=(0.005, 0.01, 0.02),
    adamw_rates=(3e-3, 1e-2, 3e-2),
    rate_factors=(0.25, 0.5, 1, 2, 4),
    ladder=("30k", "42k", "60k", "120k"),
    settings={"data.seq_len": 64, "train.precision": "fp32", "eval.tokens": 2**16},
)
SCALE = ON_GPU if DEVICE.type == "cuda" else ON_CPU
SEEDS = (1, 2, 3)
# The keys that go back to their defaults, to take one part out of auto.
ABLATIONS = {
    "Nothing": (),
    "The first weights": ("init.embedding_std", "init.matrix_std", "init.head_std", "init.branch_scale"),
    "AdamW's rates by group": ("optim.lr", "optim.embedding_lr_scale", "optim.matrix_lr_scale"),
    "The momentum's warm-up": ("optim.muon_momentum_warmup",),
    "The schedule": ("optim.warmup", "optim.schedule", "optim.min_lr_ratio"),
    "Muon's weight decay": ("optim.muon_weight_decay",),
    "AdamW's betas": ("optim.beta1", "optim.beta2"),
}


class Bench:
    """Makes the settings of runs on one token folder, and finds their losses."""

    def __init__(self, tokens: str, results: Path) -> None:
        self.corpus = read_corpus(tokens)
        self.data = {"data.path": tokens, "model.vocab": self.corpus.vocab} | SCALE.settings
        self.results = results
        results.touch()
        self.known = dict(map(orjson.loads, results.read_bytes().splitlines()))

    def defaults(self, settings: Settings) -> Config:
        return validate(self.data | settings)

    def auto(self, settings: Settings) -> Config:
        return derive(load_config("auto", self.data | settings), self.corpus.vocab, len(self.corpus.train)).config

    def losses(self, runs: Mapping[Any, Config]) -> dict[Hashable, float]:
        """Return each run's final held-out loss."""
        by_text = {config.model_dump_json(): config for config in runs.values()}
        missing = [text for text in by_text if text not in self.known]
        for first in range(0, len(missing), AT_ONCE):
            texts = missing[first : first + AT_ONCE]
            found = dict(zip(texts, train_together([by_text[text] for text in texts]), strict=True))
            self.known |= found
            with self.results.open("ab") as file:
                file.writelines(orjson.dumps(pair) + b"\n" for pair in found.items())
        return {name: self.known[config.model_dump_json()] for name, config in runs.items()}

    def losses_by_seed(self, runs: Mapping[Any, Config]) -> dict[Any, list[float]]:
        losses = self.losses({(name, seed): runs[name].with_train(seed=seed) for name in runs for seed in SEEDS})
        return {name: [losses[name, seed] for seed in SEEDS] for name in runs}


def fix_run(width: int, steps: int = SCALE.steps) -> Settings:
    """Return a shape, a batch and a length, so that two recipes differ only in how they learn."""
    shape = {"width": width, "heads": width // 32, "hidden": default_hidden(width, 128)}
    settings = {f"model.{key}": value for key, value in shape.items()}
    return settings | SCALE.run | {"model.tie_embeddings": False, "train.steps": steps}


def show_seeds(losses: list[float]) -> str:
    return f"{statistics.mean(losses):.4f} | " + ", ".join(f"{loss:.4f}" for loss in losses)


def describe_saving(target: float, auto_losses: list[float]) -> str:
    """Interpolate how many times fewer steps auto needs for a loss."""
    if target < auto_losses[0]:
        return f"under {SCALE.savings[0]}x"
    if target > auto_losses[-1]:
        return f"over {SCALE.savings[-1]}x"
    return f"{np.exp(np.interp(target, auto_losses, np.log(SCALE.savings))):.2f}x"


def measure_speed(bench: Bench) -> None:
    print("| Width | Recipe | Steps | Mean loss | By seed | auto saves |\n|---|---|---|---|---|---|")
    for width in SCALE.widths:
        grid = {}
        for muon_lr, lr in itertools.product(SCALE.muon_rates, SCALE.adamw_rates):
            rates = {"optim.muon_lr": muon_lr, "optim.lr": lr}
            grid[f"Tuned ({muon_lr}, {lr})"] = bench.defaults(fix_run(width) | rates)
        grid_losses = bench.losses(grid)
        best = min(grid, key=grid_losses.__getitem__)
        baselines = {"Defaults": bench.defaults(fix_run(width)), best: grid[best]}
        autos = {saving: bench.auto(fix_run(width, int(SCALE.steps / saving))) for saving in SCALE.savings}
        losses = bench.losses_by_seed(baselines | autos)
        auto_losses = [statistics.mean(losses[saving]) for saving in SCALE.savings]
        for name in baselines:
            saving = describe_saving(statistics.mean(losses[name]), auto_losses)
            print(f"| {width} | {name} | {SCALE.steps} | {show_seeds(losses[name])} | {saving} |")
        for saving, config in autos.items():
            print(f"| {width} | auto | {config.steps} | {show_seeds(losses[saving])} | |")


def measure_ablation(bench: Bench) -> None:
    defaults = Config().flat()
    run = fix_run(SCALE.widths[0], SCALE.short_steps)
    runs = {name: bench.auto(run | {key: defaults[key] for key in keys}) for name, keys in ABLATIONS.items()}
    print("| Taken out | Mean loss | By seed |\n|---|---|---|")
    for name, losses in bench.losses_by_seed(runs).items():
        print(f"| {name} | {show_seeds(losses)} |")


def measure_widths(bench: Bench) -> None:
    runs = {}
    rows = list(itertools.product(("optim.muon_lr", "optim.lr"), (64, 256)))
    for key, width in rows:
        run = fix_run(width, SCALE.short_steps)
        rate = bench.auto(run).flat()[key]
        runs |= {(key, width, factor): bench.auto(run | {key: rate * factor}) for factor in SCALE.rate_factors}
    losses = bench.losses(runs)
    columns = ["Rate", "Width", *(f"{factor}x" for factor in SCALE.rate_factors), "Best"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for key, width in rows:
        row = [losses[key, width, factor] for factor in SCALE.rate_factors]
        print(
            f"| {key} | {width} | {' | '.join(f'{loss:.4f}' for loss in row)} | {SCALE.rate_factors[np.argmin(row)]}x |"
        )


def measure_ladder(bench: Bench) -> None:
    """Predict each size from all smaller ones, as the report of a sweep does."""
    runs = {size: bench.auto({"model.size": size}) for size in SCALE.ladder}
    losses = bench.losses(runs)
    print(f"| Size | Parameters | Tokens | Loss | Predicted | Interval | Error |\n{'|---' * 7}|")
    computes: list[float] = []
    for size, config in runs.items():
        parameters = resolve_shape(config.model, 1, bench.corpus.vocab).parameters
        tokens = config.steps * config.tokens_per_step
        law = fit_law(computes, [losses[smaller] for smaller in SCALE.ladder[: len(computes)]])
        computes.append(6 * parameters * tokens)
        prediction = "| |"
        if law:
            loss, low, high = law.predict(computes[-1])
            prediction = f"{loss:.4f} | {low:.3f} to {high:.3f} | {loss / losses[size] - 1:+.1%}"
        print(f"| {size} | {parameters:,} | {tokens:,} | {losses[size]:.4f} | {prediction} |")


PARTS = {"speed": measure_speed, "ablation": measure_ablation, "widths": measure_widths, "ladder": measure_ladder}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tokens", help="a token folder with validation tokens")
    parser.add_argument("--results", type=Path, required=True, help="the file of the losses so far")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    args = parser.parse_args()
    bench = Bench(args.tokens, args.results)
    for part in args.parts:
        PARTS[part](bench)
        print(flush=True)


if __name__ == "__main__":
    main()
