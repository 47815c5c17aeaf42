"""Adds this version's folder here, for later versions to be tested on: python -m tests.released.record

Run it for a release that changes a format or adds to the interface. Never change an earlier version's folder.
"""

import json
import re
import shutil
import socket
import tempfile
from contextlib import chdir
from pathlib import Path

from rankwise import __version__, api
from tests.released.interface import describe
from tests.released.packing import renew_checksums
from tests.tiny import SETTINGS, metrics, write_corpus

SMALL = {"model.width": 8, "model.hidden": 12, "model.tie_embeddings": True, "checkpoint.keep": 1, "log.every": 10}
SMALL |= {"data.path": "tokens", "optim.schedule": "constant", "train.steps": 200, "eval.every": 100}
LENS = {"num_prompts": 3, "max_seq_len": 16, "skip_first": 2, "device": "cpu"}
PROMPT = "the cat"


def readings(folder):
    lens = api.lens.load(folder / "lens", folder / "run", device="cpu")
    return {
        "sample": api.generate(folder / "run", PROMPT, temperature=0, max_tokens=8, device="cpu"),
        "lens": api.lens.apply(lens, PROMPT, positions=[-1]).logits[0, 0, 97:105].tolist(),
    }


def record(out):
    with tempfile.TemporaryDirectory() as work, chdir(work):
        api.tokenize(write_corpus(Path("text.jsonl"), 12), tokenizer="bytes", out="tokens", val_fraction=0.1)
        api.train("tiny", SETTINGS | SMALL, out="run", ranks=2)
        api.lens.fit("run", "text.jsonl", "lens", api.lens.Options(**LENS))
        grid = {"optim.lr": [1e-4, 1e-2]}
        fixed = {key: value for key, value in (SETTINGS | SMALL).items() if key not in grid}
        api.sweep("tiny", fixed | {"train.steps": 10, "optim.name": "adamw"}, grid=grid, out="sweep")
        shutil.copytree(work, out, ignore=shutil.ignore_patterns(".l*"))
        expected = readings(Path(work))
        api.train(None, {"train.steps": 210}, out="run")
        expected["continued"] = metrics(Path("run"))[-1]["loss"]
    (out / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    (out / "interface.txt").write_text("".join(f"{line}\n" for line in sorted(set(describe()))))
    for path in out.rglob("*"):
        if path.suffix in (".json", ".jsonl", ".toml", ".log"):
            text = path.read_text().replace(work, "/home/student")
            path.write_text(re.sub(f'"{re.escape(socket.gethostname())}"', '"node1"', text))
    renew_checksums(out)


if __name__ == "__main__":
    record(Path(__file__).resolve().with_name(__version__))
