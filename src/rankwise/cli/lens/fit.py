"""`lens fit` and `lens merge`."""

from argparse import ArgumentParser, Namespace
from dataclasses import fields

from rankwise import api
from rankwise.api import lens
from rankwise.cli.lens.options import add_model_arguments, join_layers
from rankwise.cli.queueing import add_queueing, follow_submission, queueing
from rankwise.data.chat import FORMATS

FIT_USAGE = "rankwise lens fit --model MODEL --data FILE... --output-dir DIR [--ranks N] [--site SITE] [options]"


def add_fit_arguments(parser: ArgumentParser) -> None:
    def add_option(name: str, kind: type, metavar: str, description: str) -> None:
        """Add a flag whose default comes from lens.Options."""
        default = getattr(lens.Options, name.replace("-", "_"))
        if default is not None:
            description += f" (default: {default})"
        parser.add_argument(f"--{name}", type=kind, metavar=metavar, default=default, help=description)

    parser.usage = FIT_USAGE
    add_model_arguments(parser)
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
    add_option(
        "format", str, "FORMAT", "how to read text files, as in tokenize: text, jsonl, json, csv, tsv or unquoted"
    )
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


def fit(args: Namespace) -> int | None:
    """Fit a lens, or resume a fit."""
    values = {field.name: getattr(args, field.name) for field in fields(lens.Options)}
    values["layers"] = join_layers(args)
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


def add_merge_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--checkpoints", required=True, nargs="+", metavar="FILE", help="checkpoints, folders of fits, or lenses"
    )
    parser.add_argument("--output", required=True, metavar="FILE", help="the lens to write")


def merge(args: Namespace) -> None:
    """Join fits on different prompts into one lens."""
    print(lens.merge(args.checkpoints, args.output).summary())
