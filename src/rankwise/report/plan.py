"""A plan as text."""

import textwrap

from rankwise.core.console import format_bytes, format_count, printable
from rankwise.plan.results import Plan, Scale
from rankwise.report.terminal import table

GIB = 2**30


def plan_text(plan: Plan) -> str:
    parts = ", ".join(f"{name} {size:.1f}" for name, size in plan.memory_parts_gib.items())
    epochs = "" if plan.epochs is None else f", {format_count(plan.epochs)} epochs"
    requeues = "" if plan.requeues is None else f", {plan.requeues} requeue{'s' * (plan.requeues != 1)}"
    cost = "" if plan.cost is None else f", costing {plan.cost:,.0f}"
    lines = {
        "Model": f"{format_count(plan.parameters)} parameters, in {plan.precision}",
        "Length": f"{plan.steps:,} steps, {format_count(plan.tokens)} tokens, "
        f"{format_count(plan.tokens_per_parameter)} a parameter{epochs}",
        "GPUs": f"{plan.ranks} x {plan.gpu} on {plan.nodes} node{'s' * (plan.nodes > 1)}",
        "Settings": plan.settings,
        "GPU memory": f"{plan.gpu_memory_gib:.1f} of {plan.gpu_capacity_gib:.1f} GiB{', too much' * (not plan.fits)}",
        "": parts,
        "A node needs": f"{plan.cpus} CPUs and {plan.host_memory_gib} GiB of host memory",
        "Checkpoints": f"{format_bytes(plan.checkpoint_gib * GIB)} each, {format_bytes(plan.disk_gib * GIB)} at most",
        "Speed": f"{format_count(plan.tokens_per_s)} tokens/s at an MFU of {plan.mfu:.0%} "
        f"({printable(plan.mfu_source)})",
        "Time": f"{_hours(plan.hours)} hours{requeues}; {_hours(plan.gpu_hours)} GPU-hours{cost}",
    }
    if not plan.fits:
        del lines["Speed"], lines["Time"]
    advice = [textwrap.fill(text, 110, initial_indent="- ", subsequent_indent="  ") for text in plan.advice]
    closing = "These are estimates. Headroom is 2 GiB for CUDA and NCCL, and a tenth for fragmentation."
    return "\n".join([*(f"{name:<14}{text}" for name, text in lines.items()), "", *advice, "", closing])


def scaling_text(plan: Plan) -> str:
    model = "Estimated, for the same batch, from ring collectives that overlap with computing; nothing was measured."
    return f"{table([_scale_row(scale) for scale in plan.scaling])}\n{model}"


def _scale_row(scale: Scale) -> dict[str, str]:
    row = {
        "LAYOUT": scale.parallel + ", checkpointing" * scale.activation_checkpointing,
        "MICRO-BATCH": str(scale.micro_batch),
        "GIB": f"{scale.gpu_memory_gib:.1f}",
        "MFU": f"{scale.mfu:.0%}",
        "TOKENS/S": format_count(scale.tokens_per_s),
        "HOURS": _hours(scale.hours),
        "GPU-HOURS": _hours(scale.gpu_hours),
        "COST": "" if scale.cost is None else f"{scale.cost:,.0f}",
    }
    unfit = dict.fromkeys(row, "") | {"LAYOUT": "does not fit", "GIB": row["GIB"]}
    return {"GPUS": str(scale.ranks)} | (row if scale.fits else unfit)


def _hours(hours: float) -> str:
    return f"{hours:,.0f}" if hours >= 100 else f"{hours:.1f}" if hours >= 1 else f"{hours:.2f}"
