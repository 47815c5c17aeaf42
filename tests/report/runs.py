"""Run folders of a size that no test could train: made-up numbers in the real formats."""

import math
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np
import orjson

from rankwise.config import Config
from rankwise.core import files
from rankwise.recipe import to_toml, validate
from rankwise.store.run import RunFolder
from rankwise.store.run_manifest import RunManifest

SUBMITTED_AT = 1_780_000_000  # all other times here are in seconds after this one
GIB = 2**30
TOKENS_PER_STEP = 256 * 2048
STEP_SECONDS = 0.6
START_SECONDS = 60
QUEUE_SECONDS = (3600, 7200)  # before each of the two attempts


@dataclass(frozen=True)
class FakeAttempt:
    first_step: int
    last_step: int
    ready: float

    def time_of(self, step):
        return self.ready + (step - self.first_step) * STEP_SECONDS

    @property
    def end(self):
        return self.time_of(self.last_step)


def note(run, event, at, **fields):
    """Record an event, `at` seconds after the submission."""
    time = datetime.fromtimestamp(SUBMITTED_AT + at, UTC).isoformat(timespec="seconds")
    files.append_jsonl(run.attempts_file, {"event": event, "time": time, **fields})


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


def short_run(path, loss, settings, **stored):
    """Write a short run on two GPUs that ends with this validation loss. `stored` changes its run.json."""
    config = validate({"data.path": "/tokens", "train.steps": 60} | settings)
    run = empty_run(path, **config.model_dump())
    fingerprints = {"id": str(path), "train_data": "train", "val_data": "val", "tokenizer": "bytes"}
    files.write_json(run.manifest_file, run.manifest().model_dump() | fingerprints | stored)
    note(run, "start", 0, step=0, layout={"ranks": 2})
    note(run, "end", 60, state="finished", step=config.steps)
    rows = []
    for step in (1, config.steps // 2, config.steps):
        losses = dict.fromkeys(("loss", "val_loss"), loss + 1 - step / config.steps)
        rows.append({"step": step, "tokens": step * config.tokens_per_step, "tokens_per_s": 1000, **losses})
    rows[-1]["val_loss"] = loss
    write_rows(run.metrics_file, rows)
    return run


def long_run(path, steps, ranks, *, reading_seconds=15, spike=None, slow=None, lr=1e-3, floor=2.6):
    """Write a run that waits an hour, is preempted after 40% of its steps, waits two hours, and finishes.

    The loss doubles at the step `spike`, and all other ranks wait for the rank `slow`.
    """
    run = empty_run(path, train={"steps": steps, "batch": 256}, data={"seq_len": 2048}, optim={"lr": lr})
    hosts = [f"gcn{rank // 4}" for rank in range(ranks)]
    first = FakeAttempt(0, steps * 2 // 5, ready=QUEUE_SECONDS[0] + START_SECONDS)
    second = FakeAttempt(first.last_step, steps, ready=first.end + QUEUE_SECONDS[1] + START_SECONDS)

    note(run, "submitted", 0, job_id="41", ranks=ranks, folder="elsewhere")
    _record_attempt(run, first, hosts, steps, "stopped")
    verdict = {"cause": "preempted", "summary": "Slurm preempted the job.", "fix": ""}
    note(run, "recovery", first.end, action="requeue", cause="preempted", verdict=verdict, message="Requeued.")
    _record_attempt(run, second, hosts, steps, "finished")

    random = np.random.default_rng(0)
    noise = random.normal(size=steps + 1).tolist()
    rows = []
    for attempt in (first, second):
        for step in range(attempt.first_step + 1, attempt.last_step + 1):
            row = _metrics_row(step, steps, lr, floor, noise[step], is_spike=step == spike)
            rows.append(row | {"time": round(SUBMITTED_AT + attempt.time_of(step), 3)})
    write_rows(run.metrics_file, rows)

    for rank, host in enumerate(hosts):
        readings = []
        for attempt in (first, second):
            ages = np.arange(0, attempt.end - attempt.ready, reading_seconds).tolist()
            for age, jitter in zip(ages, random.random(len(ages)).round(2).tolist(), strict=True):
                readings.append(_reading(SUBMITTED_AT + attempt.ready + age, age, host, rank == slow, jitter))
        write_rows(run.ranks / f"rank-{rank}.jsonl", readings)
    return run


def _record_attempt(run, attempt, hosts, steps, state):
    layout = {"ranks": len(hosts), "parallel": "hsdp"}
    note(run, "start", attempt.ready - START_SECONDS, step=attempt.first_step, job_id="41", layout=layout)
    note(run, "ready", attempt.ready, hosts=list(dict.fromkeys(hosts)), device="H100", dtype="bfloat16")
    every = steps // 20
    for step in range(attempt.first_step + every, attempt.last_step + 1, every):
        note(run, "checkpoint", attempt.time_of(step), step=step, seconds=3)
    note(run, "end", attempt.end, state=state, step=attempt.last_step)


def _metrics_row(step, steps, lr, floor, noise, is_spike):
    loss = floor + 8.4 * step**-0.35
    row = {
        "step": step,
        "loss": loss + 0.04 * noise,
        "lr": lr * min(step / (steps / 100), 0.55 + 0.45 * math.cos(math.pi * step / steps)),
        "grad_norm": (0.2 + 3 * step**-0.5) * math.exp(0.1 * noise),
        "tokens": step * TOKENS_PER_STEP,
        "tokens_per_s": round(TOKENS_PER_STEP / STEP_SECONDS, 1),
        "mfu": 0.42,
    }
    if is_spike:
        row["loss"] *= 2
        row["grad_norm"] *= 30
    if step % (steps // 20) == 0:
        row["val_loss"] = loss + 0.03
    return row


def _reading(time, age, host, is_slow, jitter):
    gpu = {
        "uuid": "GPU-2b9c0f6e-7a41-5d38-c0de-3f5a9e1b7c24",
        "utilisation": int(92 + 8 * jitter),
        "memory": 61 * GIB,
        "memory_total": 94 * GIB,
        "power": round(610 + 40 * jitter, 1),
        "temperature": int(64 + 6 * jitter),
        "throttled": [],
        "ecc_corrected": 0,
        "ecc_uncorrected": 0,
    }
    waiting = 0.04 * jitter
    if is_slow:
        gpu |= {"power": 430, "temperature": 88, "throttled": ["thermal"]}
    else:
        waiting += 0.3
    return {
        "time": round(time, 1),
        "host": host,
        "collectives": int(age * 50),
        "batches": 0,
        "waiting": round(waiting, 2),
        "loading": 0.0,
        "cpu": round(1 + jitter / 10, 2),
        "memory": int(6 * GIB + age * 9000),
        "worker_memory": 0,
        "workers": 0,
        "files": 112,
        "job_memory": int(24 * GIB + age * 36000),
        "memory_limit": 64 * GIB,
        "shm": 2**26,
        "gpu": gpu,
    }
