"""The rules for a job that Slurm or a person stopped. If the job had hung before that, the stop is not the cause."""

import re
from itertools import pairwise

from rankwise.doctor.logs.attempt import TEARDOWN_SECONDS, LogAttempt
from rankwise.doctor.logs.kinds import SCHEDULED_STOPS, SIGNALS, STOPS, SYMPTOMS
from rankwise.doctor.logs.parse import LogLine, seconds_between
from rankwise.doctor.logs.progress import UNTIMED_SILENCE_SECONDS, max_normal_silence
from rankwise.doctor.logs.rules.finding import Finding, format_silence
from rankwise.doctor.logs.rules.uneven import find_uneven_batches
from rankwise.doctor.logs.signs import Sign
from rankwise.verdict import CauseId

CONNECTING = re.compile(r"(?i)MEMBER: |NCCL INFO|init_process_group|process group|rendezvous|distributed|\[c10d\]")
WAITING_FOR_STEP = re.compile(r"step creation (temporarily|still) disabled")
# The signs of a stop, from the most to the least informative. A line that names a cause is better than all of them.
STOP_SIGNS = (Sign.INTERRUPT, Sign.TIME_WARNING, Sign.REQUEUE, Sign.SIGTERM)
# The other ranks print these when the signal has ended one rank.
EFFECTS_OF_SIGNAL = (Sign.LOST_PEER, Sign.LOST_WORKER, Sign.NCCL_ERROR)
MAX_SIGNAL_LEAD_SECONDS = 2  # the signal reaches the ranks a moment before Slurm's line reaches the log
MAX_BAR_LAG_SECONDS = 5  # between the progress bars of different ranks


def hung_before_stop(attempt: LogAttempt) -> Finding | None:
    """Find that the job had been silent for too long when it was stopped."""
    stop = find_stop_line(attempt)
    if stop is None:
        return None
    silence = _measure_silence(attempt, _timed_stop_line(stop, attempt))
    if silence is None:
        return None
    evidence = [*attempt.last_step_line(), stop]
    uneven = find_uneven_batches(attempt)
    if uneven:
        uneven.evidence += evidence
        return uneven
    summary = f"The job had been silent for {format_silence(silence)} when it was stopped, so it had hung."
    suspects = [CauseId.RANK_STALLED, CauseId.UNEVEN_BATCHES, CauseId.COLLECTIVE_MISMATCH]
    return Finding(CauseId.UNKNOWN, evidence, summary, suspects=suspects)


def stopped_while_connecting(attempt: LogAttempt) -> Finding | None:
    """Find that the job took no step, and that its last lines are about connecting its ranks."""
    stop = find_stop_line(attempt)
    if stop is None or stop.kind is CauseId.PREEMPTED or attempt.progress:
        return None
    messages = [line for line in _lines_before_stops(attempt) if line.kind is not Sign.HARMLESS and not line.handled]
    last_messages = messages[-2:]
    if not any(CONNECTING.search(line.message) for line in last_messages):
        return None

    timed = [line for line in last_messages if line.time]
    if timed and stop.kind is not CauseId.TIME_LIMIT:
        waited = seconds_between(timed[-1], _timed_stop_line(stop, attempt))
        if waited and waited <= TEARDOWN_SECONDS:
            return None  # it was stopped too soon to tell that it was stuck
    summary = "The job was stopped before its first step, while its ranks were still connecting to each other."
    suspects = [CauseId.NETWORK_INTERFACE, CauseId.RENDEZVOUS_FAILED, CauseId.TASK_COUNT_MISMATCH]
    return Finding(CauseId.UNKNOWN, [*last_messages, stop], summary, suspects=suspects)


def stopped_while_offline(attempt: LogAttempt) -> Finding | None:
    """Find that the job took no step, and that W&B was still trying to reach its server."""
    stop = find_stop_line(attempt)
    if stop is None or attempt.progress:
        return None
    earlier = _lines_before_stops(attempt)
    if earlier and earlier[-1].kind is Sign.HARMLESS and "wandb" in earlier[-1].message:
        return Finding(CauseId.NO_INTERNET, [earlier[-1], stop])
    return None


def stopped_while_waiting_for_step(attempt: LogAttempt) -> Finding | None:
    """Find that srun was still waiting for the CPUs, GPUs or memory of its step."""
    stop = find_stop_line(attempt)
    if stop is None or attempt.progress:
        return None
    earlier = _lines_before_stops(attempt)
    if not earlier or not WAITING_FOR_STEP.search(earlier[-1].message):
        return None
    summary = "srun waited for its step until the job was stopped, because the job's nodes are busy with another step."
    fix = (
        "Do not call srun inside another srun. If steps should run side by side, give each its share with --exact and "
        "--mem, or add --overlap."
    )
    return Finding(CauseId.SLURM_REFUSED, [earlier[-1], stop], summary, fix)


