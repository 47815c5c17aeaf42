"""One case: run a job's command again and again, as a user would, and check what it leaves after each fault."""

import json
import os
import re
import shutil
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from benchmarks.faults import gate, processes
from benchmarks.faults.folders import digest_files
from benchmarks.faults.forking import PYTHON
from benchmarks.faults.injector import Injector, Strike
from benchmarks.faults.plan import Fault
from benchmarks.faults.workloads import Workload
from tests.slurm import Cluster

COMMAND_SECONDS = 600  # then the job counts as hung
ORPHAN_SECONDS = 60
TRACEBACK = "Traceback (most recent call last)"
HIDDEN_TRACEBACK = "The command met an unexpected"
WITHOUT_CHECKSUM = ("metrics.jsonl", "tokenizer/tokenizer_config.json")
SAFE_STEP = re.compile(r"The checkpoint of step ([0-9]+) is safe")
KILLS = {"signal", "power-cut", "flipped-bit", "cut-file", "lost-file", "damaged-data", "moved-at-rest"}
SLURM_FAULTS = {"preemption", "requeue", "dead-node", "scancel"}
# For each cause that rankwise may name, the faults that make it true. It may always say that it does not know.
TRUE_AFTER = {
    "disk-full": {"disk-full"},
    "file-system-error": {"io-error"},
    "corrupt-checkpoint": {"flipped-bit", "cut-file", "lost-file"},
    "missing-file": {"lost-file"},
    "folder-lost": {"moved-live", "name-reused"},
    "data-changed": {"damaged-data", "data-changed-live"},
    "bad-input": {"flipped-bit", "cut-file", "lost-file", "damaged-data", "data-changed-live"},
    "preempted": {"preemption", "requeue", "dead-node"},
    "node-failure": {"dead-node"},
    "cancelled": {"signal", *SLURM_FAULTS},
}
NOT_CAUSES = {"", "unknown", "healthy", "killed", "finished", "stopped"}


class Problem(Exception):
    """rankwise has broken a promise in such a way that the case cannot go on."""


@dataclass(frozen=True)
class Ended:
    status: int
    output: str


@dataclass(frozen=True)
class Undisturbed:
    result: dict
    calls: Counter[str]
    folder: Path


def rankwise(command: str, folder: Path, variables: dict[str, str]) -> Ended:
    """Run a command in a folder."""
    with tempfile.TemporaryFile() as output:
        options = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output, "start_new_session": True}
        process = subprocess.Popen([*PYTHON, "rankwise", *command.split()], cwd=folder, env=variables, **options)
        has_ended = processes.wait_until(lambda: process.poll() is not None, COMMAND_SECONDS)
        output.seek(0)
        text = output.read().decode(errors="replace")
    if not has_ended:
        raise Problem(f"The command hangs.\n{text}")
    return Ended(process.returncode, text)


