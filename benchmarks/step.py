"""rankwise's training step against the models of OLMo-core and transformers.

Each contender lives in a process of its own. They take steps in turn with a matmul probe, so that a machine whose speed
drifts slows them all alike. All get the same batches, precision, allocator settings, optimizer and gradient clipping.
"""

import argparse
import importlib.util
import json
import math
import statistics
import sys
import tempfile
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from contenders import CONTENDERS, OURS
from worker import Result, Worker

from rankwise.config import Config, ModelConfig, split_list
from rankwise.core import device as devices
from rankwise.core import gpus
from rankwise.errors import UserError
from rankwise.model.hf import to_hf_config
from rankwise.model.load import pick_device
from rankwise.model.shape import Shape, resolve_shape
from rankwise.recipe import load_config, parse_overrides

VOCAB = 32768  # for a recipe that leaves it to the data
# Sequences in a step, for each recipe and device. The recipe's own batch may be meant for hundreds of GPUs.
BATCHES = {"fineweb-135m": {"cpu": 4, "cuda": 24}, "llama3-1b": {"cpu": 4, "cuda": 16}}
TURN_SECONDS = 0.5  # of work at the matmul peak, so that starting and waiting for a GPU hardly count
MOST_STEPS_IN_A_TURN = 20
SLOW_MUON = (
    "Warning: torch.optim.Muon always works in bf16, which this device only emulates. A peer's step may take many "
    "minutes, and the comparison is not fair. Use --optimizer adamw here."
)


@dataclass(frozen=True)
class Heat:
    """The rounds of contenders that were alive together."""

    results: dict[str, Result]
    peaks: list[float]  # the probe's FLOP/s in each round


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", help="overrides for all contenders, such as model.layers=2")
    parser.add_argument("--recipe", choices=BATCHES, default="fineweb-135m")
    parser.add_argument("--optimizer", choices=["adamw", "muon"], default="adamw")
    parser.add_argument(
        "--contenders",
        type=split_list,
        default=list(CONTENDERS),
        metavar="A,B",
        help=f"rankwise always runs (default: {', '.join(CONTENDERS)})",
    )
    parser.add_argument(
        "--at-once",
        type=int,
        metavar="N",
        help="contenders in memory together: 2 sets rankwise against one peer at a time, and 1 runs each alone "
        "(default: 1 for llama3-1b on a GPU, 2 for it on a CPU, else all)",
    )
    parser.add_argument(
        "--as-transformers",
        action="store_true",
        help="let rankwise train the model's class in transformers, as with model.hf_config, and not its own decoder",
    )
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures to this file")
    args = parser.parse_intermixed_args()
    if args.rounds < 2:
        parser.error(f"--rounds {args.rounds} should be 2 or more.")
    if args.at_once is not None and args.at_once < 1:
        parser.error(f"--at-once {args.at_once} should be 1 or more.")
    return args


def choose_peers(names: list[str]) -> list[str]:
    for name in names:
        if name not in CONTENDERS:
            raise UserError(f"The contender {name} is unknown. Choose from: {', '.join(CONTENDERS)}.")
        if importlib.util.find_spec(library := CONTENDERS[name].library) is None:
            raise UserError(
                f"{name} needs {library}, which {sys.executable} lacks. "
                "Use `make bench`, which installs it, or name the others with --contenders."
            )
    return [name for name in dict.fromkeys(names) if name != OURS]


def choose_config(args: argparse.Namespace) -> Config:
    overrides = parse_overrides(args.settings)
    device = pick_device(overrides.pop("train.device", None) or "auto")
    recipe = load_config(args.recipe)
    settings = {
        "model.vocab": recipe.model.vocab or VOCAB,
        "optim.name": args.optimizer,
        "train.batch": BATCHES[args.recipe][device.type],
        "train.device": device.type,
        "train.parallel": "auto",  # there is one rank, and the peers are not sharded either
        "train.precision": "auto",
    } | overrides
    train = load_config(args.recipe, settings).train

    # The peers need to be told what rankwise would choose by itself.
    if train.precision == "auto":
        settings["train.precision"] = "bf16" if devices.has_fast_bf16(device) else "fp32"
    micro_batch = train.batch if train.micro_batch == "auto" else min(train.micro_batch, train.batch)
    if train.batch % micro_batch:
        raise UserError(f"train.batch={train.batch} does not divide by train.micro_batch={micro_batch}. Change one.")
    return load_config(args.recipe, settings | {"train.micro_batch": micro_batch})