def stopped_from_outside(attempt: LogAttempt) -> Finding | None:
    """Name the stop itself as the cause."""
    stop = find_stop_line(attempt)
    if stop is None:
        return None
    evidence = [*attempt.last_step_line(), stop]
    if isinstance(stop.kind, CauseId):
        return Finding(stop.kind, evidence)
    if stop.kind is Sign.INTERRUPT:
        return Finding(CauseId.CANCELLED, evidence, "Somebody interrupted the job, for example with Ctrl-C.")
    if stop.kind is Sign.TIME_WARNING:
        summary = "The job got Slurm's early warning of its time limit, and stopped."
        return Finding(CauseId.TIME_LIMIT, evidence + attempt.in_end(Sign.REQUEUE)[:1], summary)
    if stop.kind is Sign.REQUEUE:
        summary = "The job was requeued, and the log does not say why."
        suspects = [CauseId.PREEMPTED, CauseId.TIME_LIMIT, CauseId.NODE_FAILURE]
    else:
        summary = "The job received SIGTERM, and the log does not say why."
        suspects = [CauseId.PREEMPTED, CauseId.TIME_LIMIT, CauseId.CANCELLED]
    return Finding(CauseId.UNKNOWN, evidence, summary, suspects=suspects)


def find_stop_line(attempt: LogAttempt) -> LogLine | None:
    """Return the line that best says why the job was stopped, unless the job had already failed by then."""
    stops = attempt.in_end(*STOPS, *SIGNALS)
    if not stops:
        return None
    stop = min(stops, key=_vagueness)
    for line in attempt.before(stops[0]):
        if line.kind not in SYMPTOMS:
            continue
        is_failure = not line.handled or line.kind is Sign.TIMEOUT
        if is_failure and not _is_effect_of_stop(line, stop):
            return None
    return stop


def _vagueness(stop: LogLine) -> tuple[bool, int]:
    """Return a sort key that puts the most informative line first. Slurm gives its reason after "DUE TO"."""
    gives_reason = "DUE TO" in stop.message and stop.kind is not Sign.REQUEUE
    order = [*(cause for cause in CauseId if cause in STOPS), *STOP_SIGNS]
    return not gives_reason, order.index(stop.kind)


def _is_effect_of_stop(symptom: LogLine, stop: LogLine) -> bool:
    """Return whether the stop caused this symptom, although the symptom reached the log first."""
    if stop.kind not in SCHEDULED_STOPS:
        return False
    lead = seconds_between(symptom, stop)
    if symptom.kind in EFFECTS_OF_SIGNAL:
        return lead is None or lead < TEARDOWN_SECONDS
    return lead is not None and lead <= MAX_SIGNAL_LEAD_SECONDS


def _lines_before_stops(attempt: LogAttempt) -> list[LogLine]:
    first_stop = attempt.in_end(*STOPS, *SIGNALS)[0]
    return attempt.before(first_stop)


def _timed_stop_line(stop: LogLine, attempt: LogAttempt) -> LogLine:
    """Return the stop's line. If it has no time, return another line about the stop that has one."""
    for line in [stop, *attempt.in_end(*STOPS, *SIGNALS)]:
        if line.time is not None:
            return line
    return stop


def _measure_silence(attempt: LogAttempt, stop: LogLine) -> int | None:
    """Return the seconds from the last sign of work to the stop, if they are too many for this job."""
    timed_steps = {entry.line for entry in attempt.progress if entry.line.time is not None}
    if not timed_steps:
        return _measure_silence_by_bar(attempt, stop)
    timed_lines = [line for line in attempt.lines if line.time is not None]
    last_work = [line for line in timed_lines if line in timed_steps or line.kind is Sign.BUSY][-1]
    limit = max_normal_silence(attempt.progress)
    if last_work not in timed_steps:
        limit *= 2  # a save or an evaluation may take longer than a step
    silence = seconds_between(last_work, stop) or 0
    return silence if silence > limit else None


def _measure_silence_by_bar(attempt: LogAttempt, stop: LogLine) -> int | None:
    """Measure the silence by the clock of a progress bar. This works only if one bar has run since the start."""
    bars = [entry for entry in attempt.progress if entry.elapsed is not None]
    if not bars or bars[0].epoch != bars[-1].epoch or bars[-1].epoch:
        return None
    clock = [bar.elapsed or 0 for bar in bars]
    has_restarted = any(later + MAX_BAR_LAG_SECONDS < earlier for earlier, later in pairwise(clock))
    if has_restarted or clock[-1] == 0:
        return None

    before_bar = attempt.lines[: attempt.lines.index(bars[0].line)]
    timed_lines = [line for line in before_bar if line.time is not None]
    if not timed_lines:
        return None
    # This includes the start-up after the last timestamp, so the limit is generous.
    silence = (seconds_between(timed_lines[-1], stop) or 0) - clock[-1]
    return silence if silence > UNTIMED_SILENCE_SECONDS else None
