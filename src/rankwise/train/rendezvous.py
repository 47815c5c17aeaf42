"""How the ranks of an attempt find each other, and which of them this launcher starts.

On one machine they connect through a file and talk on loopback, so no port is open to other machines. Under srun every
task is a launcher. The first prepares the job, takes a free port, and tells the others through the run folder.
"""

import os
import re
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from enum import StrEnum, auto
from pathlib import Path
from typing import Any, Self

from rankwise.core import files
from rankwise.core.console import log
from rankwise.core.processes import has_slurm_driver, host_name
from rankwise.errors import UserError, ignore
from rankwise.plan.layout import Layout
from rankwise.slurm import env
from rankwise.store.run import RunFolder
from rankwise.store.single_job import SILENT_SECONDS
from rankwise.train import network
from rankwise.train.checksums import ChecksumRequest
from rankwise.train.job import Outcome
from rankwise.train.network import is_loopback
from rankwise.verdict import Verdict
from rankwise.watch.peers import step_file

PREPARING_SECONDS = 3600  # mostly for reading a large checkpoint once, to check it
LATE_TASK_SECONDS = 30  # for a task that is slow to start, before the first reads its share of the checkpoint too
ANSWER_POLL_SECONDS = 0.1
# Slurm writes "4(x2)" for four tasks on each of two nodes. Uneven counts look like "4,3", and do not match.
EVEN_TASKS_PER_NODE = re.compile(r"([0-9]+)(\(x[0-9]+\))?")


@dataclass(frozen=True)
class SrunTasks:
    """The tasks of an srun step, and this process's place among them."""

    count: int
    index: int
    on_node: int
    index_on_node: int

    @classmethod
    def find(cls) -> Self | None:
        """Return the tasks of this process's srun step, or None if it should train and restart by itself."""
        count = env.number("STEP_NUM_TASKS")  # a batch script has SLURM_NTASKS too, but not the step's variables
        if count == 0:
            return None
        is_alone = count == 1 or bool(env.text("PTY_PORT"))  # only the first task of `srun --pty` has the shell
        if is_alone and not has_slurm_driver():
            return None
        per_node = env.text("STEP_TASKS_PER_NODE")
        match = EVEN_TASKS_PER_NODE.fullmatch(per_node)
        if not match:
            raise UserError(
                f"srun put {per_node} tasks on its nodes, but every node needs the same number. Give --ntasks-per-node."
            )
        return cls(count, index=env.number("PROCID"), on_node=int(match[1]), index_on_node=env.number("LOCALID"))


SINGLE_TASK = SrunTasks(count=1, index=0, on_node=1, index_on_node=0)


@dataclass(frozen=True)
class Rendezvous:
    """What a launcher needs to know to start its ranks."""

    address: str  # file://PATH or HOST:PORT
    device: str
    ranks_per_task: int
    loopback: bool  # all ranks are on this machine
    tasks: SrunTasks = SINGLE_TASK
    listener: int | None = None  # the descriptor of the socket at that port, for rank 0

    def own_ranks(self) -> range:
        """Return the ranks that this launcher starts."""
        first = self.tasks.index * self.ranks_per_task
        return range(first, first + self.ranks_per_task)

    def rank_variables(self, rank: int) -> dict[str, str]:
        """Return the variables that give a rank its place, as torchrun sets them."""
        per_task = self.ranks_per_task
        return {
            "RANK": str(rank),
            "WORLD_SIZE": str(self.tasks.count * per_task),
            "LOCAL_RANK": str(self.tasks.index_on_node * per_task + rank % per_task),
            "LOCAL_WORLD_SIZE": str(self.tasks.on_node * per_task),
        }

    def interface_variables(self) -> dict[str, str]:
        """Return the variables that choose the network interface."""
        if self.loopback:
            interface = "lo0" if sys.platform == "darwin" else "lo"
            return {network.GLOO_INTERFACE: interface, "NCCL_SOCKET_IFNAME": interface}
        host, _, _ = self.address.rpartition(":")
        return network.gloo_settings(host)


@contextmanager
def local_rendezvous(layout: Layout) -> Iterator[Rendezvous]:
    """Yield the rendezvous for a job with one launcher."""
    with tempfile.TemporaryDirectory(prefix="rankwise-") as folder:
        yield Rendezvous(f"file://{Path(folder, 'ranks')}", layout.device, layout.ranks, loopback=True)


class LeaderStage(StrEnum):
    """How far the first task has got. The others act on that."""

    PREPARING = auto()  # wait
    CHECKING = auto()  # check a share of a checkpoint's files
    READY = auto()  # start the ranks
    FINISHED = auto()  # there is nothing to do
    REFUSED = auto()  # the first task says why


