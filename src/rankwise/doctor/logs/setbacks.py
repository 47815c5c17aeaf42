"""Setting aside the errors that did not end the job.

A shell continues after a command has failed, and a program may print an error and then try something else. Such a
line becomes a SETBACK, which most rules ignore. rules/setbacks.py decides whether one of them is the cause after all.
"""

import re

from rankwise.doctor.causes import Effect, Trait, causes_with
from rankwise.doctor.logs.attempt import EARLIER_ATTEMPT_SECONDS, LogAttempt
from rankwise.doctor.logs.cases import find_case
from rankwise.doctor.logs.kinds import DEATHS, ERRORS, FAULTS, SCHEDULED_STOPS, SIGNALS, STOPS, SURVIVABLE_FAULTS
from rankwise.doctor.logs.parse import LogLine, seconds_between
from rankwise.doctor.logs.signs import Sign

SEVERAL_PROCESSES = re.compile(
    r"\[rank\d+\]|torchrun|torch[./]distributed|NCCL|MEMBER: |tasks? (\d+[,-]|[1-9])|^Process \S+:|multiprocessing/"
)
# What a job prints around its work: W&B's summary, the lists of `module`, and tables such as that of nvidia-smi.
# A table with one name and one number in each row is the program's own.
NOT_WORK = re.compile(
    r"wandb|no change  |\s*(\d+\) |[+$]|\|(?! *[\w/]+ *\| *[-+.\de]+ *\|$))|.*\b(?i:module|slurm|job|lua$)"
)
HYDRA_FAILED = re.compile(r"Error executing job|HYDRA_FULL_ERROR")  # Hydra leaves out the outer frames
WORK_KINDS = (Sign.PLAIN, Sign.BUSY, Sign.START)
REPORTED_LATE = causes_with(Trait.REPORTED_LATE)
MIN_WORK_LINES = 5
MAX_WRAPPED_LINES = 3


def mark_setbacks(lines: list[LogLine]) -> None:
    """Set aside the errors whose own line shows that they need not end a job."""
    for index, line in enumerate(lines):
        if line.kind not in SURVIVABLE_FAULTS:
            continue
        if line.message.startswith("Lmod has detected") and '"' not in line.message:
            _unwrap(line, lines[index + 1 : index + MAX_WRAPPED_LINES])
        case = find_case(line)
        is_exception = line.raised and (bool(line.frames) or not case.explains)  # conda's errors look like Python's
        if line.handled or not (is_exception or case.effect is Effect.FATAL):
            _set_aside(line)


def mark_outlived_errors(attempt: LogAttempt) -> None:
    """Set aside the errors in the attempt's end, if the job continued to work after them."""
    stops = attempt.in_end(*STOPS, *SIGNALS)
    lines = attempt.before(stops[0]) if stops else attempt.end
    errors = [line for line in lines if line.kind in ERRORS and not line.handled]
    faults = [line for line in errors if line.kind in FAULTS]
    if not faults or any(line.kind in REPORTED_LATE for line in faults):
        return
    if stops:
        has_outlived = _was_training_until_stop(errors, attempt) or _outlived_alone(errors, stops[0], attempt)
    else:
        has_outlived = _were_only_printed(errors, attempt)
    if has_outlived:
        for line in errors:
            _set_aside(line)


def shows_work(lines: list[LogLine]) -> bool:
    """Return whether a program seems to have run and printed its figures in these lines."""
    count = 0
    for line in lines:
        if line.kind is Sign.EPILOGUE:
            break
        if line.kind in WORK_KINDS and re.search(r"\d", line.message) and not NOT_WORK.match(line.message):
            count += 1
            if count >= MIN_WORK_LINES:
                return True
    return False


def has_several_processes(lines: list[LogLine]) -> bool:
    return any(line.task or SEVERAL_PROCESSES.search(line.text) for line in lines)


def _unwrap(line: LogLine, next_lines: list[LogLine]) -> None:
    """Join an error of Lmod's to its next lines, up to the module's name. Lmod wraps its errors at 80 columns."""
    for next_line in next_lines:
        if '"' in line.message or next_line.kind not in (Sign.PLAIN, line.kind):
            return
        line.message += f" {next_line.message.strip()}"
        line.text += f" {next_line.message.strip()}"
        next_line.kind = Sign.FRAME


def _set_aside(line: LogLine) -> None:
    line.setback = line.kind
    line.kind = Sign.SETBACK


def _were_only_printed(errors: list[LogLine], attempt: LogAttempt) -> bool:
    """Return whether a job with one process caught these exceptions, printed them and continued."""
    if any(line.program or not line.raised for line in errors) or has_several_processes(attempt.lines):
        return False
    text = "\n".join(line.message for line in attempt.end)
    has_unreadable_frames = "Traceback" in text and not all(line.frames for line in errors)
    if has_unreadable_frames or HYDRA_FAILED.search(text):
        return False
    return shows_work(attempt.after(errors[-1]))


def _was_training_until_stop(errors: list[LogLine], attempt: LogAttempt) -> bool:
    """Return whether the times of the steps in another log show that no process was missing when Slurm stopped them."""
    stops = attempt.in_end(*SCHEDULED_STOPS)
    if not stops or not attempt.progress or any(line.kind in DEATHS for line in errors):
        return False
    last_step = attempt.progress[-1].line
    gap = seconds_between(last_step, stops[0])
    return last_step.source != errors[-1].source and gap is not None and 0 <= gap <= EARLIER_ATTEMPT_SECONDS


def _may_have_worked_since(error: LogLine, attempt: LogAttempt) -> bool:
    """Return whether another log shows work, and no times that would put this work before the error.

    Then the script has probably run its next command. That is more common than a program that hangs while it exits.
    """
    if any(entry.line.time is not None or entry.line.source == error.source for entry in attempt.progress):
        return False
    return shows_work([line for line in attempt.lines if line.source != error.source])


def _outlived_alone(errors: list[LogLine], stop: LogLine, attempt: LogAttempt) -> bool:
    """Return whether a job with one process continued after its errors. In a larger job, the others only waited."""
    if has_several_processes(attempt.lines):
        return False
    before_stop = set(attempt.before(stop))
    if shows_work([line for line in attempt.after(errors[-1]) if line in before_stop]):
        return True
    # A program can hang while it exits. But after any other error, the job did something else until its time was up.
    may_have_hung = any(line.program for line in errors) and errors[-1].kind not in DEATHS
    if _may_have_worked_since(errors[-1], attempt):
        may_have_hung = False
    is_harmful = any(line.kind not in SURVIVABLE_FAULTS | DEATHS and not line.raised for line in errors)
    return bool(attempt.in_end(*SCHEDULED_STOPS)) and not may_have_hung and not is_harmful
