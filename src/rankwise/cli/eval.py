"""Measure a model's loss, perplexity and bits per byte, and its scores on lm-eval's tasks."""

import textwrap
from argparse import SUPPRESS, ArgumentParser, Namespace

import orjson

from rankwise import api
from rankwise.cli.options import add_dtype, add_model
from rankwise.core.console import plural
from rankwise.report.tables import align_columns

Row = tuple[str, str, str]  # the name of a measure, its value, and the amount of data behind it


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "rankwise eval MODEL [--data DIR] [--tasks A,B] [--json] [options]"
    parser.argument_default = SUPPRESS  # a flag that is left out gets the default of api.evaluate
    add_model(parser)
    parser.add_argument("--seq-len", type=int, metavar="N", help="the most tokens that the model sees at once")
    parser.add_argument("--batch", type=int, metavar="N", help="sequences per batch; lower it if memory runs out")
    parser.add_argument("--json", action="store_true", help="print one JSON object")

    loss = parser.add_argument_group("loss", "Without --data or --tasks, a run is scored on its own validation data.")
    loss.add_argument(
        "--data", metavar="DIR", help="a token folder or token files; only the validation part is scored, if it has one"
    )
    loss.add_argument(
        "--max-tokens",
        type=int,
        metavar="N",
        help="score this many tokens, spread evenly; 0 means all (default: a run's eval.tokens, or 1M)",
    )
    add_dtype(loss)

    tasks = parser.add_argument_group("tasks", "Tasks need lm-eval. In rankwise's folder: pip install '.[eval]'")
    tasks.add_argument("--tasks", metavar="A,B", help="the names of lm-eval's tasks, or your own YAML files or folders")
    tasks.add_argument("--fewshot", type=int, metavar="N", help="solved examples per prompt (default: the task's own)")
    tasks.add_argument("--limit", type=int, metavar="N", help="use only the first N examples of each task")


def run(args: Namespace) -> None:
    from rankwise.config import split_list

    options = vars(args)
    as_json = options.pop("json", False)
    if "tasks" in options:
        # An empty --tasks is passed on as an empty name, so that it is refused instead of ignored.
        options["tasks"] = split_list(args.tasks) or [""]
    result = api.evaluate(**options)
    if as_json:
        print(orjson.dumps(result, option=orjson.OPT_INDENT_2).decode())
    else:
        print(_format_result(args.model, result))


def _format_result(model: str, result: api.Evaluated) -> str:
    rows: list[Row] = []
    if result.tokens:
        rows.append(("loss", f"{result.loss:.4f}", f"{result.tokens:,} tokens"))
        rows.append(("perplexity", f"{result.perplexity:.5g}", ""))
    if result.bits_per_byte is not None:
        rows.append(("bits per byte", f"{result.bits_per_byte:.4f}", f"{result.bytes:,} bytes"))
    for score in result.scores:
        rows += _score_rows(score)

    title = model
    if result.step:
        title += f", step {result.step}"
    return title + "\n" + textwrap.indent(align_columns(rows), "  ")


def _score_rows(score: api.Score) -> list[Row]:
    """Return a row for each metric of a task. Only the first row has the number of examples."""
    rows = []
    examples = plural(score.examples, "example")
    for metric, value in score.metrics.items():
        text = _format_score(value)
        if metric in score.stderr:
            text += f" +/- {_format_score(score.stderr[metric])}"
        rows.append((f"{score.task} {metric}", text, examples))
        examples = ""
    return rows


def _format_score(value: float) -> str:
    if abs(value) < 100:
        return f"{value:.4f}"
    return f"{value:.5g}"
