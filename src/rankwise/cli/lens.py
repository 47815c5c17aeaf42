"""Fit a Jacobian lens, and read a model's layers through it."""

import json
import shutil
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields
from typing import TYPE_CHECKING

from rankwise import api
from rankwise.api import lens
from rankwise.cli.generate import print_safely
from rankwise.cli.options import add_trust_code
from rankwise.cli.queueing import add_queueing, follow_submission, queueing
from rankwise.core.console import log
from rankwise.data.chat import FORMATS

if TYPE_CHECKING:
    from rankwise.lens.readout import Lens

FIT_USAGE = "rankwise lens fit --model MODEL --data FILE... --output-dir DIR [--ranks N] [--site SITE] [options]"
# In columns of the terminal.
LABEL_WIDTH = 10
CELL_WIDTH = 12
DEFAULT_TERMINAL_SIZE = (120, 24)
INTERRUPTED = 130  # the exit status after Ctrl-C


@dataclass(frozen=True)
class LensCommand:
    add_arguments: Callable[[ArgumentParser], None]
    run: Callable[[Namespace], int | None]  # its docstring is the command's help


def add_arguments(parser: ArgumentParser) -> None:
    """Add the subcommands of `rankwise lens`."""
    subparsers = parser.add_subparsers(dest="action", required=True)
    for name, command in ACTIONS.items():
        summary = command.run.__doc__
        command.add_arguments(subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False))


def run(args: Namespace) -> int | None:
    """Run the chosen subcommand."""
    return ACTIONS[args.action].run(args)


def _add_model_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help="a run, a Hugging Face folder or a hub name")
    parser.add_argument("--layers", nargs="+", metavar="L", help="the layers to use, as in 0,4,8-12 (default: all)")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    parser.add_argument(
        "--dtype", choices=["fp32", "bf16"], help="the model's precision (default: bf16 on a GPU with it, else fp32)"
    )
    parser.add_argument("--tokenizer", metavar="NAME|DIR", help="the tokenizer for a model that has none")
    add_trust_code(parser)


def _add_fit_arguments(parser: ArgumentParser) -> None:
    def add_option(name: str, kind: type, metavar: str, description: str) -> None:
        """Add a flag whose default comes from lens.Options."""
        default = getattr(lens.Options, name.replace("-", "_"))
        if default is not None:
            description += f" (default: {default})"
        parser.add_argument(f"--{name}", type=kind, metavar=metavar, default=default, help=description)

    parser.usage = FIT_USAGE
    _add_model_arguments(parser)
    parser.add_argument(
        "--data", required=True, nargs="+", metavar="FILE", help="the corpus: JSON Lines, JSON, CSV, Parquet or text"
    )
    parser.add_argument(
        "--output-dir", "--out", required=True, metavar="DIR", help="the fit's folder; the same command resumes the fit"
    )
    parser.add_argument(
        "--ranks", "--gpus", type=int, metavar="N", help="the number of shards (default: all local GPUs, else 1)"
    )
    parser.add_argument("--generate", action="store_true", help="fit on responses sampled from the model")
    add_option("tokens", str, "WORD,...", "fit only these tokens' vectors, for steer, swap and ablate; much faster")
    add_option("corpus-format", str, "FORMAT", f"one of {', '.join(FORMATS)}")
    add_option("num-prompts", int, "N", "the number of prompts, in all shards together")
    add_option("offset", int, "N", "skip this many prompts of the shuffled corpus")
    add_option("seed", int, "N", "the seed that shuffles the corpus")
    add_option("until-error", float, "E", "stop before --num-prompts once every layer's split-half error is this low")
    add_option("response-window-len", int, "N", "the most positions to score in a response")
    add_option("max-seq-len", int, "N", "the most tokens per prompt (default: 128 for text, else the model's limit)")
    add_option("skip-longer-than", int, "N", "leave out the prompts of more tokens, if they do not fit in memory")
    add_option("skip-first", int, "N", "never score this many positions at the start of a prompt")
    add_option("target-layer", int, "L", "the block whose output is differentiated; -2 is the second to last")
    add_option("dim-batch", int, "N", "compute this many rows of the Jacobian at a time (default: as many as fit)")
    add_option("checkpoint-every", int, "N", "each shard saves after this many prompts")
    add_option("stall-after", float, "SECONDS", "a shard counts as hung after this long without progress")
    add_queueing(parser)


def _fit(args: Namespace) -> int | None:
    """Fit a lens, or resume a fit."""
    values = {field.name: getattr(args, field.name) for field in fields(lens.Options)}
    values["layers"] = _join_layers(args)
    options = lens.Options(**values)
    slurm_options = queueing(args)
    if slurm_options:
        return _fit_on_slurm(args, options, slurm_options)

    from rankwise.core.device import tune_allocators

    tune_allocators()
    print(lens.fit(args.model, args.data, args.output_dir, options).summary())
    return None


def _fit_on_slurm(args: Namespace, options: lens.Options, slurm_options: api.Queueing) -> int | None:
    folder = args.output_dir
    queued = lens.submit(args.model, args.data, folder, options, queueing=slurm_options)
    jobs = None
    if queued.job_ids:
        array_id, merge_id = queued.job_ids
        jobs = f"array {array_id}, then merge {merge_id}"

    def print_result() -> int:
        print(lens.wait(folder).summary())
        return 0

    hint = f"The logs go to {folder}/logs, and merge.log will have the result. `rankwise status` shows progress."
    return follow_submission(args, out=folder, scripts=queued.scripts, jobs=jobs, hint=hint, print_result=print_result)