def with_hf_config(config: Config, shape: Shape, folder: Path) -> Config:
    """Write the model's config.json into `folder`, and return the settings that train it."""
    (folder / "config.json").write_text(json.dumps(to_hf_config(shape, eos=None)))
    return config.model_copy(update={"model": ModelConfig(hf_config=str(folder), vocab=shape.vocab)})


def plan_heats(peers: list[str], at_once: int) -> list[list[str]]:
    """Split the contenders into groups of at most `at_once`. Where there is room, rankwise is in each."""
    if at_once == 1 or not peers:
        return [[name] for name in [OURS, *peers]]
    room = at_once - 1
    return [[OURS, *peers[first : first + room]] for first in range(0, len(peers), room)]


def run_heat(names: list[str], config: Config, shape: Shape, rounds: int) -> Heat:
    steps = steps_in_a_turn(config, shape)
    with ExitStack() as stack:
        workers = []
        for name in names:
            print(f"Warming up {name}", file=sys.stderr, flush=True)
            workers.append(stack.enter_context(closing(Worker(name, config, shape))))
            workers[-1].warm_up()
        peaks = []
        for number in range(rounds):
            peaks.append(probe(config))
            first = number % len(workers)
            for worker in workers[first:] + workers[:first]:
                worker.take_turn(steps)
        for worker in workers:
            worker.measure_memory()
    return Heat({name: worker.result for name, worker in zip(names, workers, strict=True)}, peaks)


def steps_in_a_turn(config: Config, shape: Shape) -> int:
    if config.train.device == "cpu":
        return 1  # nothing is queued there, and the shortest turns follow a drift best
    step_flops = config.tokens_per_step * shape.flops_per_token(config.data.seq_len)
    return min(MOST_STEPS_IN_A_TURN, math.ceil(TURN_SECONDS * probe(config) / step_flops))


def probe(config: Config) -> float:
    """Measure the FLOP/s of square matmuls."""
    device = torch.device(config.train.device)
    dtype = torch.bfloat16 if config.train.precision == "bf16" else torch.float32
    sizes = (4096, 8192) if device.type == "cuda" else (1024, 2048)
    return max(devices.measure_matmul(device, dtype, size, duration=0.3) for size in sizes)


def summarise(name: str, heats: list[Heat], config: Config, shape: Shape) -> dict[str, Any]:
    """Work out one contender's figures. `problem` says why there are none, or why they cannot be trusted."""
    heats = [heat for heat in heats if name in heat.results]
    results = [heat.results[name] for heat in heats]
    for result in results:
        if not result.complete:
            return {"problem": result.crash or "It ran out of GPU memory.", "out_of_memory": result.out_of_memory}

    speeds = [speed for result in results for speed in result.speeds]
    flops = statistics.median(speeds) * shape.flops_per_token(config.data.seq_len)
    gpu = gpus.find(devices.name(torch.device(config.train.device)))
    figures = {
        "median": statistics.median(speeds),
        "best": max(speeds),
        "share_of_peak": flops / statistics.median(peak for heat in heats for peak in heat.peaks),
        "mfu": flops / gpu.peak_flops(config.train.precision == "bf16") if gpu else None,
        "tensor_bytes": max(result.tensor_bytes for result in results),
        "held_bytes": max(result.held_bytes for result in results),
    }
    loss = results[-1].loss
    if not abs(loss - math.log(shape.vocab)) < 2:
        figures["problem"] = f"Its loss on random tokens is {loss:.2f}, and should be near {math.log(shape.vocab):.2f}."
    return figures


