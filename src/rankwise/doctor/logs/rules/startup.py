"""The rules for a job that never took a step: a wrong number of processes, or nodes that cannot reach each other."""

import re
from collections import Counter
from dataclasses import dataclass

from rankwise.doctor.logs.attempt import LogAttempt
from rankwise.doctor.logs.kinds import CONNECTION_FAULTS, STOPS, SYMPTOMS
from rankwise.doctor.logs.parse import LogLine
from rankwise.doctor.logs.rules.fault_line import find_fault_line, process_died_first
from rankwise.doctor.logs.rules.finding import Finding
from rankwise.doctor.logs.rules.finish import find_finish_line
from rankwise.doctor.logs.signs import Sign
from rankwise.verdict import CauseId

MEMBER = re.compile(r"MEMBER: (\d{1,6})/(\d{1,6})")
ALL_CONNECTED = re.compile(r"All distributed processes registered|WorkNCCL\(")
# A timeout of torch's store. The group is the number of processes that it waited for.
JOINED = re.compile(r"\d{1,6}/(\d{1,6}) clients joined|world_size=(\d{1,6}), (?:worker_count|num_workers_joined)=\d")
RENDEZVOUS_TIMEOUT = re.compile("RendezvousTimeoutError(:|$)")
RANK_OF_WORLD = re.compile(r"(?i)\brank\W{1,2}\d+(?: of |/|\W+world[ _]?size\W{1,2})(\d{1,6})\b")
TASKS = re.compile(r"(?i)(?:SLURM_NTASKS|\bntasks|\btasks)(?: ?[=:] ?)(\d{1,6})\b|\b(\d{1,6}) tasks?\b(?! per)")
NODES = re.compile(r"(?i)SLURM_(?:JOB_NUM_NODES|NNODES) ?[=:] ?(\d{1,6})|(?<!expect )\b(\d{1,6}) nodes?\b")
EXPECTED_NODES = re.compile(r"(?:(?<!\w)nnodes|min_nodes|num_machines)[ =:]+(\d{1,6})\b")
WITHOUT_SRUN = re.compile(r"\++ (torchrun|python)")  # a command, as `set -x` prints it
BOOTSTRAP = re.compile(r"Bootstrap ?: Using (?:\[0\])?([\w.-]+):([\w.:%]+)")
LOCAL_INTERFACE = re.compile(r"lo$|docker|virbr|br-|veth|cni|flannel|lxc|podman|usb|idrac")


@dataclass(frozen=True)
class _Member:
    """Lightning's announcement of one process, before that process waits for the others."""

    number: int
    world_size: int
    line: LogLine


@dataclass(frozen=True)
class _StatedNumber:
    """A number in the log, with its line. It is 0 and has no line if the log does not state it."""

    value: int
    lines: list[LogLine]


@dataclass(frozen=True)
class _ChosenInterface:
    name: str
    address: str
    line: LogLine


def repeated_rank(attempt: LogAttempt) -> Finding | None:
    """Find several processes that announce the same rank."""
    if not _never_connected(attempt):
        return None
    members = _list_members(attempt)
    counts = Counter(member.number for member in members)
    repeated = [member.line for member in members if counts[member.number] > 1]
    if len({line.template for line in repeated}) != 1:  # a logger with two handlers repeats lines, but in two forms
        return None
    if len(counts) < _world_size(members) or attempt.in_end(CauseId.PORT_IN_USE):
        summary = "Several processes took the same rank, so more processes were started than the program expects."
        return Finding(CauseId.TASK_COUNT_MISMATCH, repeated[:4], summary)
    return None


def missing_ranks(attempt: LogAttempt) -> Finding | None:
    """Find that fewer ranks announced themselves than the program expects."""
    if not _never_connected(attempt) or _port_was_in_use(attempt):
        return None
    members = _list_members(attempt)
    started = len({member.number for member in members})
    expected = _world_size(members)
    if started >= expected:
        return None
    evidence = [member.line for member in members[:3]] + attempt.in_end(Sign.TIMEOUT)[:1]
    summary = f"The program expects {expected} processes, but only {started} started."
    return Finding(CauseId.TASK_COUNT_MISMATCH, evidence, summary)


def unreachable_first_node(attempt: LogAttempt) -> Finding | None:
    """Find that all ranks announced themselves, but the first one timed out while it waited for some of them."""
    if not _never_connected(attempt) or _port_was_in_use(attempt):
        return None
    members = _list_members(attempt)
    timeouts = [line for line in attempt.in_end(Sign.TIMEOUT) if JOINED.search(line.message)]
    if not members or not timeouts:
        return None
    summary = f"All {_world_size(members)} processes started, but some could not connect to the first one."
    return Finding(CauseId.RENDEZVOUS_FAILED, timeouts[:1], summary)