def _add_merge_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--checkpoints", required=True, nargs="+", metavar="FILE", help="checkpoints, folders of fits, or lenses"
    )
    parser.add_argument("--output", required=True, metavar="FILE", help="the lens to write")


def _merge(args: Namespace) -> None:
    """Join fits on different prompts into one lens."""
    print(lens.merge(args.checkpoints, args.output).summary())


def _add_lens_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("lens", metavar="DIR|FILE", help="a fit's folder, a lens or a checkpoint")
    _add_model_arguments(parser)
    parser.add_argument("--any-model", action="store_true", help="allow other weights than the lens was fitted on")


def _add_show_arguments(parser: ArgumentParser) -> None:
    _add_lens_arguments(parser)
    parser.add_argument("--prompt", required=True, metavar="TEXT", help="the text to read")
    parser.add_argument("--chat", action="store_true", help="put the text in the chat template, as a user's turn")
    parser.add_argument("--html", metavar="FILE", help="also write a page that needs no network")


def _show(args: Namespace) -> None:
    """Print each layer's top token at each position of a prompt."""
    prompt = args.prompt
    if args.chat:
        prompt = [{"role": "user", "content": args.prompt}]
    grid = lens.show(_load(args), prompt, layers=_join_layers(args), html=args.html)
    print_safely(format_grid(grid, shutil.get_terminal_size(DEFAULT_TERMINAL_SIZE).columns))
    if args.html:
        log.info(f"Wrote {args.html}.")


def format_grid(grid: lens.Grid, width: int) -> str:
    """Format a grid as a table, split into blocks of positions that each fit in `width` columns."""
    positions = [str(position) if fitted else f"{position}*" for position, fitted in enumerate(grid.fitted)]
    rows = {"position": positions, "token": grid.tokens}
    for layer, tokens in grid.layers.items():
        rows[f"layer {layer}"] = tokens
    rows["output"] = grid.output

    cells_per_line = max(1, (width - LABEL_WIDTH) // (CELL_WIDTH + 1))
    blocks = []
    for first in range(0, len(grid.tokens), cells_per_line):
        lines = []
        for label, row in rows.items():
            cells = " ".join(map(_format_cell, row[first : first + cells_per_line]))
            lines.append(f"{label:{LABEL_WIDTH}}{cells}".rstrip())
        blocks.append("\n".join(lines))
    if not all(grid.fitted):
        blocks.append("* The lens was not fitted at this position.")
    return "\n\n".join(blocks)


def _format_cell(token: str) -> str:
    """Pad or cut a token to the width of a cell, and make its spaces and control characters visible."""
    from rich.cells import cell_len, set_cell_size

    text = "".join(map(_escape, token)).replace(" ", "·")
    if cell_len(text) > CELL_WIDTH:
        return set_cell_size(text, CELL_WIDTH - 1) + "…"
    return set_cell_size(text, CELL_WIDTH)


def _escape(character: str) -> str:
    if character.isprintable():
        return character
    return repr(character)[1:-1]


def _add_eval_arguments(parser: ArgumentParser) -> None:
    _add_lens_arguments(parser)
    parser.add_argument("--data", required=True, metavar="FILE", help="items with a prompt and its intermediates")
    parser.add_argument(
        "--k", type=int, nargs="+", default=lens.DEFAULT_K, help="each k of pass@k (default: 1 5 10 100)"
    )
    parser.add_argument(
        "--position",
        choices=["auto", "last", "last-newline"],
        default="auto",
        help="where to read the lens (default: auto, which is before the target, else at the last token)",
    )
    parser.add_argument("--json", action="store_true", help="print the scores as JSON")


def _eval(args: Namespace) -> None:
    """Score the lens and the logit lens by pass@k on an evaluation file."""
    scores = lens.evaluate(_load(args), args.data, layers=_join_layers(args), k=args.k, position=args.position)
    if args.json:
        print(json.dumps(asdict(scores)))
        return
    print(f"{args.data}: {scores.items} items, {scores.intermediates} intermediates")
    print(f"{'':{LABEL_WIDTH}}{'Jacobian lens':>14}{'logit lens':>12}")
    for k, score in scores.jacobian.items():
        label = f"pass@{k}"
        print(f"{label:{LABEL_WIDTH}}{score:14.3f}{scores.logit[k]:12.3f}")
    if scores.unscored:
        examples = scores.unscored[:3]
        print_safely(f"Not scored, because they are not single tokens: {len(scores.unscored)}, such as {examples}")


def _load(args: Namespace) -> "Lens":
    return lens.load(
        args.lens,
        args.model,
        device=args.device,
        dtype=args.dtype,
        tokenizer=args.tokenizer,
        any_model=args.any_model,
        trust_code=args.trust_code,
    )


def _join_layers(args: Namespace) -> str | None:
    """Return the words of --layers as one text."""
    if args.layers is None:
        return None
    return ",".join(args.layers)


ACTIONS = {
    "fit": LensCommand(_add_fit_arguments, _fit),
    "merge": LensCommand(_add_merge_arguments, _merge),
    "show": LensCommand(_add_show_arguments, _show),
    "eval": LensCommand(_add_eval_arguments, _eval),
}
