"""What to do after a failed attempt. The rules are the same on one machine and in a Slurm job."""

from dataclasses import dataclass, field
from typing import Literal

from rankwise.doctor.show import render
from rankwise.history import Event
from rankwise.verdict import Verdict

MOST_IDLE_ATTEMPTS = 3
PASSING = {"rank-stalled", "unknown", "port-in-use", "rendezvous-failed", "file-system-error"}
OF_THE_NODE = {"gpu-hardware", "node-failure", "infiniband-error"}
OF_GPU_MEMORY = {"cuda-oom", "cuda-fragmentation"}


@dataclass(frozen=True)
class Decision:
    action: Literal["restart", "requeue", "stop"]
    reason: str = ""  # a sentence for the log
    overrides: dict[str, int] = field(default_factory=dict)
    exclude: str | None = None


def for_training(verdict: Verdict, events: list[Event], *, can_move: bool) -> Decision:
    """`events` are those of attempts.jsonl since the user last started the run, up to this attempt's end."""
    idle, cause = _idle_attempts(events), verdict.cause
    if cause == "preempted":
        return _requeue(verdict)
    if cause in OF_GPU_MEMORY:
        return _use_less_gpu_memory(events)
    moving = can_move and (cause in OF_THE_NODE or cause == "time-limit")
    # Memory that ran out after a checkpoint leaks slowly enough for the run to get on.
    if not (moving or cause in PASSING or (cause == "host-oom" and not idle)):
        return Decision("stop")
    if idle >= MOST_IDLE_ATTEMPTS:
        return Decision("stop", f"{idle} attempts in a row ended without a new checkpoint, so there is no other.")
    return _requeue(verdict) if moving else Decision("restart", "Restarting from the last checkpoint.")


def for_command(verdict: Verdict, events: list[Event], most_attempts: int) -> Decision:
    """Somebody else's program may not resume, so it runs again only for what was not its fault, and not for ever."""
    if verdict.cause == "preempted":
        return _requeue(verdict)
    if verdict.cause not in (*OF_THE_NODE, "time-limit", "port-in-use"):
        return Decision("stop")
    if 1 + sum(event["event"] == "recovery" and event["cause"] != "preempted" for event in events) >= most_attempts:
        return Decision("stop", f"That was the last of {most_attempts} attempts; --attempts allows more.")
    return Decision("restart", "Restarting on another port.") if verdict.cause == "port-in-use" else _requeue(verdict)


def last_words(verdict: Verdict, reason: str, saved_steps: list[int]) -> str:
    closing = f"{reason} {f'The checkpoint of step {saved_steps[-1]} is safe.' if saved_steps else ''}"
    return f"{render(verdict)}\n{closing.strip()}".strip()


def _use_less_gpu_memory(events: list[Event]) -> Decision:
    """Halve the micro-batch. Once it is 1, stop keeping weights and gradients for the whole step."""
    start: Event = next((event for event in reversed(events) if "pass_size" in event), {})
    size, layout = start.get("pass_size", 1), start.get("layout", {})
    if size > 1:
        reason = f"Restarting with train.micro_batch={size // 2}; the batch stays the same."
        return Decision("restart", reason, {"train.micro_batch": size // 2})
    if layout.get("keep_weights") or layout.get("keep_gradients"):
        reason = "Restarting with train.keep_weights=false and train.keep_gradients=false, which need less memory."
        return Decision("restart", reason, {"train.keep_weights": False, "train.keep_gradients": False})
    return Decision("stop", "The micro-batch is 1 already.")


def _requeue(verdict: Verdict) -> Decision:
    host = verdict.host if verdict.cause in OF_THE_NODE else None
    return Decision("requeue", f"Going back to the queue{f', without {host}' if host else ''}.", exclude=host)


def _idle_attempts(events: list[Event]) -> int:
    """In a row, with this one. A smaller micro-batch is a fresh chance, and a preemption is not the run's failure."""
    idle, saved = 0, False
    for event in events:
        if event["event"] == "checkpoint":
            idle, saved = 0, True
        elif event["event"] == "recovery":
            excused = event["cause"] in (*OF_GPU_MEMORY, "preempted")
            idle, saved = idle + (not saved and not excused), False
    return idle + (not saved)
