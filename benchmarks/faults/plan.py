"""From a seed to a case: which job runs, and which faults strike at which of its writes."""

import random
import re
from collections import Counter
from dataclasses import dataclass

from benchmarks.faults.workloads import WORKLOADS, Workload

FAULTS_PER_CASE = 5
ANY_CALL = "any call"
# How often these files are written depends on the clock.
CLOCKED = re.compile(r" (ranks|logs|\.live)/")
LOCAL_KINDS = {
    "signal": 30,
    "power-cut": 8,
    "io-error": 16,
    "disk-full": 16,
    "flipped-bit": 9,
    "cut-file": 6,
    "lost-file": 3,
    "moved-at-rest": 3,
    "moved-live": 4,
    "name-reused": 3,
}
DATA_KINDS = {"damaged-data": 3, "data-changed-live": 3}
SLURM_KINDS = {"signal": 5, "io-error": 2, "disk-full": 1, "preemption": 3, "requeue": 3, "dead-node": 4, "scancel": 1}
SIGNALS = {"KILL": 8, "TERM": 3, "INT": 2, "INT,INT": 2, "HUP": 1, "USR1": 1, "ABRT": 1, "STOP,CONT": 1}


@dataclass(frozen=True)
class Fault:
    kind: str
    call: str  # the fault strikes at this call, such as "rename checkpoints/step-4"
    nth: int  # counted over the job's whole life, or for ANY_CALL from the fault before this one
    delay: float  # a signal comes so many seconds after the call. With 0 it comes before the call
    signals: str
    target: str  # a role, "writer" for the process that makes the call, or "all"
    seed: int  # of the choices that can only be made then, such as the bit to flip


def choose_workload(seed: int) -> str:
    return _choose(random.Random(f"workload {seed}"), {name: each.weight for name, each in WORKLOADS.items()})


def choose_faults(seed: int, workload: Workload, calls: Counter[str]) -> list[Fault]:
    """Choose a case's faults. `calls` are those of the undisturbed job."""
    kinds = LOCAL_KINDS
    if workload.is_on_slurm:
        kinds = SLURM_KINDS
    elif workload.data:
        kinds = LOCAL_KINDS | DATA_KINDS
    faults = []
    for number in range(FAULTS_PER_CASE):
        choose = random.Random(f"fault {seed} {number}")
        kind = _choose(choose, kinds)
        call, nth = _choose_moment(choose.random(), calls)
        if choose.random() < 0.2 and faults:  # strike the recovery, which makes calls that no undisturbed job makes
            call, nth = ANY_CALL, random.Random(choose.random()).randint(1, 30)
        delay = choose.choice([0, choose.uniform(0, 0.03)])
        target = choose.choice([*workload.roles, "writer", "all"])
        faults.append(Fault(kind, call, nth, delay, _choose(choose, SIGNALS), target, choose.getrandbits(32)))
    return faults


def kind_of(name: str) -> str:
    """Give calls or files that differ only in their numbers the same name."""
    return re.sub(r"[0-9]+", "N", name)


def choose_evenly(seed: float, names: list[str]) -> str:
    """Choose a kind of name, and then a name of that kind. One more name in the list seldom changes the choice."""
    return min(names, key=lambda name: (_draw_lot(seed, kind_of(name)), _draw_lot(seed, name)))


def _draw_lot(*keys: object) -> float:
    return random.Random(repr(keys)).random()


def _choose_moment(seed: float, calls: Counter[str]) -> tuple[str, int]:
    """Choose among the kinds of call half of the time, so that a rare kind is met too, and else among all calls."""
    if _draw_lot(seed) < 0.5:
        names = [choose_evenly(seed, list(calls))]
    else:
        names = [name for name in calls if not CLOCKED.search(name)]
    if CLOCKED.search(names[0]):
        return names[0], 1
    moments = [(name, nth) for name in names for nth in range(1, calls[name] + 1)]
    return min(moments, key=lambda moment: _draw_lot(seed, *moment))


def _choose(choose: random.Random, weights: dict[str, int]) -> str:
    return choose.choices(list(weights), list(weights.values()))[0]
