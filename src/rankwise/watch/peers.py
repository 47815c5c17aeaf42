"""How the watchers of one job exchange their states: through small files in the run's `.live` folder.

A job has one watcher for each node, or for each Slurm task. Each watcher rewrites its own file every few seconds. The
first watcher that reaches a verdict creates the file `verdict`. A watcher reads the files of the others only when
something seems wrong, so the load on the file system grows with the number of nodes and not with its square.
"""

import json
import os
import shutil
import socket
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

from rankwise.core.console import log
from rankwise.errors import ignore
from rankwise.slurm import env
from rankwise.store.single_job import SILENT_SECONDS, is_watching
from rankwise.verdict import Verdict, parse_verdict
from rankwise.watch.ranks import RankState, sort_by_rank

KEEP_SECONDS = 3600  # the folder of an earlier attempt is removed after this time


@dataclass
class NodeState:
    """What one watcher posts. The field names are a stored format."""

    host: str  # Slurm's name for the node
    pid: int
    machine: str = field(default_factory=socket.gethostname)  # where `pid` is valid
    ranks: list[RankState] = field(default_factory=list)
    ended: bool = False
    failed: bool = False
    findings: list[Verdict] = field(default_factory=list)  # from this node's log, kernel and GPUs; most certain first
    silent: bool = False  # the reader sets this if the file is too old


def list_ranks(nodes: list[NodeState]) -> list[RankState]:
    """Return the ranks of all these nodes, in order."""
    return sort_by_rank(rank for node in nodes for rank in node.ranks)


def step_file(live: Path, suffix: str) -> Path | None:
    """Return an unused path for this task, in a folder that all tasks of its srun step share. None outside a step."""
    job = env.text("JOB_ID")
    step = env.text("STEP_ID")
    task = env.text("PROCID")
    if not (job.isdecimal() and step.isdecimal() and task.isdecimal()):
        return None
    command_number = 0  # a step may run several commands, one after another
    while True:
        path = live / f"{job}.{env.number('RESTART_COUNT')}.{step}.{command_number}" / f"{task}{suffix}"
        if not path.exists():
            return path
        command_number += 1


class Peers:
    """One watcher's connection to the others. `node` is its own state, which it keeps up to date."""

    def __init__(self, live: Path, node: NodeState) -> None:
        self.node = node
        self.count = 0  # the other watchers, when their files were last read
        task_file = step_file(live, ".json")
        self._file = task_file or live / "here" / f"{socket.gethostname()}-{os.getpid()}.json"
        self._folder = self._file.parent
        self._verdict_file = self._folder / "verdict"

        # The leader does the work that a job needs only once.
        if task_file:
            self._expected_watchers = env.number("STEP_NUM_TASKS", 1)
            self.is_leader = task_file.stem == "0"
        else:  # without Slurm, the watchers of a job are those that are alive at the same time
            self._expected_watchers = 1
            self._remove_files_of_ended_watchers()
            self.is_leader = not any(self._folder.glob("*.json"))
        self._folder.mkdir(parents=True, exist_ok=True)
        if self.is_leader:
            self._remove_old_folders(live)

    def post(self) -> None:
        """Write our own state."""
        partial = self._file.with_suffix(".partial")  # it is not synced to disk, since it is useless after a crash
        partial.write_text(json.dumps(asdict(self.node)))
        partial.replace(self._file)

    def read_others(self) -> list[NodeState]:
        """Return the states of the other watchers of this job."""
        our_ranks = _joined_rank_numbers(self.node)
        others = []
        for path in self._folder.glob("*.json"):
            if path == self._file:
                continue
            with ignore(OSError, ValueError, TypeError, KeyError, AttributeError):
                other = _read_node(path)
                age = self._file.stat().st_mtime - path.stat().st_mtime  # both times come from the file server
                other.silent = not other.ended and age > SILENT_SECONDS
                if our_ranks.isdisjoint(_joined_rank_numbers(other)):  # otherwise it watches another job
                    others.append(other)
        self.count = len(others)
        return others

    def read_neighbours(self) -> list[RankState]:
        """Return the ranks of the step's other tasks on this node. This reads only the files of those tasks."""
        ranks = []
        for task in env.text("GTIDS").split(","):
            path = self._folder / f"{task}.json"
            if task.isdecimal() and path != self._file:
                with ignore(OSError, ValueError, TypeError, KeyError, AttributeError):
                    other = _read_node(path)
                    if not other.ended:
                        ranks += other.ranks
        return ranks

    def read_all(self) -> list[NodeState]:
        """Return our own state, followed by those of the other watchers."""
        return [self.node, *self.read_others()]

    def have_all_started(self) -> bool:
        """Tell whether every task of the srun step has posted a state."""
        if self._expected_watchers == 1:
            return True
        return len(list(self._folder.glob("*.json"))) >= self._expected_watchers

    def read_verdict(self) -> Verdict | None:
        """Return the verdict that a watcher has declared, if there is one."""
        with ignore(OSError, ValueError):  # the file is absent, or only partly written
            return parse_verdict(json.loads(self._verdict_file.read_bytes()))
        return None

    def declare(self, verdict: Verdict) -> bool:
        """Publish the job's verdict. Return False if another watcher was first."""
        try:
            with self._verdict_file.open("x") as file:  # unlike a rename, this fails if the file exists
                json.dump(asdict(verdict), file)
        except FileExistsError:
            return False
        except OSError as error:  # the disk may be the reason why the job died
            log.debug("Could not write %s: %s", self._verdict_file, error)
        return True

    def _remove_files_of_ended_watchers(self) -> None:
        for path in self._folder.glob("*.json"):
            if path == self._file or not is_watching(path):
                path.unlink(missing_ok=True)
        self._verdict_file.unlink(missing_ok=True)

    def _remove_old_folders(self, live: Path) -> None:
        for folder in live.iterdir():
            with ignore(OSError):
                if folder != self._folder and time.time() - folder.stat().st_mtime > KEEP_SECONDS:
                    shutil.rmtree(folder)


def _joined_rank_numbers(node: NodeState) -> set[int]:
    return {rank.rank for rank in node.ranks if rank.joined}


def _read_node(path: Path) -> NodeState:
    stored = json.loads(path.read_bytes())
    stored["ranks"] = [RankState.of(rank) for rank in stored["ranks"]]
    stored["findings"] = [parse_verdict(finding) for finding in stored["findings"] if finding]
    return NodeState(**stored)
