"""Adds this version's queued and failed jobs under jobs/: python -m tests.released.record_jobs

It needs the test Slurm. Run it for a release that changes a job script or what a job leaves behind.
Never change an earlier version's folder.
"""

import json
import os
import re
import sys
import sysconfig
import tempfile
from contextlib import chdir, suppress
from pathlib import Path
from unittest import mock

import rankwise
from rankwise import api
from tests.released.packing import HOME, local_paths, pack
from tests.slurm import HOST, Cluster
from tests.slurm_versions import path_with
from tests.tiny import SETTINGS, WORDS, write_corpus

FIRST_JOB = 7000001  # far beyond the ids of any other test cluster

TRAINING = SETTINGS | {"model.width": 8, "model.hidden": 12, "model.tie_embeddings": True, "data.path": "tokens"}
TRAINING |= {"train.steps": 6, "checkpoint.keep": 1}
TOKENIZING = {"tokenizer": "bytes", "val_fraction": 0.1, "workers": 1}
FITTING = {"num_prompts": 6, "max_seq_len": 16, "skip_first": 2, "device": "cpu", "checkpoint_every": 2}

SITE = """\
partition = "gpu"
gpus_per_node = 2
gres = "gpu:a6000"
cpus_per_gpu = 1
max_time = "1:00:00"
rendezvous_host = "127.0.0.1"
"""
TASK = """\
task: pick
dataset_path: json
dataset_kwargs: {{data_files: {{test: words.jsonl}}, cache_dir: {home}/.cache}}
test_split: test
output_type: multiple_choice
doc_to_text: start
doc_to_choice: ends
doc_to_target: 0
metric_list: [{{metric: acc}}]
"""
BUGGY_PROGRAM = """\
import time, torch
for batch in torch.utils.data.DataLoader(range(60)):
    time.sleep(0.1)
raise ZeroDivisionError("planted")
"""
# Two faults, each run at the start of every Python process of a job.
OUT_OF_MEMORY = """\
import itertools, os
if "RANK" in os.environ:
    import torch
    calls, healthy = itertools.count(), torch.autograd.backward
    def backward(*args, **kwargs):
        if next(calls) == 5:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return healthy(*args, **kwargs)
    torch.autograd.backward = backward
"""
SIGNAL_WHILE_SAVING = """\
import itertools, os, signal, sys
saves = itertools.count(1)
def hook(event, args):
    if event == "os.rename" and str(args[1]).endswith({file!r}) and next(saves) == {save}:
        os.kill(os.getpid(), signal.{signal})
sys.addaudithook(hook)
"""


def write_inputs():
    write_corpus(Path("text.jsonl"), 12)
    os.utime("text.jsonl", (1.7e9, 1.7e9))  # a plan holds this time, and any file system can restore whole seconds
    Path("site.toml").write_text(SITE)
    Path("no-requeue.toml").write_text(SITE + "requeue = false\n")
    Path("pick.yaml").write_text(TASK.format(home=Path.cwd()))
    rows = [{"start": word, "ends": ["cat", "zq"]} for word in WORDS[:4]]
    Path("words.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    api.tokenize("text.jsonl", out="tokens", **TOKENIZING)
    api.train("tiny", TRAINING, out="model")


def planted(fault):
    folder = Path(tempfile.mkdtemp(prefix=".fault-", dir=Path.cwd()))
    (folder / "sitecustomize.py").write_text(fault)
    paths = [str(folder), *filter(None, [os.environ.get("PYTHONPATH")])]
    return mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(paths))


def smaller(constant, value):
    """No flag sets the size of a part or a shard, and at the real ones a second of either takes 100 MB of text."""
    return mock.patch(f"rankwise.tokenize.plan.{constant}", value)


def set_partition(cluster, state):
    cluster.run("scontrol", "update", "PartitionName=gpu", f"State={state}")


def drain(cluster):
    cluster.until(lambda: not cluster.run("squeue", "--noheader"), 500)


def fail_runs(cluster):
    """Training restarts with ever smaller micro-batches, and then gives up."""
    settings = TRAINING | {"train.micro_batch": 4, "checkpoint.every": 2}
    with planted(OUT_OF_MEMORY):
        with suppress(api.JobFailed):
            api.train("tiny", settings, out="failed/run")
        api.submit_training("tiny", settings, out="failed/run-on-slurm", queueing=api.Queueing("site.toml"))
    api.watch([sys.executable, "-c", BUGGY_PROGRAM], out="failed/watched")
    drain(cluster)


