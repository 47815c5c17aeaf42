"""Measure a model: loss, perplexity and bits per byte, and lm-eval's tasks."""

from argparse import SUPPRESS, ArgumentParser, Namespace

import orjson

from rankwise import api
from rankwise.cli.generate import add_model


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "rankwise eval MODEL [--data DIR] [--tasks A,B] [--json] [options]"
    parser.argument_default = SUPPRESS  # the defaults are the function's
    add_model(parser)
    parser.add_argument("--seq-len", type=int, metavar="N", help="the most tokens that the model sees at once")
    parser.add_argument("--batch", type=int, metavar="N", help="sequences at a time; lower it if memory runs out")
    parser.add_argument("--json", action="store_true", help="print one JSON object")

    loss = parser.add_argument_group("loss", "A run with neither --data nor --tasks is scored on its validation data.")
    loss.add_argument("--data", metavar="DIR", help="a token folder or files: their validation part, or else all")
    loss.add_argument(
        "--max-tokens", type=int, metavar="N", help="spread evenly; 0 for all (default: a run's eval.tokens, else 1M)"
    )
    loss.add_argument("--dtype", choices=("uint16", "uint32"), help="of files without a header, if it does not show")

    tasks = parser.add_argument_group("tasks", "These need the extra: pip install 'rankwise[eval]'")
    tasks.add_argument("--tasks", metavar="A,B", help="lm-eval's names, or YAML files or folders of your own")
    tasks.add_argument("--fewshot", type=int, metavar="N", help="solved examples in a prompt (default: the task's)")
    tasks.add_argument("--limit", type=int, metavar="N", help="take only the first N examples of each task")


def run(args: Namespace) -> None:
    from rankwise.config import split_list

    options = vars(args)
    as_json = options.pop("json", False)
    if "tasks" in options:
        options["tasks"] = split_list(args.tasks) or [""]  # which is refused
    found = api.evaluate(**options)
    print(orjson.dumps(found, option=orjson.OPT_INDENT_2).decode() if as_json else _describe(args.model, found))


def _describe(model: str, found: api.Evaluated) -> str:
    rows = []
    if found.tokens:
        rows += [
            ("loss", f"{found.loss:.4f}", f"{found.tokens:,} tokens"),
            ("perplexity", f"{found.perplexity:.5g}", ""),
        ]
    if found.bits_per_byte is not None:
        rows.append(("bits per byte", f"{found.bits_per_byte:.4f}", f"{found.bytes:,} bytes"))
    for score in found.scores:
        for index, (metric, value) in enumerate(score.metrics.items()):
            error = f" +/- {_number(score.stderr[metric])}" if metric in score.stderr else ""
            size = f"{score.examples:,} example{'s' * (score.examples != 1)}"
            rows.append((f"{score.task} {metric}", _number(value) + error, "" if index else size))
    names, values = (max(len(row[column]) for row in rows) for column in (0, 1))
    lines = [f"  {name:{names}}  {value:{values}}  {size}".rstrip() for name, value, size in rows]
    return "\n".join([model + (f", step {found.step}" if found.step else ""), *lines])


def _number(value: float) -> str:
    return f"{value:.4f}" if abs(value) < 100 else f"{value:.5g}"
