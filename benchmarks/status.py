"""`rankwise status` on 100 long runs that are all queued in a real Slurm: python -m benchmarks.status"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

from rankwise.core import files
from rankwise.store.events import CheckpointEvent, StartEvent
from rankwise.store.run import RunFolder
from tests.slurm import Cluster

RUNS, ROWS, CHECKPOINTS = 100, 4400, 88  # the length of fineweb-135m


def make_run(run: RunFolder, job_id: str) -> None:
    run.path.mkdir()
    run.manifest_file.write_text("{}")
    run.config_file.write_text(f"[train]\nsteps = {ROWS * 200}\n")
    files.append_jsonl(run.metrics_file, {"step": 100, "loss": 3.1, "tokens": 614400, "tokens_per_s": 5e4})
    run.metrics_file.write_bytes(run.metrics_file.read_bytes() * ROWS)
    run.record(StartEvent(step=0))
    for step in range(CHECKPOINTS):
        run.record(CheckpointEvent(step=step, seconds=3.2))
    run.record_submission(job_id, ranks=1)


def main() -> None:
    with Cluster() as cluster, tempfile.TemporaryDirectory() as folder:
        for number in range(RUNS):
            make_run(RunFolder(Path(folder, f"run-{number}")), cluster.submit("true", "--hold"))
        commands = {"rankwise status": [sys.executable, "-m", "rankwise", "status", folder], "squeue": ["squeue"]}
        seconds: dict[str, list[float]] = {name: [] for name in commands}
        for name, command in [*commands.items()] * 15:
            started = time.perf_counter()
            lines = cluster.run(*command).splitlines()
            seconds[name].append(time.perf_counter() - started)
            assert len(lines) == RUNS + 1
    ours, theirs = map(statistics.median, seconds.values())
    print(f"rankwise status {ours:.2f} s, squeue {theirs:.3f} s: {ours / theirs:.0f}x")


if __name__ == "__main__":
    main()
