"""Fit a Jacobian lens, and read a model's layers through it."""

import json
import shutil
from argparse import SUPPRESS, ArgumentParser, Namespace
from dataclasses import asdict, fields
from typing import TYPE_CHECKING

from rankwise.api import lens
from rankwise.cli.generate import show as print_safely
from rankwise.cli.queueing import add_queueing, queueing
from rankwise.core.console import log
from rankwise.data.chat import FORMATS

if TYPE_CHECKING:
    from rankwise.lens.readout import Lens

CELL = 12  # columns of the terminal for a token


def add_arguments(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    for name, (add, act) in ACTIONS.items():
        add(actions.add_parser(name, help=act.__doc__, description=act.__doc__, allow_abbrev=False))


def run(args: Namespace) -> int | None:
    return ACTIONS[args.action][1](args)


def _add_model(parser: ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help="a run, a Hugging Face folder or a hub name")
    parser.add_argument("--layers", nargs="+", metavar="L", help="as in 0,4,8-12 (default: all)")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    parser.add_argument("--dtype", choices=["fp32", "bf16"], help="(default: bf16 on a GPU that has it, else fp32)")
    parser.add_argument("--tokenizer", metavar="NAME|DIR", help="for a model that has none")


def _add_fit(parser: ArgumentParser) -> None:
    parser.usage = "rankwise lens fit --model MODEL --data FILE... --output-dir DIR [--ranks N] [--site SITE] [options]"
    _add_model(parser)
    parser.add_argument("--data", required=True, nargs="+", metavar="FILE", help="JSON Lines, JSON, Parquet or text")
    parser.add_argument("--output-dir", "--out", required=True, metavar="DIR", help="the same command continues it")
    parser.add_argument("--ranks", "--gpus", type=int, metavar="N", help="shards (default: all GPUs here, else 1)")
    parser.add_argument("--generate", action="store_true", help="fit on responses sampled from the model")
    for flag, kind, name, about in [
        ("corpus-format", str, "SHAPE", ", ".join(FORMATS)),
        ("num-prompts", int, "N", "over all shards"),
        ("offset", int, "N", "prompts to pass over in the shuffled corpus"),
        ("seed", int, "N", "of the shuffle"),
        ("until-error", float, "E", "stop before --num-prompts once every layer's split-half error is this low"),
        ("response-window-len", int, "N", "positions to score in a response"),
        ("max-seq-len", int, "N", "tokens in all (default: 128 for plain text, else the model's limit)"),
        ("skip-longer-than", int, "N", "go on without the prompts of more tokens, if memory cannot hold them"),
        ("skip-first", int, "N", "positions that are never scored"),
        ("target-layer", int, "L", "the block whose output is differentiated; -2 is the last but one"),
        ("dim-batch", int, "N", "rows of the Jacobian at a time (default: the most that fit in memory)"),
        ("checkpoint-every", int, "N", "prompts between a shard's saves"),
        ("stall-after", float, "SECONDS", "without progress, after which a shard counts as hung"),
    ]:
        default = getattr(lens.Options, flag.replace("-", "_"))
        about += "" if default is None else f" (default: {default})"
        parser.add_argument(f"--{flag}", type=kind, metavar=name, default=default, help=about)
    add_queueing(parser)


def _fit(args: Namespace) -> int | None:
    """Fit a lens, or continue a fit."""
    args.layers = _layers(args)
    options = lens.Options(**{field.name: getattr(args, field.name) for field in fields(lens.Options)})
    if not (queued := queueing(args)):
        from rankwise.core.device import tune_allocators

        tune_allocators()
        print(lens.fit(args.model, args.data, args.output_dir, options).summary())
        return None
    sent = lens.submit(args.model, args.data, args.output_dir, options, queueing=queued)
    if args.dry_run:
        print("\n".join(sent.scripts) or f"{args.output_dir}: finished\n", end="")
        return None
    if sent.job_ids:
        print(f"{args.output_dir}: queued as array {sent.job_ids[0]}, then merge {sent.job_ids[1]}", flush=True)
        log.info(
            f"The logs go to {args.output_dir}/logs; merge.log will have the result, and `rankwise status` follows it."
        )
    try:
        if args.wait or not sent.job_ids:
            print(lens.wait(args.output_dir).summary())
    except KeyboardInterrupt:
        log.info("\nThe jobs go on. `rankwise stop` ends them.")
        return 130
    return None


def _add_merge(parser: ArgumentParser) -> None:
    parser.add_argument("--checkpoints", required=True, nargs="+", metavar="FILE", help="or fits' folders, or lenses")
    parser.add_argument("--output", required=True, metavar="FILE", help="the lens to write")


def _merge(args: Namespace) -> None:
    """Join fits on different prompts into one lens."""
    print(lens.merge(args.checkpoints, args.output).summary())


def _add_lens(parser: ArgumentParser) -> None:
    parser.add_argument("lens", metavar="DIR|FILE", help="a fit's folder, a lens or a checkpoint")
    _add_model(parser)
    parser.add_argument("--any-model", action="store_true", help="allow other weights than those it was fitted on")


def _add_show(parser: ArgumentParser) -> None:
    _add_lens(parser)
    parser.add_argument("--prompt", required=True, metavar="TEXT", help="the text to read")
    parser.add_argument("--chat", action="store_true", help="put the text in the chat template, as a user's turn")
    parser.add_argument("--html", metavar="FILE", help="also write a page that needs no network")


def _show(args: Namespace) -> None:
    """Print each layer's top token at each position of a prompt."""
    prompt = [{"role": "user", "content": args.prompt}] if args.chat else args.prompt
    grid = lens.show(_load(args), prompt, layers=_layers(args), html=args.html)
    print_safely(table(grid, shutil.get_terminal_size((120, 24)).columns))
    if args.html:
        log.info(f"Wrote {args.html}.")


def table(grid: lens.Grid, width: int) -> str:
    """In as many blocks of positions as the width takes."""
    from rich.cells import cell_len, set_cell_size

    def cell(token: str) -> str:
        text = "".join(char if char.isprintable() else repr(char)[1:-1] for char in token).replace(" ", "·")
        return set_cell_size(text, CELL) if cell_len(text) <= CELL else set_cell_size(text, CELL - 1) + "…"

    rows = {
        "position": [f"{position}{'*' * (not fitted)}" for position, fitted in enumerate(grid.fitted)],
        "token": grid.tokens,
        **{f"layer {layer}": tokens for layer, tokens in grid.layers.items()},
        "output": grid.output,
    }
    across = max(1, (width - 10) // (CELL + 1))
    blocks = [
        "\n".join(f"{name:10}{' '.join(map(cell, row[first : first + across]))}".rstrip() for name, row in rows.items())
        for first in range(0, len(grid.tokens), across)
    ]
    return "\n\n".join(blocks + ["* The lens was not fitted at this position."] * (not all(grid.fitted)))


def _add_eval(parser: ArgumentParser) -> None:
    _add_lens(parser)
    parser.add_argument("--data", required=True, metavar="FILE", help="items with a prompt and its intermediates")
    parser.add_argument("--k", type=int, nargs="+", default=SUPPRESS, help="(default: 1 5 10 100)")
    parser.add_argument(
        "--position",
        choices=["auto", "last", "last-newline"],
        default="auto",
        help="where to read (default: auto, which is before the target, else at the last token)",
    )
    parser.add_argument("--json", action="store_true", help="print the scores as JSON")


def _eval(args: Namespace) -> None:
    """Score pass@k on an evaluation file, beside the logit lens."""
    ks = {"k": args.k} if "k" in args else {}
    scores = lens.evaluate(_load(args), args.data, layers=_layers(args), position=args.position, **ks)
    if args.json:
        print(json.dumps(asdict(scores)))
        return
    print(f"{args.data}: {scores.items} items, {scores.intermediates} intermediates")
    print(f"{'':10}{'Jacobian lens':>14}{'logit lens':>12}")
    for k, score in scores.jacobian.items():
        print(f"{f'pass@{k}':10}{score:14.3f}{scores.logit[k]:12.3f}")
    if scores.unscored:
        print_safely(
            f"Not scored, as no single token spells them: {len(scores.unscored)}, such as {scores.unscored[:3]}"
        )


def _load(args: Namespace) -> "Lens":
    return lens.load(
        args.lens, args.model, device=args.device, dtype=args.dtype, tokenizer=args.tokenizer, any_model=args.any_model
    )


def _layers(args: Namespace) -> str | None:
    return args.layers and ",".join(args.layers)


ACTIONS = {
    "fit": (_add_fit, _fit),
    "merge": (_add_merge, _merge),
    "show": (_add_show, _show),
    "eval": (_add_eval, _eval),
}
