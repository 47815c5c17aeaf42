"""`lens show` and `lens eval`."""

import json
import shutil
from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from rankwise.api import lens
from rankwise.cli.generate import print_safely
from rankwise.cli.lens.cells import CELL_WIDTH, LABEL_WIDTH, format_cell
from rankwise.cli.lens.options import add_lens_arguments, add_prompt_arguments, join_layers, load_lens, read_prompt
from rankwise.core.console import log

DEFAULT_TERMINAL_SIZE = (120, 24)


def add_show_arguments(parser: ArgumentParser) -> None:
    add_lens_arguments(parser)
    add_prompt_arguments(parser)


def show(args: Namespace) -> None:
    """Print each layer's top token at each position of a prompt."""
    loaded = load_lens(args)
    grid = lens.show(loaded, read_prompt(args), layers=join_layers(args), html=args.html)
    print_safely(format_grid(grid, shutil.get_terminal_size(DEFAULT_TERMINAL_SIZE).columns))
    if not all(grid.fitted):
        log.info(loaded.explain_unfitted())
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
            cells = " ".join(map(format_cell, row[first : first + cells_per_line]))
            lines.append(f"{label:{LABEL_WIDTH}}{cells}".rstrip())
        blocks.append("\n".join(lines))
    if not all(grid.fitted):
        blocks.append("* The lens was not fitted at this position.")
    return "\n\n".join(blocks)


def add_eval_arguments(parser: ArgumentParser) -> None:
    add_lens_arguments(parser)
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


def evaluate(args: Namespace) -> None:
    """Score the lens and the logit lens by pass@k on an evaluation file."""
    scores = lens.evaluate(load_lens(args), args.data, layers=join_layers(args), k=args.k, position=args.position)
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
