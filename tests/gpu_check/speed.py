"""Checks that read the step benchmark: a recipe's MFU, its speed against the peers, and its peak memory."""

import json
import sys

from rankwise.core import gpus
from rankwise.core.hardware import Hardware
from rankwise.model.shape import resolve_shape
from rankwise.plan.layout import choose_layout, count_memory
from rankwise.recipe import validate
from tests.gpu_check.runner import Finding

ARGUMENTS = {
    "fineweb-135m": ["train.batch=96", "--optimizer=muon"],
    "llama3-1b": ["train.batch=16", "--optimizer=adamw"],
}
H100_MFU = {"fineweb-135m": 0.45, "llama3-1b": 0.55}
PEERS = "transformers-whole,olmo-core-compiled"  # each library's most compiled form; all five would take too long
ROUNDS = 10
MEMORY_TOLERANCE = 0.1
SMALL_FOR_A_CPU = ["model.layers=1", "model.width=64", "model.heads=4", "model.kv_heads=2", "model.hidden=96"]
SMALL_FOR_A_CPU += ["model.vocab=512", "data.seq_len=16", "train.compile=false"]


def run_benchmark(workspace, recipe, contenders="rankwise", python=sys.executable):
    report = workspace.folder / "benchmark.json"
    report.unlink(missing_ok=True)
    words = [python, "benchmarks/step.py", f"--recipe={recipe}", *ARGUMENTS[recipe], f"--contenders={contenders}"]
    words += [f"--rounds={2 if workspace.rehearsal else ROUNDS}", f"--json={report}"]
    if not workspace.machine.gpus:
        words += SMALL_FOR_A_CPU
    workspace.run(words, allowed=(0, 1))  # after a contender's problem there is still a report, which names it
    return json.loads(report.read_text())


def reaches_its_mfu(recipe, workspace):
    ours = run_benchmark(workspace, recipe)["contenders"]["rankwise"]
    figure = f"{ours['median']:,.0f} tokens/s"
    if ours["mfu"] is not None:
        figure += f", {ours['mfu']:.1%} MFU"
    target = f"{H100_MFU[recipe]:.0%} on an H100"
    if "problem" in ours:
        return Finding(f"{figure}. {ours['problem']}", target, False)
    gpu = gpus.find(workspace.machine.name)
    if gpu is None or not gpu.name.startswith("h100"):
        return Finding(figure, target, None)
    return Finding(figure, target, ours["mfu"] >= H100_MFU[recipe])


def keeps_up_with_peers(recipe, workspace):
    report = run_benchmark(workspace, recipe, PEERS, workspace.peers_python)
    contenders = report["contenders"]
    ratios = {name: median for name, (_, median, _) in report["ratios"].items()}
    notes = [f"{ratio:.2f}x {name}" for name, ratio in ratios.items()]
    notes += [f"{name}: {row['problem']}" for name, row in contenders.items() if "problem" in row]
    # A peer that does not fit in memory is left out of the comparison. Any other problem spoils it.
    sound = all("problem" not in row or row.get("out_of_memory") for row in contenders.values())
    return Finding("; ".join(notes), "1.00x", sound and min(ratios.values(), default=0) >= 1)


def memory_is_as_estimated(recipe, workspace):
    report = run_benchmark(workspace, recipe)
    config = validate(report["settings"])
    shape = resolve_shape(config.model, config.data.seq_len)
    machine = workspace.machine
    hardware = Hardware(machine.device, ranks=1, node_ranks=1, memory=machine.gpu_bytes or 2**34, bf16=machine.bf16)
    estimate = count_memory(config, shape, hardware, choose_layout(config, shape, hardware)).total
    peak = report["contenders"]["rankwise"]["tensor_bytes"]
    figure = f"{estimate / 2**30:.2f} GiB for a peak of {peak / 2**30:.2f}"
    return Finding(figure, f"within {MEMORY_TOLERANCE:.0%}", abs(estimate - peak) <= MEMORY_TOLERANCE * peak)
