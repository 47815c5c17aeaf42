"""A corpus and a model small enough for a step to take milliseconds, and ways to run and inspect real jobs."""

import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from safetensors.torch import load_file

from rankwise.store.run import RunFolder

# Sizes that divide by neither 3 nor 4 ranks, so that shards are uneven.
SETTINGS = {
    "model.layers": 2,
    "model.width": 20,
    "model.heads": 2,
    "model.kv_heads": 1,
    "model.hidden": 50,
    "model.tie_embeddings": False,
    "data.seq_len": 16,
    "train.batch": 7,
    "train.steps": 40,
    "train.device": "cpu",
    "optim.lr": 0.01,
    "optim.muon_lr": 0.002,  # at the usual rate, batches this small amplify rounding a thousandfold in 40 steps
    "optim.warmup": 4,
    "optim.z_loss": 1e-4,
    "checkpoint.every": 10,
    "eval.every": 20,
    "eval.tokens": 300,
    "log.every": 1,
}
WORDS = ["the", "cat", "sat", "on", "a", "mat", "and", "dog", "ran", "to", "its", "home", "naïve"]
REPOSITORY = Path(__file__).parent.parent


def write_corpus(path, documents=60, seed=0):
    choose = random.Random(seed)
    return write_jsonl(path, [" ".join(choose.choices(WORDS, k=choose.randint(40, 120))) for _ in range(documents)])


def write_jsonl(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def train_words(tokens, out, *extra):
    """The arguments of `rankwise train`; later settings win."""
    return [
        "train",
        "tiny",
        *(f"{key}={value}" for key, value in SETTINGS.items()),
        f"data.path={tokens}",
        "--out",
        out,
        *extra,
    ]


def sweep_words(tokens, out, *extra):
    """Later settings win."""
    _, recipe, *settings, _, _ = train_words(tokens, out)
    keys = {str(word).partition("=")[0] for word in extra}
    return ["sweep", recipe, *(word for word in settings if word.partition("=")[0] not in keys), "--out", out, *extra]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(ranks, *program):
    options = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [sys.executable, "-m", "torch.distributed.run", *options, *program]


class Command:
    """`rankwise WORDS` in a process and session of its own."""

    def __init__(self, *words, program=(sys.executable, "-m", "rankwise"), env=None, **options):
        self._out, self._err = (tempfile.TemporaryFile("a+") for _ in range(2))  # noqa: SIM115
        self.process = subprocess.Popen(
            [str(word) for word in (*program, *words)],
            **{"stdout": self._out, "stderr": self._err, "cwd": REPOSITORY} | options,
            env=os.environ | {"OMP_NUM_THREADS": "1"} | (env or {}),
            start_new_session=True,
        )

    @property
    def out(self):
        self._out.seek(0)
        return self._out.read()

    @property
    def err(self):
        self._err.seek(0)
        return self._err.read()

    def children(self):
        return psutil.Process(self.process.pid).children()

    def ranks(self):
        return sorted(self.children(), key=lambda child: int(child.environ()["RANK"]))

    def until(self, condition, seconds=300, pause=0.02):
        deadline = time.monotonic() + seconds
        while not condition():
            assert self.process.poll() is None, f"it ended first:\n{self.err}"
            assert time.monotonic() < deadline, f"timed out:\n{self.err}"
            time.sleep(pause)
        return self

    def finish(self, status=0):
        assert self.process.wait(500) == status, self.err
        return self

    def kill(self):
        if self.process.poll() is None:
            for process in [*psutil.Process(self.process.pid).children(recursive=True), self.process]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self.process.wait()


def rankwise(*words, status=0, **options):
    command = Command(*words, **options)
    try:
        return command.finish(status)
    finally:
        command.kill()


def metrics(run):
    return RunFolder(run).metrics()


def last_step(run):
    return max((row["step"] for row in metrics(run)), default=0)


def curve(run):
    """The metrics that do not depend on the clock."""
    keys = ("step", "loss", "lr", "grad_norm", "tokens", "val_loss")
    return [{key: row[key] for key in keys if key in row} for row in metrics(run)]


def saved_steps(run):
    return RunFolder(run).checkpoints.steps()


def state(run, step=None):
    """Every tensor of a checkpoint, put together as docs/formats.md describes and without the product's reader."""
    folder = run / "checkpoints" / f"step-{step or saved_steps(run)[-1]}"
    manifest = json.loads((folder / "manifest.json").read_text())
    parts = {name: load_file(folder / name) for name in manifest["files"]}
    return {
        name: torch.cat([parts[file][name] for file, _, _ in sorted(pieces, key=lambda piece: piece[1])])
        for name, pieces in manifest["tensors"].items()
    }


def assert_identical(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
