"""Checks that a real recipe trains, resumes and exports. The later checks use the run of the first."""

import json
import shutil

import numpy as np
import torch

from rankwise.store.run import RunFolder
from tests.gpu_check.runner import Finding
from tests.tiny import metrics, state, write_corpus

STEPS, SAVED_STEP = 120, 60
SETTINGS = ["model.vocab=32768", "train.batch=96", f"train.steps={STEPS}", "optim.warmup=20", "log.every=10"]
SETTINGS += [f"checkpoint.every={SAVED_STEP}", f"eval.every={SAVED_STEP}", "eval.tokens=50000"]
SMALL_FOR_A_CPU = ["model.layers=2", "model.width=48", "model.hidden=96", "model.vocab=320", "data.seq_len=32"]
SMALL_FOR_A_CPU += ["train.batch=16", "eval.tokens=2000"]
# The text is random words. Knowing only how common each letter is gives a loss of 2.4, and perfect spelling gives 0.7.
LEARNED_LOSS = 1.0
RESUME_TOLERANCE = 0.02


def make_tokens(workspace, documents):
    """Write and tokenize some text, unless an earlier check of this part has."""
    tokens = workspace.folder / "tokens"
    if not tokens.exists():
        text = write_corpus(workspace.folder / "text.jsonl", documents)
        workspace.rankwise("tokenize", text, "--tokenizer", "bytes", "--val-fraction", 0.02, "--out", tokens)
    return tokens


def largest_difference(rows, expected_rows, key):
    """Return the largest relative difference of one metric between two curves. A skipped step makes it NaN."""
    assert [row["step"] for row in rows] == [row["step"] for row in expected_rows], "the runs logged different steps"
    found = np.array([row[key] for row in rows], float)
    expected = np.array([row[key] for row in expected_rows], float)
    with np.errstate(invalid="ignore", divide="ignore"):  # a rehearsal may give zeros
        return float(np.max(np.abs(found - expected) / expected))


def train(workspace, run, *extra):
    settings = [*SETTINGS, f"data.path={make_tokens(workspace, 10_000)}", f"train.device={workspace.machine.device}"]
    if not workspace.machine.gpus:
        settings += SMALL_FOR_A_CPU
    workspace.rankwise("train", "fineweb-135m", *settings, *extra, "--ranks", 1, "--out", run)


def repeat_second_half(workspace, run):
    shutil.rmtree(run / "checkpoints" / f"step-{STEPS}")
    workspace.rankwise("train", "--ranks", 1, "--out", run)
    start = RunFolder(run).history().last.start.step
    assert start == SAVED_STEP, f"the run resumed from step {start}"


def learns(workspace):
    run = workspace.folder / "run"
    train(workspace, run)
    ready, last = RunFolder(run).history().last.ready, metrics(run)[-1]
    mode = "compiled" if ready.compiled else "eager"
    tuned = ready.compiled and ready.dtype == "bfloat16"
    figure = f"loss {last['val_loss']:.2f}, {mode} {ready.dtype}, {last['mfu']:.0%} MFU"
    return Finding(figure, f"below {LEARNED_LOSS}, compiled bfloat16", tuned and last["val_loss"] < LEARNED_LOSS)


def resumes_closely(workspace):
    run = workspace.folder / "run"
    expected = metrics(run)
    repeat_second_half(workspace, run)
    difference = largest_difference(metrics(run), expected, "loss")
    return Finding(f"losses differ by {difference:.2%}", f"{RESUME_TOLERANCE:.0%}", difference <= RESUME_TOLERANCE)


def resumes_exactly(workspace):
    run = workspace.folder / "deterministic"
    train(workspace, run, "train.deterministic=true")
    expected = state(run, STEPS)
    repeat_second_half(workspace, run)
    found = state(run, STEPS)
    different = [name for name in expected if not torch.equal(found[name], expected[name])]
    return Finding(f"{len(different)} of {len(expected)} tensors differ", "0", not different)


def exports(workspace):
    from rankwise.model.export import RECEIPT, TOLERANCE

    model = workspace.folder / "model"
    workspace.rankwise("export", workspace.folder / "run", "--out", model)
    difference = json.loads((model / RECEIPT).read_text())["logit_difference"]
    return Finding(f"logits differ by {difference:.1e}", f"{TOLERANCE:.0e}", difference <= TOLERANCE)
