"""Where an attempt's ranks meet, and which of them this launcher starts.

On one machine they meet through a file and talk on loopback, so no port is open to other machines. Under srun every
task is a launcher. The first prepares the job, takes a free port, and tells the others through the run folder.
"""

import ipaddress
import os
import re
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from rankwise.core import files
from rankwise.core.processes import DRIVEN, host_name
from rankwise.errors import UserError, ignore
from rankwise.plan.layout import Layout
from rankwise.store.run import RunFolder
from rankwise.store.single_job import SILENT_SECONDS
from rankwise.train import network
from rankwise.train.checking import Check
from rankwise.train.job import Outcome
from rankwise.verdict import Verdict
from rankwise.watch.peers import step_file

PREPARING_SECONDS = 3600  # mostly for reading a large checkpoint once, to check it
LATE_TASK_SECONDS = 30  # for a task that is slow to start, before the first reads its share of the checkpoint too


@dataclass(frozen=True)
class SrunTasks:
    """Those of the srun step that this process is one of."""

    count: int
    index: int
    on_node: int
    index_on_node: int

    @classmethod
    def find(cls) -> Self | None:
        """None for a lone task, which restarts itself, unless a driver does that.

        A batch script has SLURM_NTASKS too, but not the step's variables.
        """
        count, shares = (os.environ.get(f"SLURM_STEP_{name}", "") for name in ("NUM_TASKS", "TASKS_PER_NODE"))
        alone = count == "1" or "SLURM_PTY_PORT" in os.environ  # only the first task of `srun --pty` has the shell
        if not count.isdecimal() or (alone and DRIVEN not in os.environ):
            return None
        if not (even := re.fullmatch(r"([0-9]+)(\(x[0-9]+\))?", shares)):
            raise UserError(f"srun put {shares} tasks on its nodes, and each needs as many. Give --ntasks-per-node.")
        return cls(int(count), int(os.environ["SLURM_PROCID"]), int(even[1]), int(os.environ["SLURM_LOCALID"]))


ALONE = SrunTasks(1, 0, 1, 0)


@dataclass(frozen=True)
class Rendezvous:
    address: str  # file://PATH or HOST:PORT
    device: str
    task_ranks: int
    loopback: bool
    tasks: SrunTasks = ALONE
    listener: int | None = None  # the descriptor of that port, for rank 0

    def ranks_here(self) -> range:
        return range(self.tasks.index * self.task_ranks, (self.tasks.index + 1) * self.task_ranks)

    def place(self, rank: int) -> dict[str, str]:
        """As torchrun says it."""
        tasks, each = self.tasks, self.task_ranks
        place = {"RANK": rank, "WORLD_SIZE": tasks.count * each}
        place |= {"LOCAL_RANK": tasks.index_on_node * each + rank % each, "LOCAL_WORLD_SIZE": tasks.on_node * each}
        return {name: str(value) for name, value in place.items()}

    def interfaces(self) -> dict[str, str]:
        if self.loopback:
            name = "lo0" if sys.platform == "darwin" else "lo"
            return {network.GLOO_INTERFACE: name, "NCCL_SOCKET_IFNAME": name}
        return network.gloo_settings(self.address.rpartition(":")[0])


@contextmanager
def meet_here(layout: Layout) -> Iterator[Rendezvous]:
    with tempfile.TemporaryDirectory(prefix="rankwise-") as folder:
        yield Rendezvous(f"file://{Path(folder, 'ranks')}", layout.device, layout.ranks, loopback=True)


class RendezvousFile:
    """What the first task tells the others: to wait, to check files, where to meet, or that there is nothing to do."""

    def __init__(self, run: RunFolder, tasks: SrunTasks) -> None:
        own = step_file(run.live, ".met")
        assert own
        own.parent.mkdir(parents=True, exist_ok=True)
        own.touch()
        self._run, self._tasks, self._file = run, tasks, own.with_name("meeting")
        self._checks = 0  # that this task has taken part in
        if tasks.index == 0:
            self._post({})

    def check_together(self, checksums: dict[str, str]) -> set[str]:
        """On the first task: have each task check its share of a checkpoint's files. Return those found whole."""
        check, count = Check(checksums), self._tasks.count
        self._checks += 1
        self._post({"check": self._checks, "checksums": checksums})
        began = time.monotonic()
        whole = set(check.run(0, count))
        own_seconds = time.monotonic() - began
        deadline = time.monotonic() + 2 * own_seconds + LATE_TASK_SECONDS + self._poll_seconds
        awaited = {self._answer_file(index) for index in range(1, count) if check.share(index, count)}
        while awaited and time.monotonic() < deadline:
            time.sleep(0.1)
            for answer in awaited.intersection(self._file.parent.iterdir()):
                whole.update(files.read_json(answer)["whole"])
                awaited.remove(answer)
        return whole

    @contextmanager
    def invite(self, layout: Layout) -> Iterator[Rendezvous]:
        one_node = self._tasks.on_node == self._tasks.count
        host = "127.0.0.1" if one_node else os.environ.get("MASTER_ADDR") or socket.gethostname()
        loopback = host == "localhost"
        with ignore(ValueError):  # a name
            loopback = ipaddress.ip_address(host).is_loopback
        with socket.create_server((host if loopback else "", 0), backlog=layout.ranks) as listener:
            address, each = f"{host}:{listener.getsockname()[1]}", layout.ranks // self._tasks.count
            told: dict[str, Any] = {"address": address, "device": layout.device, "task_ranks": each}
            self._post({"meeting": told | {"loopback": loopback}})
            yield Rendezvous(**told, loopback=loopback, tasks=self._tasks, listener=listener.fileno())

    def declare(self, refusal: Verdict) -> None:
        """For a driver, since a refusal leaves nothing else in the run folder."""
        with ignore(OSError):
            files.write_json(self._file.with_name("verdict"), asdict(refusal))

    def call_off(self, outcome: Outcome | None) -> None:
        self._post({"outcome": outcome and asdict(outcome)})

    def wait(self) -> Rendezvous | Outcome | None:
        """None if the first task has refused the job. It says why."""
        started = time.monotonic()
        while True:
            told = self._read()
            if told and "meeting" in told:
                return Rendezvous(**told["meeting"], tasks=self._tasks)
            if told and "outcome" in told:
                return told["outcome"] and Outcome(**told["outcome"])
            if told and told["check"] > self._checks:
                self._checks = told["check"]
                self._answer(Check(told["checksums"]))
            if time.monotonic() - started > (SILENT_SECONDS if told is None else PREPARING_SECONDS):
                raise UserError(
                    f"{host_name()} has not heard from the first task through {self._run.path}. "
                    "Give an --out on a file system that all nodes share."
                )
            time.sleep(self._poll_seconds)

    @property
    def _poll_seconds(self) -> float:
        return 0.2 + self._tasks.count / 100

    def _read(self) -> dict[str, Any] | None:
        """Return what the first task has posted last, or None if it has posted nothing."""
        if self._file not in self._file.parent.iterdir():  # listing the folder makes NFS look again
            return None
        try:
            return files.read_json(self._file)
        except OSError:  # over NFS, a file that is replaced meanwhile gives a stale handle
            return {}

    def _answer(self, check: Check) -> None:
        whole = check.run(self._tasks.index, self._tasks.count)
        with ignore(OSError):  # the first task then reads these files itself
            files.write_json(self._answer_file(self._tasks.index), {"whole": whole})

    def _answer_file(self, index: int) -> Path:
        return self._file.with_name(f"{index}.checked-{self._checks}")

    def _post(self, told: dict[str, Any]) -> None:
        files.write_json(self._file, told)