def wrong_task_count(attempt: LogAttempt) -> Finding | None:
    """Find a rendezvous that timed out because Slurm started another number of tasks than the program expects."""
    if not _never_connected(attempt) or _port_was_in_use(attempt) or _list_members(attempt):
        return None
    if any("client socket has timed out" in line.message for line in attempt.end):
        return None  # a process did start, and could not connect
    timeouts = [line for line in attempt.end if JOINED.search(line.message)]
    timeouts += [line for line in attempt.end if RENDEZVOUS_TIMEOUT.search(line.message)]
    if not timeouts:
        return None

    awaited = _read_number(JOINED, timeouts[0])
    announcements = [
        line for line in attempt.lines if line.kind is not Sign.TIMEOUT and RANK_OF_WORLD.search(line.message)
    ]
    if attempt.topology.has_launcher:
        finding = _compare_launchers(attempt, awaited)
    else:
        finding = _compare_processes(attempt, awaited, announcements)
    if finding:
        finding.evidence += [*announcements[:2], timeouts[0]]
    return finding


def local_interface(attempt: LogAttempt) -> Finding | None:
    """Find that NCCL, in a job on several hosts, chose an interface that works only inside one host."""
    if not _is_stuck_at_start(attempt):
        return None
    failures = attempt.in_end(CauseId.NETWORK_INTERFACE) or attempt.in_end(*SYMPTOMS, *STOPS)
    fault = find_fault_line(attempt)
    if not failures or (fault and fault not in failures):
        return None

    by_host = {}
    for line in attempt.lines:
        match = BOOTSTRAP.search(line.message)
        if match:
            by_host[line.host] = _ChosenInterface(match[1], match[2], line)
    hosts_per_address = Counter(interface.address for interface in by_host.values())
    wrong = [
        interface.line
        for interface in by_host.values()
        if LOCAL_INTERFACE.match(interface.name) or hosts_per_address[interface.address] > 1
    ]
    if not wrong or len(by_host) < 2:
        return None
    return Finding(CauseId.NETWORK_INTERFACE, [*wrong[:2], failures[0]], host=wrong[0].host)


def _is_stuck_at_start(attempt: LogAttempt) -> bool:
    """Return whether the job took no step, and shows no fault other than a failed connection."""
    if attempt.progress or process_died_first(attempt) or find_finish_line(attempt):
        return False
    fault = find_fault_line(attempt)
    return fault is None or fault.kind in CONNECTION_FAULTS or fault.kind is CauseId.PORT_IN_USE


def _never_connected(attempt: LogAttempt) -> bool:
    """Return whether the job got stuck before all its ranks had joined the rendezvous."""
    if not _is_stuck_at_start(attempt):
        return False
    return not any(ALL_CONNECTED.search(line.message) for line in attempt.lines)


def _port_was_in_use(attempt: LogAttempt) -> bool:
    fault = find_fault_line(attempt)
    return fault is not None and fault.kind is CauseId.PORT_IN_USE


def _list_members(attempt: LogAttempt) -> list[_Member]:
    members = []
    for line in attempt.lines:
        match = MEMBER.search(line.message)
        if match:
            members.append(_Member(int(match[1]), int(match[2]), line))
    return members


def _world_size(members: list[_Member]) -> int:
    return max((member.world_size for member in members), default=0)


def _compare_launchers(attempt: LogAttempt, awaited: int) -> Finding | None:
    """Compare the number of launchers that started with --nnodes, or else with the number that the store awaited."""
    tasks = _find_number(TASKS, attempt)
    nodes = _find_number(NODES, attempt)
    expected_nodes = _find_number(EXPECTED_NODES, attempt)
    expected = expected_nodes.value or awaited
    if any(WITHOUT_SRUN.match(line.message) for line in expected_nodes.lines):
        started = 1
    else:
        started = tasks.value or len(attempt.topology.task_hosts) or nodes.value

    too_few = 0 < started < expected
    too_many = 0 < expected_nodes.value < started
    if not too_few and not too_many:
        return None
    evidence = (tasks.lines or nodes.lines) + expected_nodes.lines
    summary = f"The program expects {expected} launchers, but {started} started."
    return Finding(CauseId.TASK_COUNT_MISMATCH, evidence, summary)


def _compare_processes(attempt: LogAttempt, awaited: int, announcements: list[LogLine]) -> Finding | None:
    """Compare the number of tasks that started with the number that the store awaited. Each task is one rank."""
    tasks = _find_number(TASKS, attempt)
    announced_ranks = {line.rank for line in announcements}
    started = tasks.value or len(attempt.topology.task_hosts) or len(announced_ranks)
    if not 0 < started < awaited:
        return None
    summary = f"The program expects {awaited} processes, but only {started} started."
    return Finding(CauseId.TASK_COUNT_MISMATCH, tasks.lines, summary)


def _find_number(pattern: re.Pattern[str], attempt: LogAttempt) -> _StatedNumber:
    """Find the first number that the job printed in this form, outside its error messages."""
    for line in attempt.lines:
        if line.kind in (Sign.PLAIN, Sign.START, Sign.ADVICE) and pattern.search(line.message):
            return _StatedNumber(_read_number(pattern, line), [line])
    return _StatedNumber(0, [])


def _read_number(pattern: re.Pattern[str], line: LogLine) -> int:
    """Return the number in whichever group of the pattern matches, or 0 if none does."""
    match = pattern.search(line.message)
    if match is None:
        return 0
    return int("".join(match.groups(default="")))