def compare(heats: list[Heat]) -> dict[str, list[float]]:
    """Give the quartiles of rankwise's speed over each peer's, round by round."""
    quartiles = {}
    for heat in heats:
        ours = heat.results.get(OURS, heats[0].results[OURS])
        for name, theirs in heat.results.items():
            if name != OURS and ours.complete and theirs.complete:
                ratios = [mine / other for mine, other in zip(ours.speeds, theirs.speeds, strict=True)]
                quartiles[name] = statistics.quantiles(ratios, n=4, method="inclusive")
    return quartiles


def print_setting(recipe: str, config: Config, shape: Shape, heats: list[Heat]) -> None:
    train = config.train
    peaks = [peak / 1e9 for heat in heats for peak in heat.peaks]
    print(f"\n{devices.name(torch.device(train.device))}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    print(f"{recipe} with {shape.parameters / 1e6:,.0f}M parameters, {config.optim.name}, {train.precision}")
    print(f"{train.batch} x {config.data.seq_len} tokens per step, in micro-batches of {train.micro_batch}")
    print(f"{len(heats[0].peaks)} rounds, {len(heats[0].results)} in memory at once")
    print(f"Matmul peak: {statistics.median(peaks):,.0f} GFLOP/s (median of the rounds; highest {max(peaks):,.0f})\n")


def print_table(figures: dict[str, dict[str, Any]]) -> None:
    measured = {name: row for name, row in figures.items() if "median" in row}
    with_mfu = any(row["mfu"] is not None for row in measured.values())
    heading = ["Step", "Tokens/s, median", "Best", "Share of peak", "Tensors, GiB", "Held, GiB"]
    if with_mfu:
        heading.append("MFU")
    print(f"| {' | '.join(heading)} |\n|{'---|' * len(heading)}")
    for name, row in measured.items():
        cells = [name, f"{row['median']:,.0f}", f"{row['best']:,.0f}", f"{row['share_of_peak']:.0%}"]
        cells += [f"{row['tensor_bytes'] / 2**30:.2f}", f"{row['held_bytes'] / 2**30:.2f}"]
        if with_mfu:
            cells.append(f"{row['mfu']:.1%}")
        print(f"| {' | '.join(cells)} |")
    print()
    for name, row in figures.items():
        if "problem" in row:
            print(f"{name}: {row['problem']}")


def main() -> int:
    args = parse_arguments()
    peers = choose_peers(args.contenders)
    config = choose_config(args)
    shape = resolve_shape(config.model, config.data.seq_len)
    if peers and config.optim.name == "muon" and not devices.has_fast_bf16(torch.device(config.train.device)):
        print(SLOW_MUON, file=sys.stderr)
    at_once = len(CONTENDERS)
    if args.recipe == "llama3-1b":  # one contender can fill an 80 GB GPU
        at_once = 1 if config.train.device == "cuda" else 2

    with tempfile.TemporaryDirectory() as folder:
        if args.as_transformers:
            config = with_hf_config(config, shape, Path(folder))
        heats = [run_heat(names, config, shape, args.rounds) for names in plan_heats(peers, args.at_once or at_once)]
    figures = {name: summarise(name, heats, config, shape) for name in [OURS, *peers]}
    ratios = compare(heats)
    print_setting(args.recipe, config, shape, heats)
    print_table(figures)
    for name, (low, middle, high) in sorted(ratios.items(), key=lambda item: item[1][1]):  # the best peer first
        print(f"rankwise over {name}, round by round: {middle:.2f}x (quartiles {low:.2f} and {high:.2f})")
    if args.json:
        args.json.write_text(json.dumps({"settings": config.flat(), "contenders": figures, "ratios": ratios}))

    # A peer that does not fit is a finding. Any other problem spoils the comparison.
    spoiled = [name for name, row in figures.items() if "problem" in row]
    return 1 if any(name == OURS or not figures[name].get("out_of_memory") for name in spoiled) else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except UserError as error:
        sys.exit(str(error))