class RendezvousFile:
    """The file in the run folder through which srun's first task directs the others."""

    def __init__(self, run: RunFolder, tasks: SrunTasks) -> None:
        # This task's marker makes a later command in the same srun step use a new folder.
        marker = step_file(run.live, ".met")
        assert marker is not None
        self._run = run
        self._tasks = tasks
        self._folder = marker.parent
        self._file = self._folder / "rendezvous"
        self._check_number = 0  # of the last check that this task has taken part in
        self._poll_seconds = 0.2 + tasks.count / 100  # many tasks must not overload the file server
        self._folder.mkdir(parents=True, exist_ok=True)
        marker.touch()
        if tasks.index == 0:
            self._post(LeaderStage.PREPARING)

    # The first task calls the following methods.

    def check_together(self, checksums: dict[str, str]) -> set[str]:
        """Have each task check its share of a checkpoint's files. Return the files that were found intact."""
        request = ChecksumRequest(checksums)
        count = self._tasks.count
        self._check_number += 1
        self._post(LeaderStage.CHECKING, number=self._check_number, checksums=checksums)
        start = time.monotonic()
        intact = set(request.check_share(0, count))
        own_seconds = time.monotonic() - start

        deadline = time.monotonic() + 2 * own_seconds + LATE_TASK_SECONDS + self._poll_seconds
        awaited = {self._answer_file(index) for index in range(1, count) if request.share(index, count)}
        while awaited and time.monotonic() < deadline:
            time.sleep(ANSWER_POLL_SECONDS)
            for answer in awaited.intersection(self._folder.iterdir()):
                intact.update(files.read_json(answer)["intact"])
                awaited.remove(answer)
        return intact

    @contextmanager
    def open_port(self, layout: Layout) -> Iterator[Rendezvous]:
        """Take a free port for rank 0, and tell the other tasks to start their ranks."""
        host = self._choose_host()
        loopback = is_loopback(host)
        interface = host if loopback else ""  # "" is all of them
        with socket.create_server((interface, 0), backlog=layout.ranks) as listener:
            port = listener.getsockname()[1]
            fields: dict[str, Any] = {
                "address": f"{host}:{port}",
                "device": layout.device,
                "ranks_per_task": layout.ranks // self._tasks.count,
                "loopback": loopback,
            }
            self._post(LeaderStage.READY, rendezvous=fields)
            yield Rendezvous(**fields, tasks=self._tasks, listener=listener.fileno())

    def post_finished(self, outcome: Outcome) -> None:
        """Tell the other tasks that the run has already finished."""
        self._post(LeaderStage.FINISHED, outcome=asdict(outcome))

    def post_refused(self) -> None:
        """Tell the other tasks that the job will not start."""
        self._post(LeaderStage.REFUSED)

    def store_verdict(self, refusal: Verdict) -> None:
        """Store the reason for a refusal, for the job's driver. A refusal leaves nothing else in the run folder."""
        with ignore(OSError):
            files.write_json(self._folder / "verdict", asdict(refusal))

    def _choose_host(self) -> str:
        if self._tasks.on_node == self._tasks.count:
            return "127.0.0.1"
        return os.environ.get("MASTER_ADDR") or socket.gethostname()

    def _post(self, stage: LeaderStage, **details: Any) -> None:
        files.write_json(self._file, {"stage": stage, **details})

    # The other tasks call the following methods.

    def wait(self) -> Rendezvous | Outcome | None:
        """Help with checks until the first task is ready. Return None if it has refused the job."""
        start = time.monotonic()
        while True:
            message = self._read()
            stage = message.get("stage")
            if stage == LeaderStage.READY:
                return Rendezvous(**message["rendezvous"], tasks=self._tasks)
            if stage == LeaderStage.FINISHED:
                return Outcome(**message["outcome"])
            if stage == LeaderStage.REFUSED:
                return None
            if stage == LeaderStage.CHECKING and message["number"] > self._check_number:
                self._check_number = message["number"]
                self._answer(ChecksumRequest(message["checksums"]))

            patience = PREPARING_SECONDS if message else SILENT_SECONDS
            if time.monotonic() - start > patience:
                raise UserError(
                    f"{host_name()} got no message from srun's first task through {self._run.path}. "
                    "Give an --out on a file system that all nodes share."
                )
            time.sleep(self._poll_seconds)

    def _read(self) -> dict[str, Any]:
        """Return the first task's latest message, or {} if it has posted none."""
        if self._file not in self._folder.iterdir():  # listing the folder makes NFS drop its cached answer
            return {}
        try:
            return files.read_json(self._file)
        except OSError as error:  # over NFS, a file that is replaced meanwhile gives a stale handle
            log.debug("Could not read %s: %s", self._file, error)
            return {"stage": LeaderStage.PREPARING}

    def _answer(self, request: ChecksumRequest) -> None:
        intact = request.check_share(self._tasks.index, self._tasks.count)
        with ignore(OSError):  # the first task then reads these files itself
            files.write_json(self._answer_file(self._tasks.index), {"intact": intact})

    def _answer_file(self, index: int) -> Path:
        return self._folder / f"{index}.checked-{self._check_number}"
