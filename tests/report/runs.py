"""Run folders of a size that no test could train: made-up numbers in the real formats."""

import math
from datetime import UTC, datetime

import numpy as np
import orjson

from rankwise.config import Config
from rankwise.core import files
from rankwise.recipe import to_toml
from rankwise.store.run import RunFolder
from rankwise.store.run_manifest import RunManifest

BEGAN = 1_780_000_000
GIB = 2**30
STEP_TOKENS = 256 * 2048


def note(run, event, at, **facts):
    time = datetime.fromtimestamp(BEGAN + at, UTC).isoformat(timespec="seconds")
    files.append_jsonl(run.attempts_file, {"event": event, "time": time, **facts})


def write_rows(path, rows):
    with path.open("wb") as file:
        file.writelines(orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE) for row in rows)


def empty_run(path, **sections):
    run = RunFolder(path)
    run.logs.mkdir(parents=True)
    run.ranks.mkdir()
    config = Config.model_validate(sections)
    manifest = RunManifest(
        id="made-up", config=config, first_steps=config.steps, train_data="", val_data=None, tokenizer=None, eos=None
    )
    files.write_json(run.manifest_file, manifest.model_dump())
    run.config_file.write_text(to_toml(config))
    return run


def long_run(path, steps, ranks, *, step_seconds=0.6, reading_seconds=15, spike=None, slow=None, lr=1e-3, floor=2.6):
    """It waits an hour, is preempted after 40% of its steps, waits two hours, and finishes.

    The loss doubles at the one step `spike`, and the others wait for rank `slow`.
    """
    run = empty_run(path, train={"steps": steps, "batch": 256}, data={"seq_len": 2048}, optim={"lr": lr})
    cut, hosts = steps * 2 // 5, [f"gcn{rank // 4}" for rank in range(ranks)]
    ready = {0: 3660, cut: 3660 + cut * step_seconds + 7260}
    spans = []
    note(run, "submitted", 0, job_id="41", ranks=ranks, folder="elsewhere")
    for first, last in ((0, cut), (cut, steps)):
        end = ready[first] + (last - first) * step_seconds
        note(run, "start", ready[first] - 60, step=first, job_id="41", layout={"ranks": ranks, "parallel": "hsdp"})
        note(run, "ready", ready[first], hosts=list(dict.fromkeys(hosts)), device="H100", dtype="bfloat16")
        for step in range(first + steps // 20, last + 1, steps // 20):
            note(run, "checkpoint", ready[first] + (step - first) * step_seconds, step=step, seconds=3)
        note(run, "end", end, state="finished" if first else "stopped", step=last)
        verdict = {"cause": "preempted", "summary": "Slurm preempted the job.", "fix": ""}
        action = {"action": "stop", "cause": None} if first else {"action": "requeue", "cause": "preempted"}
        if not first:
            note(run, "recovery", end, **action, verdict=verdict, message="Going back to the queue.")
        spans.append((ready[first], end))

    random = np.random.default_rng(0)
    noise = random.normal(size=steps + 1).tolist()

    def row(step):
        loss, first = floor + 8.4 * step**-0.35, cut * (step > cut)
        return {
            "step": step,
            "loss": (loss + 0.04 * noise[step]) * (2 if step == spike else 1),
            "lr": lr * min(step / (steps / 100), 0.55 + 0.45 * math.cos(math.pi * step / steps)),
            "grad_norm": (0.2 + 3 * step**-0.5) * math.exp(0.1 * noise[step]) * (30 if step == spike else 1),
            "tokens": step * STEP_TOKENS,
            "tokens_per_s": round(STEP_TOKENS / step_seconds, 1),
            "mfu": 0.42,
            "time": round(BEGAN + ready[first] + (step - first) * step_seconds, 3),
        } | ({"val_loss": loss + 0.03} if step % (steps // 20) == 0 else {})

    write_rows(run.metrics_file, map(row, range(1, steps + 1)))
    times = [(BEGAN + at, at - start) for start, end in spans for at in np.arange(start, end, reading_seconds).tolist()]
    for rank, host in enumerate(hosts):
        jitter = random.random(len(times)).round(2).tolist()
        readings = (_reading(*at, host, rank == slow, each) for at, each in zip(times, jitter, strict=True))
        write_rows(run.ranks / f"rank-{rank}.jsonl", readings)
    return run


def _reading(time, age, host, is_slow, jitter):
    gpu = {"uuid": "GPU-2b9c0f6e-7a41-5d38-c0de-3f5a9e1b7c24", "utilisation": int(92 + 8 * jitter)}
    gpu |= {"memory": 61 * GIB, "memory_total": 94 * GIB, "power": round(430 if is_slow else 610 + 40 * jitter, 1)}
    gpu |= {"temperature": int(88 if is_slow else 64 + 6 * jitter), "throttled": ["thermal"] * is_slow}
    return {
        "time": round(time, 1),
        "host": host,
        "collectives": int(age * 50),
        "batches": 0,
        "waiting": round(0.04 * jitter + (0 if is_slow else 0.3), 2),
        "loading": 0.0,
        "cpu": round(1 + jitter / 10, 2),
        "memory": int(6 * GIB + age * 9000),
        "worker_memory": 0,
        "workers": 0,
        "files": 112,
        "job_memory": int(24 * GIB + age * 36000),
        "memory_limit": 64 * GIB,
        "shm": 2**26,
        "gpu": gpu | {"ecc_corrected": 0, "ecc_uncorrected": 0},
    }
