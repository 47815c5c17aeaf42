"""How the watchers of one job, one on each node or for each task, talk: through small files in the run folder.

Each rewrites its own file every few seconds and looks for `verdict`, which the first to reach one creates. The others'
files are read only when something seems wrong, so the file system's load grows with the nodes and not their square.
"""

import itertools
import json
import os
import shutil
import socket
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

from rankwise.errors import ignore
from rankwise.store.single_job import SILENT_SECONDS, is_watching
from rankwise.verdict import Verdict
from rankwise.watch.ranks import RankState

KEPT_SECONDS = 3600


@dataclass
class NodeState:
    """What one watcher posts."""

    host: str
    pid: int
    machine: str = field(default_factory=socket.gethostname)
    ranks: list[RankState] = field(default_factory=list)
    ended: bool = False
    failed: bool = False
    findings: list[Verdict] = field(default_factory=list)  # from what only this node can see, the surest first
    silent: bool = False  # set by the reader


def step_file(live: Path, suffix: str) -> Path | None:
    """A new name for this task, in a folder that all tasks of its srun step arrive at. None outside a step."""
    job, step, task = (os.environ.get(f"SLURM_{name}", "") for name in ("JOB_ID", "STEP_ID", "PROCID"))
    if not (job.isdecimal() and step.isdecimal() and task.isdecimal()):
        return None
    # A step may run several commands in turn.
    names = (f"{job}.{os.environ.get('SLURM_RESTART_COUNT', 0)}.{step}.{turn}" for turn in itertools.count())
    return next(path for name in names if not (path := live / name / f"{task}{suffix}").exists())


class Peers:
    def __init__(self, live: Path) -> None:
        if own := step_file(live, ".json"):
            self._file, self.leads = own, own.stem == "0"
        else:
            self._file = live / "here" / f"{socket.gethostname()}-{os.getpid()}.json"
            self.leads = not self._clear_away_the_dead()
        self._verdict = self._file.with_name("verdict")
        self._file.parent.mkdir(parents=True, exist_ok=True)
        for folder in live.iterdir() if self.leads else ():
            with ignore(OSError):
                if folder != self._file.parent and time.time() - folder.stat().st_mtime > KEPT_SECONDS:
                    shutil.rmtree(folder)

    def post(self, node: NodeState) -> None:
        partial = self._file.with_suffix(".partial")  # not synced: it is of no use after a crash
        partial.write_text(json.dumps(asdict(node)))
        partial.replace(self._file)

    def others(self, own: NodeState) -> list[NodeState]:
        nodes, ours = [], {rank.rank for rank in own.ranks if rank.joined}
        for path in self._file.parent.glob("*.json"):
            with ignore(OSError, ValueError, TypeError, KeyError):
                if path != self._file:
                    node = _read(path)
                    # Both times are the file server's.
                    age = self._file.stat().st_mtime - path.stat().st_mtime
                    node.silent = not node.ended and age > SILENT_SECONDS
                    if not ours & {rank.rank for rank in node.ranks if rank.joined}:  # else it is another job
                        nodes.append(node)
        return nodes

    def have_all_come(self) -> bool:
        tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) if self._file.stem.isdecimal() else 1
        return tasks == 1 or len(list(self._file.parent.glob("*.json"))) >= tasks

    def verdict(self) -> Verdict | None:
        with ignore(OSError, ValueError):  # absent, or half written
            return Verdict(**json.loads(self._verdict.read_bytes()))
        return None

    def declare(self, verdict: Verdict) -> bool:
        """False if another watcher was first, which an exclusive create tells and a rename would not."""
        try:
            with self._verdict.open("x") as file:
                json.dump(asdict(verdict), file)
        except FileExistsError:
            return False
        except OSError:  # the disk may be why the job died
            return True
        return True

    def _clear_away_the_dead(self) -> int:
        """Without Slurm, the watchers of a job are those that are alive together. Returns their number."""
        alive = 0
        for path in self._file.parent.glob("*.json"):
            if path != self._file and is_watching(path):
                alive += 1
            else:
                path.unlink(missing_ok=True)
        self._file.with_name("verdict").unlink(missing_ok=True)
        return alive


def _read(path: Path) -> NodeState:
    node = json.loads(path.read_bytes())
    ranks, findings = [RankState.of(rank) for rank in node["ranks"]], [Verdict(**each) for each in node["findings"]]
    return NodeState(**node | {"ranks": ranks, "findings": findings})