class Case:
    """A job, its faults, and a transcript of all that rankwise has said about it."""

    def __init__(
        self, folder: Path, workload: Workload, faults: list[Fault], cluster: Cluster | None, variables: dict[str, str]
    ) -> None:
        self._variables = variables
        self.injector = Injector(folder, workload, faults, cluster)
        self.problems = self.injector.problems
        self.is_exact = True  # the result was compared bit for bit
        self.transcript: list[str] = []
        self._folder = folder
        self._workload = workload
        self._cluster = cluster
        self._gate = folder.with_name("gate")

    def run(self) -> dict:
        """Run the job to its end, and return its result."""
        try:
            with gate.serve(self._gate, self.injector.handle):
                result = None
                while result is None:
                    result = self._run_command()
                return result
        finally:
            if self._cluster:
                self._cluster.reset()
            processes.kill_all()
            processes.reap_orphans()

    def compare(self, result: dict, undisturbed: dict) -> None:
        """Check the end result. Damage to a file without a checksum may stay in that file."""
        different = set(self._workload.reader.compare(result, undisturbed))
        self.is_exact = self._workload.reader.is_exact(result, undisturbed)
        for strike in self.injector.strikes:
            different -= {name for name in WITHOUT_CHECKSUM if strike.detail.startswith(f"{name} at byte")}
        if different:
            self.problems.append(
                f"The result differs from the undisturbed job's in {', '.join(sorted(different)[:4])}."
            )

    def _run_command(self) -> dict | None:
        """Run the command once, and check all that it says and leaves. Return the result if the job is over."""
        injector = self.injector
        earlier_strikes = len(injector.strikes)
        had_damage = injector.damage is not None
        had_committed = injector.committed
        ended = self._start_and_wait()
        with injector.busy:
            strikes = injector.strikes[earlier_strikes:]
        self.transcript += [ended.output, *(f"FAULT: {strike}" for strike in strikes), f"EXIT: {ended.status}\n"]
        injector.is_disk_full = False
        injector.check_committed("when the command had ended")
        injector.forget_repaired_damage()
        self._check_old_names()

        result = self._workload.reader.result(injector.out)
        self._check_ending(ended, strikes, has_result=bool(result), has_worked=injector.committed > had_committed)
        state = self._check_reports(has_result=bool(result))
        if result and state == "finished" and ended.status == 0:
            return result
        if strikes:
            return None
        if result and ended.status == 0:
            self.problems.append(f"The job has finished, but status says {state}.")
            return result
        if not (had_damage and injector.damage):
            raise Problem("The command did not finish the job, although nothing disturbed it.")
        file = injector.damage.file
        names = {file.name, str(file.parent).removeprefix("../")} - {"."}
        if not any(name in ended.output for name in names):
            self.problems.append("The job does not go on, and names neither the damaged file nor its folder.")
        injector.restore()
        return None

    def _start_and_wait(self) -> Ended:
        out = self.injector.out
        variables = self._variables | {"FAULTS_FOLDER": str(self._folder / "job"), "FAULTS_GATE": str(self._gate)}
        log_sizes = {path: path.stat().st_size for path in out.glob("logs/*.log")}
        ended = rankwise(f"{self._workload.command} --out {out.name}", self._folder, variables)
        if self._cluster:
            self._wait_for_queue(self._cluster)
            logs = [path for path in out.glob("logs/*.log") if not path.name.startswith(("rank-", "train"))]
            texts = [path.read_bytes()[log_sizes.get(path, 0) :].decode(errors="replace") for path in logs]
            ended = Ended(ended.status, "".join([ended.output, *texts]))
        if not processes.wait_until(lambda: not processes.find_processes(), ORPHAN_SECONDS, pause=0.1):
            raise Problem(f"These processes outlive the job: {', '.join(processes.find_processes().values())}.")
        return ended

    def _wait_for_queue(self, cluster: Cluster) -> None:
        """Wait until the queue is empty. Meanwhile bring dead nodes back, and shorten the wait after a requeue."""

        def is_empty() -> bool:
            for node in set(cluster.run("sinfo", "--noheader", "--Node", "--states=down", "--format=%N").split()):
                cluster.resume(node)
            rows = [row.split() for row in cluster.run("squeue", "--noheader", "--format=%i %r").splitlines()]
            for job, *reason in rows:
                if reason == ["BeginTime"]:
                    cluster.hurry(job)
            return not rows

        if not processes.wait_until(is_empty, COMMAND_SECONDS, pause=1):
            raise Problem(f"The job hangs.\n{cluster.run('squeue')}")

    def _check_old_names(self) -> None:
        for folder, before in self.injector.old_names.items():
            now = digest_files(folder, "**/*")
            changed = sorted(name for name in before | now if before.get(name) != now.get(name))
            if changed:
                self.problems.append(
                    f"The job has written into a folder that is not its own: {folder.name}/{changed[0]}."
                )

    def _check_ending(self, ended: Ended, strikes: list[Strike], *, has_result: bool, has_worked: bool) -> None:
        """Check the command's output and its exit status."""
        kinds = {strike.fault.kind for strike in strikes}
        if TRACEBACK in ended.output or (HIDDEN_TRACEBACK in ended.output and not self.injector.damage):
            self.problems.append("The job shows a traceback.")
        if ended.status == 0 and not has_result and "signal" not in kinds and not self._cluster:
            self.problems.append("The exit status is 0, but the job has neither finished nor been asked to stop.")
        if ended.status == 2 and has_worked:
            self.problems.append("The exit status is 2, which means refused, but the command has done work.")
        if ended.status not in (0, 1, 2) and not kinds & KILLS:
            self.problems.append(f"The exit status is {ended.status}, but the command got no signal.")
        if ended.status in (1, 2) and "rankwise: " not in ended.output:
            self.problems.append("The command fails without a message.")
        safe_steps = SAFE_STEP.findall(ended.output)
        if safe_steps and int(safe_steps[-1]) > self.injector.committed and not self.injector.damage:
            self.problems.append("The job calls a checkpoint safe that it does not have.")

    def _check_reports(self, *, has_result: bool) -> str | None:
        """Check what `status` and `doctor` say about the job, which has ended. Return its state."""
        status = self._ask("status")
        verdict = self._ask("doctor")
        if status is None or verdict is None:
            if self.injector.committed and not self.injector.damage:
                self.problems.append("status or doctor refuses a folder that holds work.")
            return None
        if "runs" in status:
            self.problems.append("status takes a folder within the job's folder for a job.")
            return None
        if status["state"] in ("queued", "running"):
            self.problems.append(f"status says {status['state']}, but the job has ended.")
        if status["reason"] == "never started" and self.injector.committed > self._workload.inherited_work:
            self.problems.append("status says that a job with saved work has never started.")
        if status["state"] == "finished" and not has_result and not self.injector.damage:
            self.problems.append("status says finished, but there is no result.")
        kinds = {strike.fault.kind for strike in self.injector.strikes}
        for cause in {*status["attempts"], verdict["cause"]} - NOT_CAUSES:
            if not kinds & TRUE_AFTER.get(cause, set()):
                self.problems.append(f"status or doctor names the cause {cause}, which no fault explains.")
        return status["state"]

    def _ask(self, command: str) -> dict | None:
        """Return a command's answer about the job, or None if it refuses with a message."""
        ended = rankwise(f"{command} {self.injector.out.name} --json", self._folder, dict(os.environ))
        self.transcript.append(f"{command}: {ended.output}")
        if TRACEBACK in ended.output or ended.status not in (0, 2):
            self.problems.append(f"{command} shows a traceback.")
        if ended.status != 0:
            return None
        return json.loads(ended.output.splitlines()[-1])


def make_folder(folder: Path, inputs: Path) -> Path:
    """Give a case an empty folder with its own copy of the inputs."""
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(inputs, folder / "inputs", symlinks=True)
    return folder
