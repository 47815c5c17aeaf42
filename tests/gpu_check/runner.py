"""Running one part's checks within its time limit, with all their output in one log."""

import os
import shlex
import subprocess
import sys
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TextIO

import psutil

from tests.gpu_check.machine import Machine
from tests.tiny import REPOSITORY

GOOD_RESULTS = ("pass", "measured", "rehearsed")
SHOWN_LOG_LINES = 25
ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "WANDB_MODE": "offline"}


class Finding(NamedTuple):
    """What a check returns."""

    figure: str
    target: str
    passed: bool | None  # None if there is no target for this GPU


class Row(NamedTuple):
    part: str
    check: str
    result: str
    figure: str
    target: str
    seconds: int


@dataclass(frozen=True)
class Workspace:
    """What each check of a part is given."""

    machine: Machine
    rehearsal: bool
    peers_python: str
    folder: Path  # for data and runs; it is removed after the part
    log: TextIO
    deadline: float

    def rankwise(self, *words):
        self.run([sys.executable, "-m", "rankwise", *words])

    def run(self, words, environments=({},), allowed=(0,)):
        """Run a command once in each environment, all at the same time, and wait until they end or one fails."""
        words = [str(word) for word in words]
        processes = []
        try:
            for environment in environments:
                self._check_time()
                print(f"\n$ {shlex.join(words)}", file=self.log, flush=True)
                streams = {"stdin": subprocess.DEVNULL, "stdout": self.log, "stderr": self.log}
                variables = os.environ | ENVIRONMENT | environment
                processes.append(subprocess.Popen(words, cwd=REPOSITORY, env=variables, **streams))
            self._wait(processes, allowed)
        finally:
            for process in processes:
                end(process)

    def _wait(self, processes, allowed):
        while True:
            statuses = [process.poll() for process in processes]
            for process, status in zip(processes, statuses, strict=True):
                if status is not None and status not in allowed:
                    raise subprocess.CalledProcessError(status, process.args)
            if None not in statuses:
                return
            self._check_time()
            time.sleep(0.1)

    def _check_time(self):
        if time.monotonic() > self.deadline:
            raise TimeoutError("The part has reached its time limit.")


def end(process):
    """Kill a process that is still running, and its ranks, so that the next part finds the GPU free."""
    if process.poll() is None:
        descendants = psutil.Process(process.pid).children(recursive=True)
        for member in [*descendants, process]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()
        psutil.wait_procs(descendants, timeout=10)


def run_checks(part, checks, workspace):
    """Yield a row for each check. One that fails does not stop the next."""
    for name, check in checks.items():
        print(f"{part}: {name} ...", file=sys.stderr, flush=True)
        start, figure, target = time.monotonic(), "", ""
        try:
            figure, target, passed = check(workspace)
            result = judge(passed, workspace.rehearsal)
        except Exception as error:
            traceback.print_exc(file=workspace.log)
            result = "TIMED OUT" if isinstance(error, TimeoutError) else "ERROR"
        print(f"{name}: {result} {figure}", file=workspace.log, flush=True)
        if result not in GOOD_RESULTS:
            show_end_of_log(Path(workspace.log.name))
        print(f"{part}: {name}: {result} {figure}", file=sys.stderr, flush=True)
        yield Row(part, name, result, figure, target, round(time.monotonic() - start))


def judge(passed, rehearsal):
    if rehearsal:
        return "rehearsed"
    if passed is None:
        return "measured"
    return "pass" if passed else "FAIL"


def show_end_of_log(path):
    lines = path.read_text(errors="replace").splitlines()[-SHOWN_LOG_LINES:]
    print(*(f"    {line:.300}" for line in lines), sep="\n", file=sys.stderr)


def keep_rank_logs(workspace):
    """Copy each rank's own output to the part's log, since the runs are about to be removed."""
    for path in sorted(workspace.folder.glob("*/logs/rank-*.log")):
        print(f"\n==> {path} <==\n{path.read_text(errors='replace')}", file=workspace.log)
