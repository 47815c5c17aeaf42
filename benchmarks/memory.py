"""Whether host memory stays flat over a long run, and with a token file ten times larger.

A small model reads many long sequences, with frequent validation and saves, so that a leak in any of them would show.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from rankwise.store.run import RunFolder

BLOCK = 10_000_000
SETTINGS = ["model.layers=1", "model.width=32", "model.vocab=257", "data.seq_len=128", "train.batch=8"]
SETTINGS += ["checkpoint.every=50", "eval.every=50", "eval.tokens=2048", "train.device=cpu", "--ranks=2"]


def measure(folder: Path, tokens: int, steps: int) -> list[float]:
    """The largest resident memory of all the job's processes together, in MiB, in each quarter of the run."""
    block = np.random.default_rng(0).integers(257, size=BLOCK, dtype=np.uint16)
    data, run = folder / "tokens.bin", RunFolder(folder / f"run-{tokens}")
    block[:100_000].tofile(val := folder / "val.bin")
    with data.open("wb") as file:
        for _ in range(tokens // BLOCK):
            block.tofile(file)
    words = [*SETTINGS, f"data.path={data}", f"data.val={val}", f"train.steps={steps}", "--out", run.path]
    job = subprocess.Popen([sys.executable, "-m", "rankwise", "train", *words], stdout=sys.stderr)
    launcher, peaks = psutil.Process(job.pid), [0.0] * 4
    while job.poll() is None:
        time.sleep(0.5)
        with suppress(psutil.NoSuchProcess):
            if rows := run.metrics():
                quarter = (rows[-1]["step"] - 1) * 4 // steps
                used = sum(process.memory_info().rss for process in [launcher, *launcher.children()])
                peaks[quarter] = max(peaks[quarter], used / 2**20)
    if job.returncode:
        sys.exit("The run failed.")
    return peaks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        rows = {tokens: measure(Path(scratch), tokens, args.steps) for tokens in (10 * BLOCK, 100 * BLOCK)}
    print("| Token file | First quarter, MiB | Second | Third | Last |\n|---|---|---|---|---|")
    for tokens, peaks in rows.items():
        print(f"| {tokens * 2 / 1e9:g} GB | " + " | ".join(f"{peak:.0f}" for peak in peaks) + " |")


if __name__ == "__main__":
    main()
