"""What to do after a failed attempt. The rules are the same for local jobs and for Slurm jobs.

Each cause's row in doctor/causes/ says what may help. This module adds the limits.
"""

from dataclasses import dataclass, field

from rankwise.doctor.causes import CAUSES, Recovery
from rankwise.doctor.render import render
from rankwise.store.events import Action, CheckpointEvent, EndEvent, Event, RecoveryEvent, StartEvent
from rankwise.verdict import Verdict

MAX_ATTEMPTS_WITHOUT_PROGRESS = 3
IN_PLACE = (Recovery.RESTART, Recovery.RESTART_ON_NEW_PORT)
THROUGH_QUEUE = (Recovery.REQUEUE, Recovery.EXCLUDE_NODE)
NOT_COUNTED = (Recovery.ALWAYS_REQUEUE, Recovery.USE_LESS_GPU_MEMORY)

Overrides = dict[str, int]


@dataclass(frozen=True)
class Decision:
    action: Action
    reason: str = ""  # a sentence for the log
    overrides: Overrides = field(default_factory=dict)  # settings for the next attempt
    exclude: str | None = None  # a node to avoid

    @property
    def excluded_nodes(self) -> list[str]:
        return [self.exclude] if self.exclude else []


GIVE_UP = Decision(Action.STOP)


def for_own_job(verdict: Verdict, events: list[Event], *, can_requeue: bool) -> Decision:
    """Decide for work of rankwise's own, which always resumes from what it has saved.

    `events` are those since the user last started the job, up to the end of this attempt.
    """
    recovery = CAUSES[verdict.cause].recovery
    if recovery is Recovery.ALWAYS_REQUEUE:
        return _requeue(verdict)
    if events and isinstance(events[-1], EndEvent) and events[-1].final:
        return GIVE_UP
    if recovery is Recovery.USE_LESS_GPU_MEMORY:
        return _use_less_gpu_memory(events)

    without_progress = _count_attempts_without_progress(events)
    if recovery in THROUGH_QUEUE and can_requeue:
        decision = _requeue(verdict)
    elif recovery in IN_PLACE or (recovery is Recovery.RESTART_AFTER_PROGRESS and without_progress == 0):
        decision = Decision(Action.RESTART, "Restarting from the last checkpoint.")
    else:
        return GIVE_UP
    if without_progress >= MAX_ATTEMPTS_WITHOUT_PROGRESS:
        return Decision(Action.STOP, f"Giving up: {without_progress} attempts in a row saved no checkpoint.")
    return decision


def for_third_party_job(verdict: Verdict, events: list[Event], max_attempts: int) -> Decision:
    """Decide for a program that may not resume. It runs again only after a failure that was not its own fault."""
    recovery = CAUSES[verdict.cause].recovery
    if recovery is Recovery.ALWAYS_REQUEUE:
        return _requeue(verdict)
    if recovery in THROUGH_QUEUE:
        decision = _requeue(verdict)
    elif recovery is Recovery.RESTART_ON_NEW_PORT:
        decision = Decision(Action.RESTART, "Restarting on another port.")
    else:
        return GIVE_UP
    recoveries = [CAUSES[event.cause].recovery for event in events if isinstance(event, RecoveryEvent)]
    earlier_attempts = len(recoveries) - recoveries.count(Recovery.ALWAYS_REQUEUE)
    if earlier_attempts + 1 >= max_attempts:
        return Decision(Action.STOP, f"That was the last of {max_attempts} attempts; --attempts allows more.")
    return decision


def to_event(verdict: Verdict, decision: Decision, successor: str | None = None) -> RecoveryEvent:
    """Build the record of a decision."""
    return RecoveryEvent(
        cause=verdict.cause, action=decision.action, message=decision.reason, verdict=verdict, successor=successor
    )


def failure_message(verdict: Verdict, reason: str, saved_steps: list[int]) -> str:
    """Write the last message of a job that gives up."""
    closing = reason
    if saved_steps:
        closing += f" The checkpoint of step {saved_steps[-1]} is safe."
    return f"{render(verdict)}\n{closing.strip()}".strip()


def _use_less_gpu_memory(events: list[Event]) -> Decision:
    """Halve the micro-batch. Once it is 1, stop keeping weights and gradients for the whole step."""
    starts = [event for event in events if isinstance(event, StartEvent) and event.pass_size]
    if not starts:  # only training has a micro-batch
        return GIVE_UP
    smaller = (starts[-1].pass_size or 1) // 2
    if smaller:
        reason = f"Restarting with train.micro_batch={smaller}; the batch stays the same."
        return Decision(Action.RESTART, reason, {"train.micro_batch": smaller})
    layout = starts[-1].layout or {}
    if layout.get("keep_weights") or layout.get("keep_gradients"):
        reason = "Restarting with train.keep_weights=false and train.keep_gradients=false, which need less memory."
        return Decision(Action.RESTART, reason, {"train.keep_weights": False, "train.keep_gradients": False})
    return Decision(Action.STOP, "The micro-batch is 1 already.")


def _requeue(verdict: Verdict) -> Decision:
    if CAUSES[verdict.cause].recovery is Recovery.EXCLUDE_NODE and verdict.host:
        return Decision(Action.REQUEUE, f"Going back to the queue, without {verdict.host}.", exclude=verdict.host)
    return Decision(Action.REQUEUE, "Going back to the queue.")


def _count_attempts_without_progress(events: list[Event]) -> int:
    """Count the consecutive attempts, up to this one, that saved no checkpoint.

    Preemptions do not count, and neither do restarts with a smaller micro-batch.
    """
    count = 0
    has_saved = False
    for event in events:
        if isinstance(event, CheckpointEvent):
            count = 0
            has_saved = True
        elif isinstance(event, RecoveryEvent):
            if not has_saved and CAUSES[event.cause].recovery not in NOT_COUNTED:
                count += 1
            has_saved = False
    return count if has_saved else count + 1
