"""From text to a report in two minutes on a CPU, with no download, through a failure made on purpose."""

import json
import threading
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import psutil

from rankwise import api
from rankwise.cli.generate import show
from rankwise.core import files
from rankwise.core.console import log
from rankwise.doctor.render import render
from rankwise.errors import ignore
from rankwise.store.run import RunFolder

PROMPT = "The function "
LENS_PROMPT = "The value of an expressi"
VICTIM, FATAL_STEP = 1, 130  # a while after the first checkpoint, so that some work is lost


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--out", default="rankwise-demo", metavar="DIR", help="where all goes (default: rankwise-demo)")


def run(args: Namespace) -> None:
    from rankwise.report.terminal import runs_text

    out = files.user_path(args.out)
    text, tokens, run = out / "python-help.jsonl", out / "tokens", RunFolder(out / "run")

    log.info("1. Tokenizing Python's built-in help, as bytes.")
    _write_text(text)
    api.tokenize(text, tokenizer="bytes", out=tokens, val_fraction=0.05)

    log.info(f"\n2. Training the tiny recipe on 2 CPU ranks. Near step {FATAL_STEP}, the demo will kill one of them.")
    with _killing_a_rank(run):
        outcome = api.train("tiny", {"data.path": tokens, "train.device": "cpu"}, out=run.path, ranks=2)
    if outcome.state == "stopped":
        print(f"Stopped at step {outcome.step}. The same command goes on.")
        return

    log.info("\n3. The diagnosis, made without knowing who sent the signal, and the recovery.")
    attempts = run.history().attempts
    for failed, following in pairwise(attempts):
        if failed.verdict:
            step = following.start.step if following.start else 0
            show(f"{render(failed.verdict)}\nRecovery: the next attempt resumed from step {step}.\n")
    show(runs_text(api.status(run.path)))

    log.info("\n4. Sampling.")
    show(f"Sample: {PROMPT}{api.generate(run.path, PROMPT, max_tokens=240, temperature=0.6)}")

    log.info("\n5. Fitting a Jacobian lens, which reads what each layer is disposed to say next.")
    options = api.lens.Options(num_prompts=16, max_seq_len=64, device="cpu")
    lens = api.lens.load(api.lens.fit(run.path, text, out / "lens", options).path, run.path, device="cpu")
    grid = api.lens.show(lens, LENS_PROMPT, html=out / "lens.html")
    leanings = ", ".join(f"layer {layer} to {said[-1]!r}" for layer, said in grid.layers.items())
    show(f"After {LENS_PROMPT!r} they lean: {leanings}. The model says {grid.output[-1]!r}.")

    log.info("\n6. Writing the report.")
    show(f"Open {api.report(run.path, out=out / 'report.html')} and {out / 'lens.html'} in a browser.")


def _write_text(path: Path) -> None:
    from pydoc_data.topics import topics

    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write_atomic(path, "".join(json.dumps({"text": topics[name]}) + "\n" for name in sorted(topics)))


@contextmanager
def _killing_a_rank(run: RunFolder) -> Iterator[None]:
    """Once in the run's life, however often the demo is started."""
    done = threading.Event()

    def lurk() -> None:
        while not done.wait(0.1):
            rows = files.tail_jsonl(run.metrics_file, 2**10)
            if rows and rows[-1]["step"] >= FATAL_STEP and run.checkpoints.steps() and _kill(rows[-1]["step"]):
                return

    if not any(attempt.verdict for attempt in run.history().attempts):
        threading.Thread(target=lurk, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _kill(step: int) -> bool:
    for child in psutil.Process().children():
        with ignore(psutil.Error):
            if child.environ().get("RANK") == str(VICTIM):
                log.info(f"\n>>> On purpose, the demo now kills rank {VICTIM} with SIGKILL, after step {step}.")
                child.kill()
                return True
    return False
