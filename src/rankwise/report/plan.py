"""A plan as text, for `rankwise plan`."""

import textwrap

from rankwise.core.console import format_bytes, format_count, plural
from rankwise.plan.results import Plan, Scale, format_amount
from rankwise.report.tables import Row, align_columns, format_cell, format_table

GIB = 2**30
ADVICE_WIDTH = 110
UNNAMED_UNIT = "units of the site's cost_per_gpu_hour"
PLAN_FOOTNOTE = "These are estimates. Headroom is 2 GiB for CUDA and NCCL, and a tenth for fragmentation."
SCALING_FOOTNOTE = (
    "These are estimates for the same batch, not measurements. They assume ring collectives that overlap with compute."
)


def format_plan(plan: Plan) -> str:
    """Write the plan's figures, followed by its advice."""
    checkpoint_size = format_bytes(plan.checkpoint_gib * GIB)
    rows = [
        ("Model", _describe_model(plan)),
        ("Length", _describe_length(plan)),
        ("GPUs", f"{plan.ranks} x {plan.gpu} on {plural(plan.nodes, 'node')}"),
        ("Settings", plan.settings),
        ("GPU memory", _describe_gpu_memory(plan)),
        ("", _describe_memory_parts(plan)),
        ("A node needs", f"{plan.cpus} CPUs and {plan.host_memory_gib} GiB of host memory"),
        ("Checkpoints", f"{checkpoint_size} each, {format_bytes(plan.disk_gib * GIB)} at most"),
    ]
    if plan.fits:
        speed = f"{format_count(plan.tokens_per_s)} tokens/s at an MFU of {plan.mfu:.0%} ({plan.mfu_source})"
        rows.append(("Speed", speed))
        rows.append(("Time", _describe_time(plan)))
    advice = [textwrap.fill(text, ADVICE_WIDTH, initial_indent="- ", subsequent_indent="  ") for text in plan.advice]
    return "\n".join([align_columns(rows), "", *advice, "", PLAN_FOOTNOTE])


def format_scaling(plan: Plan) -> str:
    """Write a table with one row for each number of GPUs."""
    table = format_table([_scale_row(scale) for scale in plan.scaling])
    if plan.cost is not None:
        table += f"\nCOST is in {plan.cost_unit or UNNAMED_UNIT}."
    if not plan.memory_is_known:
        table += "\nGIB leaves out the activations, which are not known."
    return f"{table}\n{SCALING_FOOTNOTE}"


def _describe_model(plan: Plan) -> str:
    text = f"{format_count(plan.parameters)} parameters"
    if plan.trained_parameters < plan.parameters:
        text += f", {format_count(plan.trained_parameters)} of them trained"
    return f"{text}, in {plan.precision}"


def _describe_memory_parts(plan: Plan) -> str:
    sizes = {name: f"{size:.1f}" for name, size in plan.memory_parts_gib.items()}
    if not plan.memory_is_known:
        sizes |= {"activations": "not known", "logits": "not known"}
    return ", ".join(f"{name} {size}" for name, size in sizes.items())


def _describe_length(plan: Plan) -> str:
    text = f"{plan.steps:,} steps, {format_count(plan.tokens)} tokens"
    text += f", {format_count(plan.tokens_per_parameter)} per parameter"
    if plan.epochs is not None:
        text += f", {format_count(plan.epochs)} epochs"
    return text


def _describe_gpu_memory(plan: Plan) -> str:
    text = f"{plan.gpu_memory_gib:.1f} of {plan.gpu_capacity_gib:.1f} GiB"
    if not plan.memory_is_known:
        text = f"not known, but more than {text}"
    if not plan.fits:
        text += ", too much"
    return text


def _describe_time(plan: Plan) -> str:
    text = f"{format_amount(plan.hours)} hours"
    if plan.requeues is not None:
        text += f", {plural(plan.requeues, 'requeue')}"
    text += f"; {format_amount(plan.gpu_hours)} GPU-hours"
    if plan.cost is not None:
        text += f", costing {format_amount(plan.cost)} {plan.cost_unit or UNNAMED_UNIT}"
    return text


def _scale_row(scale: Scale) -> Row:
    layout = scale.parallel
    if scale.activation_checkpointing:
        layout += ", checkpointing"
    row = {
        "GPUS": str(scale.ranks),
        "LAYOUT": layout,
        "MICRO-BATCH": str(scale.micro_batch),
        "GIB": f"{scale.gpu_memory_gib:.1f}",
        "MFU": f"{scale.mfu:.0%}",
        "TOKENS/S": format_count(scale.tokens_per_s),
        "HOURS": format_amount(scale.hours),
        "GPU-HOURS": format_amount(scale.gpu_hours),
        "COST": format_cell(scale.cost, format_amount),
    }
    if scale.fits:
        return row
    empty_row = dict.fromkeys(row, "")
    return empty_row | {"GPUS": row["GPUS"], "LAYOUT": "does not fit", "GIB": row["GIB"]}