def fail_arrays(cluster):
    """Each fit's second shard saves two of its three prompts. Only a merge records an ending, and one of them runs."""
    queueing, options = api.Queueing("no-requeue.toml"), api.lens.Options(**FITTING, ranks=2)
    checkpoint = "shard-1/fit-checkpoint-fp32.pt"
    set_partition(cluster, "DOWN")
    with planted(SIGNAL_WHILE_SAVING.format(file=checkpoint, save=1, signal="SIGUSR1")):
        fit = api.lens.submit("model", "text.jsonl", "failed/lens-without-ending", options, queueing=queueing)
    with planted(SIGNAL_WHILE_SAVING.format(file=checkpoint, save=1, signal="SIGTERM")):
        api.lens.submit("model", "text.jsonl", "failed/lens-with-ending", options, queueing=queueing)
    killing = SIGNAL_WHILE_SAVING.format(file="receipt.json", save=3, signal="SIGKILL")
    with planted(killing), smaller("SHARD_TOKENS", 500):
        tokenizing = api.submit_tokenizing("text.jsonl", out="failed/tokens", queueing=queueing, **TOKENIZING)
    cluster.run("scancel", fit.job_ids[-1], tokenizing.job_id)
    set_partition(cluster, "UP")
    drain(cluster)


def queue_each_kind(cluster):
    """Returns Slurm's queue, in which nothing has started."""
    set_partition(cluster, "DOWN")
    queueing = api.Queueing("site.toml")
    watching = api.Watching(stall_after=400, memory_limit="64G", gpu_metrics_nodes="0")
    scored = TRAINING | {"eval.tasks": str(Path("pick.yaml").absolute())}
    api.submit_training("tiny", scored, out="queued/run", queueing=queueing, watching=watching)
    fixed = {key: value for key, value in TRAINING.items() if key != "optim.lr"} | {"optim.name": "adamw"}
    api.sweep("tiny", fixed, grid={"optim.lr": [1e-4, 1e-2]}, out="queued/sweep", queueing=queueing)
    program = ["sh", "-c", 'echo "$RANK of $WORLD_SIZE" >> places.txt']
    api.submit(program, out="queued/program", ranks=2, tasks="per-gpu", queueing=queueing, watching=watching)
    with smaller("PART_BYTES", 3000):
        api.submit_tokenizing("text.jsonl", out="queued/tokens", queueing=queueing, **TOKENIZING)
    api.lens.submit("model", "text.jsonl", "queued/lens", api.lens.Options(**FITTING), queueing=queueing)
    rows = [row.split("|") for row in cluster.run("squeue", "--noheader", "--format=%F|%o|%E").splitlines()]
    return [
        {"id": int(job), "script": os.path.relpath(script), "after": re.findall(r"afterany:\d+", dependency)}
        for job, script, dependency in sorted(rows)
    ]


def findings(folder):
    (status,), verdict = api.status(folder), api.doctor(folder)
    facts = {"state": status.state, "step": status.step, "attempts": status.attempts}
    return facts | {"cause": verdict.cause, "rank": verdict.rank}


def placeholders(home, cluster):
    from huggingface_hub.constants import HF_HUB_CACHE

    paths = local_paths(home) | {
        HF_HUB_CACHE: f"{HOME}/.cache/hub",
        sysconfig.get_path("stdlib"): "/opt/venv/lib",
        cluster.folder: "/var/slurm",
    }
    names = {re.escape(cluster.nodes[0].removesuffix("1")): "node", rf"\b{re.escape(HOST)}\b": "login1"}
    return {re.escape(str(path)): stand_in for path, stand_in in paths.items()} | names


def record(out):
    out.mkdir(parents=True)
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "HF_DATASETS_OFFLINE": "1"}
    with tempfile.TemporaryDirectory() as work, chdir(work), Cluster(f"FirstJobId={FIRST_JOB}") as cluster:
        os.environ |= cluster.env | {"PATH": path_with(cluster.version)}
        write_inputs()
        fail_runs(cluster)
        fail_arrays(cluster)
        queue = queue_each_kind(cluster)
        cluster.restart_controller()  # by the time of an upgrade, Slurm has forgotten the jobs that failed
        failed = {folder.name: findings(folder) for folder in sorted(Path("failed").iterdir())}
        Path("expected.json").write_text(json.dumps({"queue": queue, "failed": failed}, indent=1) + "\n")
        pack(Path.cwd(), out, placeholders(Path.cwd(), cluster))


if __name__ == "__main__":
    record(Path(__file__).resolve().with_name("jobs") / rankwise.__version__)
