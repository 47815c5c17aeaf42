"""Train a small model on a CPU, recover from a deliberate failure, and write a report. Nothing is downloaded."""

import json
import threading
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import psutil

from rankwise import api
from rankwise.cli.generate import print_safely
from rankwise.core import files
from rankwise.core.console import log
from rankwise.doctor.render import render
from rankwise.errors import ignore
from rankwise.store.run import RunFolder

PROMPT = "The function "
LENS_PROMPT = "The value of an expressi"
RANK_TO_FREEZE = 1
STALL_SECONDS = 8  # a real job waits much longer before it counts as hung
FREEZE_STEP = 130  # some steps after the first checkpoint, so that some work is lost
POLL_SECONDS = 0.1
METRICS_TAIL_BYTES = 2**10


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--out", default="rankwise-demo", metavar="DIR", help="the folder for all output (default: rankwise-demo)"
    )


def run(args: Namespace) -> None:
    out = files.user_path(args.out)
    text = out / "python-help.jsonl"
    tokens = out / "tokens"
    lens_page = out / "lens.html"
    run = RunFolder(out / "run")

    log.info("1. Tokenizing Python's built-in help, as bytes.")
    _write_python_help(text)
    api.tokenize(text, tokenizer="bytes", out=tokens, val_fraction=0.05)

    log.info(f"\n2. Training the tiny recipe on 2 CPU ranks. Near step {FREEZE_STEP}, the demo will make one hang.")
    settings = {"data.path": tokens, "train.device": "cpu"}
    with _freeze_a_rank_during(run):
        trained = api.train("tiny", settings, out=run.path, ranks=2, watching=api.Watching(stall_after=STALL_SECONDS))
    if trained.state == "stopped":
        print(f"Stopped at step {trained.step}. Run the same command to resume.")
        return

    log.info("\n3. The diagnosis and the recovery. The diagnosis was made without knowing what the demo did.")
    _print_attempts(run)

    log.info("\n4. Sampling from the model.")
    sample = api.generate(run.path, PROMPT, max_tokens=240, temperature=0.6)
    print_safely(f"Sample: {PROMPT}{sample}")

    log.info("\n5. Fitting a Jacobian lens, which shows the token that each layer predicts.")
    _fit_and_show_lens(run, text, out / "lens", lens_page)

    log.info("\n6. Writing the report.")
    report = api.report(run.path, out=out / "report.html")
    print_safely(f"Open {report} and {lens_page} in a browser.")


def _write_python_help(path: Path) -> None:
    """Write the topics of Python's `help()` as JSON Lines, unless the file exists."""
    from pydoc_data.topics import topics

    if path.exists():
        return
    lines = [json.dumps({"text": topics[name]}) + "\n" for name in sorted(topics)]
    path.parent.mkdir(parents=True, exist_ok=True)
    files.write_atomic(path, "".join(lines))


def _print_attempts(run: RunFolder) -> None:
    """Print the verdict on each failed attempt, and the run's status."""
    from rankwise.report.terminal import format_runs

    for attempt, following in pairwise(run.history().attempts):
        if attempt.verdict:
            step = following.start.step if following.start else 0
            print_safely(f"{render(attempt.verdict)}\nRecovery: the next attempt resumed from step {step}.\n")
    print_safely(format_runs(api.status(run.path)))


def _fit_and_show_lens(run: RunFolder, text: Path, folder: Path, page: Path) -> None:
    options = api.lens.Options(num_prompts=16, max_seq_len=64, device="cpu")
    fitted = api.lens.fit(run.path, text, folder, options)
    lens = api.lens.load(fitted.path, run.path, device="cpu")
    grid = api.lens.show(lens, LENS_PROMPT, html=page)
    predictions = ", ".join(f"layer {layer} predicts {tokens[-1]!r}" for layer, tokens in grid.layers.items())
    print_safely(f"After {LENS_PROMPT!r}, {predictions}. The model's output is {grid.output[-1]!r}.")


@contextmanager
def _freeze_a_rank_during(run: RunFolder) -> Iterator[None]:
    """Freeze one rank during the block, unless an earlier start of the demo has already done so."""
    done = threading.Event()
    has_failed_before = any(attempt.verdict for attempt in run.history().attempts)
    if not has_failed_before:
        threading.Thread(target=_wait_and_freeze, args=(run, done), daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _wait_and_freeze(run: RunFolder, done: threading.Event) -> None:
    """Freeze one rank when the run has a checkpoint and has reached FREEZE_STEP."""
    while not done.wait(POLL_SECONDS):
        rows = files.tail_jsonl(run.metrics_file, METRICS_TAIL_BYTES)
        if not rows:
            continue
        step = rows[-1]["step"]
        if step < FREEZE_STEP or not run.checkpoints.steps():
            continue
        if _freeze_rank(step):
            return


def _freeze_rank(step: int) -> bool:
    """Stop the process of RANK_TO_FREEZE. Return False if it was not found."""
    for child in psutil.Process().children():
        with ignore(psutil.Error):
            if child.environ().get("RANK") == str(RANK_TO_FREEZE):
                log.info(
                    f"\n>>> On purpose, the demo now freezes rank {RANK_TO_FREEZE} with SIGSTOP, after step {step}. "
                    f"rankwise will notice the hang in about {STALL_SECONDS} seconds."
                )
                child.suspend()
                return True
    return False
