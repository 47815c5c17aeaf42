"""The rules for a job that failed, but whose log names no cause. They say what failed first and what to suspect."""

import re
from itertools import takewhile

from rankwise.doctor.logs.attempt import LogAttempt
from rankwise.doctor.logs.kinds import STOPS, SYMPTOMS
from rankwise.doctor.logs.parse import LogLine
from rankwise.doctor.logs.rules.finding import Finding
from rankwise.doctor.logs.signs import Kind, Sign
from rankwise.doctor.logs.suspicious import list_suspicious
from rankwise.verdict import CauseId

STARTUP_TIMEOUT = re.compile(r"clients joined|initializing process group")
# These do not happen merely because another rank has failed.
INDEPENDENT_FAILURES = frozenset({Sign.CRASHED, Sign.LOST_WORKER, Sign.WRITE_ERROR, Sign.CUDA_ERROR})

SUMMARIES: dict[Kind, str] = {
    Sign.KILLED: "A process was killed with SIGKILL, and the log does not say who sent it.",
    Sign.CRASHED: "A process crashed without a Python traceback.",
    Sign.EXIT: "A process failed, and the log has no known error that says why.",
    Sign.ABORT: "A process aborted, and the log has no known error that says why.",
    Sign.LAUNCHER_ERROR: "The launcher itself failed. This traceback is not from your program.",
    Sign.LOST_WORKER: "A worker of the data loader died, and the log does not say why.",
    Sign.WRITE_ERROR: "A checkpoint could not be written. This may be a temporary fault of the file system.",
    Sign.CUDA_ERROR: "A CUDA call failed, and the log does not show why.",
    Sign.LOST_PEER: "A rank lost its connection to another process, whose own error is not in this log.",
    Sign.NCCL_ERROR: "NCCL failed. It prints the reason only with NCCL_DEBUG=INFO.",
}
SUSPECTS_BY_KIND: dict[Kind, list[CauseId]] = {
    Sign.KILLED: [CauseId.HOST_OOM, CauseId.CANCELLED],
    Sign.CRASHED: [CauseId.USER_EXCEPTION, CauseId.BINARY_MISMATCH],
    Sign.EXIT: [CauseId.USER_EXCEPTION],
    Sign.ABORT: [CauseId.USER_EXCEPTION],
    Sign.LAUNCHER_ERROR: [CauseId.TASK_COUNT_MISMATCH, CauseId.RENDEZVOUS_FAILED],
    Sign.LOST_WORKER: [CauseId.HOST_OOM, CauseId.SHM_EXHAUSTED],
    Sign.WRITE_ERROR: [CauseId.DISK_FULL],
    Sign.CUDA_ERROR: [CauseId.GPU_HARDWARE, CauseId.USER_EXCEPTION],
    Sign.LOST_PEER: [CauseId.HOST_OOM, CauseId.NODE_FAILURE],
    Sign.NCCL_ERROR: [CauseId.NETWORK_INTERFACE, CauseId.INFINIBAND_ERROR],
}
# These are more specific, so they are tried first.
SUSPECTS_BY_PATTERN = {
    r"ALLOC_FAILED|NOT_INITIALIZED": [CauseId.CUDA_OOM, CauseId.TOKEN_OUT_OF_RANGE],
    r"device-side assert|CUBLAS_STATUS": [CauseId.TOKEN_OUT_OF_RANGE, CauseId.USER_EXCEPTION],
    r"--gpu-metrics": [CauseId.NSYS_PERMISSION, CauseId.NSYS_BUSY],
    r"Bus error|SIGBUS|: -7\b": [CauseId.SHM_EXHAUSTED, CauseId.DISK_FULL],
    r"shared memory object|Pin memory": [CauseId.TOO_MANY_OPEN_FILES, CauseId.SHM_EXHAUSTED, CauseId.HOST_OOM],
    STARTUP_TIMEOUT.pattern: [CauseId.TASK_COUNT_MISMATCH, CauseId.RENDEZVOUS_FAILED],
}
EXIT_FIX = (
    "Read the lines before the exit. If the script sends the program's output to another file, give doctor that file. "
    "`set -x` in the script shows which command failed."
)
MAX_WITNESSES = 3
MAX_CONDITION_CHARACTERS = 200


def failed_cuda_assertion(attempt: LogAttempt) -> Finding | None:
    """Blame the program for an assertion that failed in a GPU kernel and raised an exception."""
    assertions = attempt.in_end(Sign.CUDA_ASSERTION)
    errors = attempt.in_end(Sign.CUDA_ERROR)
    if not assertions or not errors or not errors[0].raised:
        return None
    culprit = attempt.topology.find_culprit(errors[:1], attempt.end)
    condition = assertions[0].message.partition("] Assertion ")[2].removesuffix(" failed.")
    summary = f"An assertion failed in a GPU kernel: {condition[:MAX_CONDITION_CHARACTERS]}."
    return Finding(CauseId.USER_EXCEPTION, [assertions[0], errors[0]], summary, rank=culprit.rank, host=culprit.host)


def only_symptoms(attempt: LogAttempt) -> Finding | None:
    """Describe the first failure, and list the causes that could have led to it."""
    symptoms = attempt.in_end(*SYMPTOMS)
    if not symptoms:
        return None
    independent = find_independent_failure(attempt)
    first = independent or symptoms[0]

    evidence = attempt.last_step_line()
    earlier = list(takewhile(lambda line: line.kind is not Sign.EPILOGUE, attempt.before(first)))
    other_logs = [line for line in attempt.end if line.source != first.source]  # their order is not known
    suspicious = list_suspicious(earlier) or list_suspicious(other_logs)
    if first.kind is Sign.EXIT and not suspicious:  # the program may have given its reason in ordinary words
        messages = [line for line in earlier if line.kind in (Sign.PLAIN, Sign.OWN_MESSAGE)]
        evidence += messages[-2:]
    evidence += suspicious
    if first.kind is Sign.ABORT:  # C++ prints its reason on the next line
        evidence += [first, *[line for line in attempt.after(first)[:1] if "what():" in line.message]]
    evidence += [first, *attempt.in_end(*STOPS)[:1]]

    finding = Finding(CauseId.UNKNOWN, evidence, SUMMARIES.get(first.kind), suspects=_list_suspects(first))
    if first.kind is Sign.EXIT:
        finding.fix = EXIT_FIX
    if independent:
        culprit = attempt.topology.find_culprit(attempt.in_end(independent.kind)[:MAX_WITNESSES], [])
        finding.rank = culprit.rank
        finding.host = culprit.host
    return finding


def find_independent_failure(attempt: LogAttempt) -> LogLine | None:
    """Return the first failure, if it is not a reaction to a timeout, a signal or another failure."""
    has_symptom = False
    for line in attempt.end:
        if line.kind is Sign.KILLED:
            return line
        if line.kind in INDEPENDENT_FAILURES and not line.handled:
            kills = attempt.in_end(Sign.KILLED)
            if line.kind is Sign.LOST_WORKER and kills:  # the kill explains the lost worker
                return kills[0]
            return line
        if line.kind is Sign.EXIT:
            return None if has_symptom else line
        if line.kind in STOPS or line.kind is Sign.SIGTERM or (line.kind is Sign.TIMEOUT and not line.handled):
            return None
        if line.kind in SYMPTOMS:
            has_symptom = True
    return None


def _list_suspects(symptom: LogLine) -> list[CauseId]:
    for pattern, suspects in SUSPECTS_BY_PATTERN.items():
        if re.search(pattern, symptom.message):
            return suspects
    return SUSPECTS_BY_KIND.get(symptom.kind, [])
