"""`rankwise report` on a run of 440,000 logged steps and 256 ranks: python -m benchmarks.report"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.report.runs import long_run

STEPS, RANKS = 440_000, 256
# The least that a plotting script of one's own would do.
READ_METRICS = "import json, sys; [json.loads(line) for line in open(sys.argv[1])]"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        run = long_run(Path(folder, "run"), STEPS, RANKS, spike=300_001, slow=201)
        commands = [["-m", "rankwise", "report", run.path], ["-c", READ_METRICS, run.metrics_file]]
        seconds: list[list[float]] = [[], []]
        for taken, words in [*zip(seconds, commands, strict=True)] * 5:
            started = time.perf_counter()
            subprocess.run([sys.executable, *words], check=True, stdout=subprocess.DEVNULL)
            taken.append(time.perf_counter() - started)
        ours, theirs = map(statistics.median, seconds)
        page, read = (run.path / "report.html").stat().st_size, sum(f.stat().st_size for f in run.path.rglob("*.jsonl"))
    print(f"{read / 1e9:.1f} GB to {page / 1e6:.2f} MB in {ours:.1f} s; json {theirs:.1f} s: {ours / theirs:.1f}x")


if __name__ == "__main__":
    main()
