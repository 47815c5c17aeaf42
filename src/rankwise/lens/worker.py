"""The processes of a planned fit: a shard under the launcher, a shard in a Slurm array, and the array's merge."""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

from rankwise import device, lock, slurm
from rankwise.console import Progress, log
from rankwise.errors import JobFailed
from rankwise.exits import reporting
from rankwise.lens import results, shard
from rankwise.lens.folder import Folder
from rankwise.lens.source import Source

WORKER = "rankwise.lens.worker"
PROGRESS = "done: "  # begins a line to the launcher


def run_shard(folder: Folder, number: int, *, in_array: bool) -> None:
    if not in_array:  # fails if the launcher has died meanwhile, whose successor will want this shard's lock
        os.write(1, f"{PROGRESS}0\n".encode())
    device.tune_allocators()
    plan, own = folder.plan(), folder.shard(number)
    begun: set[int] = set()
    total = len(plan.shards[number])
    with shard.stop_signals() as signals, lock.claim(own.path), Progress(total) as progress:

        def report(done: float) -> None:
            begun.add(int(done))
            if in_array:
                progress.update(int(done), f"{done:,.1f} of {total:,} prompts")
            else:
                try:
                    os.write(1, f"{PROGRESS}{done}\n".encode())
                except BrokenPipeError:  # the launcher has died
                    signals.append(signal.SIGHUP)
            if signals:
                raise shard.Stop

        with suppress(shard.Stop):
            sharers = 1 if in_array else len(plan.shards)
            shard.work(plan, Source(plan.model, plan.tokenizer), number, folder, own, report, sharers)
            return
    # The job script asks for SIGUSR1 before the time limit. A job too short for one prompt would go round for ever.
    if in_array and signals[0] == signal.SIGUSR1 and len(begun) > 1:
        log.info("The time limit is near. The finished prompts are saved, and the shard goes back to the queue.")
        with suppress(slurm.Refused):
            slurm.requeue(slurm.own_job_id() or "")
    cause = "the time limit" if in_array and signals[0] == signal.SIGUSR1 else signal.Signals(signals[0]).name
    raise JobFailed(f"Stopped by {cause}.")


def run_merge(folder: Folder) -> None:
    with lock.claim(folder.path):
        print(results.finish(folder, folder.plan(), {}).summary())


def main(role: str, path: str, number: str = "") -> None:
    if role == "merge":
        run_merge(Folder(Path(path)))
    else:
        run_shard(Folder(Path(path)), int(number or os.environ["SLURM_ARRAY_TASK_ID"]), in_array=role == "array")


if __name__ == "__main__":
    sys.exit(reporting(lambda: main(*sys.argv[1:])))
