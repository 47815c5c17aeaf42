"""The rules that name the cause of a failure, and their order.

A rule is a function that takes a `LogAttempt` and returns a `Finding`, or None if it does not apply. The first
finding wins, so a rule may assume that no earlier rule applied. docs/failures.md lists the rules.
"""

from collections.abc import Callable

from rankwise.doctor.logs.attempt import LogAttempt
from rankwise.doctor.logs.rules import closing, faults, finish, hangs, loss, quiet, setbacks, startup, stops, symptoms
from rankwise.doctor.logs.rules.advice import fit_to_log
from rankwise.doctor.logs.rules.finding import Finding, to_verdict
from rankwise.doctor.logs.setbacks import mark_outlived_errors
from rankwise.verdict import Verdict

Rule = Callable[[LogAttempt], Finding | None]

RULES: tuple[Rule, ...] = (
    loss.diverged_loss,
    # The job never took a step.
    startup.repeated_rank,
    startup.missing_ranks,
    startup.unreachable_first_node,
    startup.wrong_task_count,
    startup.local_interface,
    # A line names the cause.
    setbacks.lost_options,
    setbacks.explaining_setback,
    faults.first_fault,
    setbacks.last_setback,
    finish.reached_end,
    # Slurm or a person stopped the job.
    stops.hung_before_stop,
    stops.stopped_while_connecting,
    stops.stopped_while_offline,
    stops.stopped_while_waiting_for_step,
    stops.stopped_from_outside,
    # Ranks waited for each other.
    hangs.uneven_batches,
    hangs.different_collectives,
    hangs.stalled_rank,
    hangs.unexplained_timeout,
    # Something else failed.
    symptoms.failed_cuda_assertion,
    symptoms.only_symptoms,
    # The log shows no known failure and no end.
    quiet.unknown_error,
    closing.ended_without_error,
    quiet.no_steps,
    quiet.old_log,
    quiet.cut_off_line,
    quiet.unfinished_save,
    quiet.still_training,
)


def apply_rules(attempt: LogAttempt) -> Verdict:
    """Return the verdict of the first rule that applies."""
    topology = attempt.topology  # this comes first, because it fills in the ranks that the rules compare
    mark_outlived_errors(attempt)
    for rule in RULES:
        finding = rule(attempt)
        if finding:
            return fit_to_log(to_verdict(finding, topology), finding, attempt)
    raise AssertionError("The last rule always applies.")
