"""The tasks of a planned fit: a shard, and the merge of all shards."""

import sys

from rankwise.core import lock
from rankwise.core.device import tune_allocators
from rankwise.jobs.task import Task
from rankwise.lens import results, shard
from rankwise.lens.folder import FitFolder
from rankwise.lens.source import ModelSource


def run_task(task: Task) -> None:
    folder = FitFolder(task.job_path)
    if task.index is None:
        with lock.claim(folder.path):
            print(results.finish(folder, folder.plan()).summary())
        return
    tune_allocators()
    plan = folder.plan()
    own = folder.shard(task.index)
    sharers = 1 if folder.submitted_jobs() else len(plan.shards)  # local shards share one machine's memory
    with lock.claim(own.path):
        source = ModelSource(plan.model, plan.tokenizer, trust_code=plan.trust_code)
        shard.work(task, plan, source, folder, own, sharers)


if __name__ == "__main__":  # sbatch scripts of version 0.1.0 run: -m rankwise.lens.worker array|merge PATH
    from rankwise.jobs.old_scripts import run_old_task

    sys.exit(run_old_task(sys.argv[2], is_merge=sys.argv[1] == "merge"))
