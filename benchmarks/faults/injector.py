"""Striking a job with its faults. The gate calls `Injector.handle` while a process waits to change a file."""

import errno
import os
import random
import shutil
import signal
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.faults import processes
from benchmarks.faults.folders import digest_files
from benchmarks.faults.gate import GO_ON, WRITE_HALF, Call
from benchmarks.faults.plan import ANY_CALL, CLOCKED, Fault, choose_evenly
from benchmarks.faults.workloads import Workload
from tests.slurm import Cluster

NEEDS_SPACE = ("create", "write", "mkdir", "link")
LARGE_FILES = (".safetensors", ".pt", ".tokens")
ON_OPEN_FILE = ("write", "sync")
SECONDS_BETWEEN_SIGNALS = 0.05


@dataclass(frozen=True)
class Strike:
    """A fault that has really fired."""

    fault: Fault
    call: str
    detail: str  # the processes that it hit, the errno or the file

    def __str__(self) -> str:
        return f"{self.fault.kind} ({self.detail}) at {self.call}"


@dataclass(frozen=True)
class Damage:
    file: Path  # within the job's folder
    before: bytes
    after: bytes | None


class Injector:
    """The faults of one case, and what they have done to the job's folder."""

    def __init__(self, folder: Path, workload: Workload, faults: list[Fault], cluster: Cluster | None) -> None:
        self.out = folder / "job"  # it changes when the folder is moved
        self.calls: Counter[str] = Counter()
        self.strikes: list[Strike] = []
        self.problems: list[str] = []
        self.committed = 0  # the most work that the folder has held
        self.is_disk_full = False
        self.damage: Damage | None = None  # until the job or the user has repaired it
        self.busy = threading.Lock()  # a fault may have killed the command, and still have more to do
        self.old_names: dict[Path, dict[str, str]] = {}  # the files that each must still hold in the end
        self._folder = folder
        self._reader = workload.reader
        self._data = workload.data
        self._cluster = cluster
        self._faults = faults
        self._due = {fault: fault.nth for fault in faults if fault.call != ANY_CALL}  # the calls that are left
        self._synced_sizes: dict[int, int] = {}  # by inode, for the files that were written since their last sync

    def handle(self, call: Call) -> None:
        with self.busy:
            self._handle(call)

    def _handle(self, call: Call) -> None:
        name = call.describe(self._folder)
        self.calls[name] += 1
        if call.name in ("rename", "remove"):
            self.check_committed(f"before {name}")
        fault = self._next_fault(name)
        if fault:
            self.check_committed(f"before {name}")
            detail = self._strike(fault, call)
            if detail:
                self._record(Strike(fault, name, detail))
        if self.is_disk_full and call.name in NEEDS_SPACE:
            call.answer(errno.ENOSPC)
        self._follow_syncs(call)

    def check_committed(self, when: str) -> None:
        saved = self._reader.saved(self.out)
        if saved < self.committed:
            self.problems.append(f"Committed work was lost {when}: it fell from {self.committed} to {saved}.")
        self.committed = saved

    def restore(self) -> None:
        """Put the damaged file back, as a user who has a copy."""
        (self.out / self.damage.file).write_bytes(self.damage.before)
        self.damage = None
        self.committed = self._reader.saved(self.out)

    def forget_repaired_damage(self) -> None:
        """Notice that the job has replaced the damaged file, or has removed it."""
        if self.damage:
            path = self.out / self.damage.file
            if _read_if_there(path) != self.damage.after or not path.parent.exists():
                self.damage = None

    def _next_fault(self, name: str) -> Fault | None:
        """Count the call, and return a fault whose moment has come. One that cannot fire waits for a later call."""
        for fault in self._due:
            if fault.call in (name, ANY_CALL):
                self._due[fault] -= 1
        ready = [fault for fault, left in self._due.items() if left <= 0]
        if not ready:
            return None
        self._due[ready[0]] = self._due.pop(ready[0])  # if it cannot fire, the others come first next time
        return ready[0]

    def _record(self, strike: Strike) -> None:
        self.strikes.append(strike)
        del self._due[strike.fault]
        following = self._faults[self._faults.index(strike.fault) + 1 :]
        if following and following[0].call == ANY_CALL:
            self._due[following[0]] = following[0].nth

    def _follow_syncs(self, call: Call) -> None:
        with suppress(FileNotFoundError):
            stat = call.path.stat()
            if call.name == "write":
                self._synced_sizes.setdefault(stat.st_ino, stat.st_size)
            elif call.name in ("sync", "remove") and call.is_waiting:
                self._synced_sizes.pop(stat.st_ino, None)

    def _strike(self, fault: Fault, call: Call) -> str | None:
        """Cause the fault, and say what it hit. Return None if it cannot fire now."""
        choose = random.Random(fault.seed)
        match fault.kind:
            case "signal":
                return self._signal(fault, call, choose)
            case "io-error":
                number = choose.choice([errno.EIO, errno.ESTALE])
                call.answer(number)
                return errno.errorcode[number]
            case "disk-full":
                return self._fill_disk(call, choose)
            case "power-cut":
                return self._cut_power(choose)
            case "flipped-bit" | "cut-file" | "lost-file":
                return self._damage(fault, choose)
            case "damaged-data" | "data-changed-live":
                return self._damage_data(fault.kind, choose)
            case "moved-at-rest" | "moved-live" | "name-reused":
                return self._move(fault.kind, call)
            case _:
                return self._disturb_slurm(fault.kind, choose)

    def _signal(self, fault: Fault, call: Call, choose: random.Random) -> str | None:
        roles = processes.find_processes()
        if fault.target == "all":
            targets = list(roles)
        else:
            wanted = fault.target
            targets = [each for each in roles if roles[each] == wanted or (wanted, each.pid) == ("writer", call.pid)]
            targets = choose.sample(targets, min(1, len(targets)))
        if targets and fault.delay:
            call.answer(GO_ON)
            time.sleep(fault.delay)
        first, *later = [signal.Signals[f"SIG{name}"] for name in fault.signals.split(",")]
        targets = [each for each in processes.find_processes() if each in targets]
        if not processes.send(targets, first):
            return None
        for number in later:
            time.sleep(SECONDS_BETWEEN_SIGNALS)
            processes.send(targets, number)
        return f"{fault.signals} to {' '.join(sorted(roles[each] for each in targets))}"

    def _fill_disk(self, call: Call, choose: random.Random) -> str | None:
        """Make every call that needs space fail, until the command has ended."""
        if self.is_disk_full or call.name == "remove":
            return None
        self.is_disk_full = True
        if call.name == "write" and choose.random() < 0.5:
            call.answer(WRITE_HALF)
            return "ENOSPC after half"
        call.answer(errno.ENOSPC)
        return "ENOSPC"

    def _cut_power(self, choose: random.Random) -> str:
        """Kill all processes, and take from each file some or all of the bytes that were not synced."""
        processes.kill_all()
        cut = []
        for name in self._list_files():
            path = self.out / name
            stat = path.stat()
            synced = self._synced_sizes.get(stat.st_ino, stat.st_size)
            if synced < stat.st_size:
                size = choose.choice([synced, choose.randrange(synced, stat.st_size)])
                path.write_bytes(path.read_bytes()[:size])
                cut.append(name)
        self._synced_sizes.clear()
        return f"{len(cut)} files cut"

    def _damage(self, fault: Fault, choose: random.Random) -> str | None:
        """Kill all processes, and damage a file of the unfinished job."""
        if self.damage or not self.committed or self._reader.result(self.out):
            return None
        processes.kill_all()
        names = [name for name in self._list_files() if not CLOCKED.search(f" {name}")]
        if choose.random() < 0.5:  # the newest large file holds work
            large = [name for name in names if name.endswith(LARGE_FILES) and ".partial" not in name]
            names = [max(large or names, key=lambda name: (self.out / name).stat().st_mtime_ns)]
        return self._change_file(choose_evenly(fault.seed, names), fault.kind, choose)

    def _damage_data(self, kind: str, choose: random.Random) -> str | None:
        """Flip a bit in the training tokens, while the job is dead or while it runs."""
        if self.damage or not self.out.exists() or self._reader.result(self.out):
            return None
        shard = choose.choice(sorted(self._folder.glob(f"{self._data}/train-*")))
        if kind == "damaged-data":
            processes.kill_all()
        detail = self._change_file(f"../{self._data}/{shard.name}", "flipped-bit", choose)
        if kind == "data-changed-live":
            shard.touch()
        return detail

    def _change_file(self, name: str, kind: str, choose: random.Random) -> str:
        path = self.out / name
        stat = path.stat()
        before = path.read_bytes()
        content = bytearray(before)
        place = choose.randrange(len(content))
        if kind == "flipped-bit":
            content[place] ^= 1 << choose.randrange(8)
            with path.open("r+b") as file:
                file.write(content)
            os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
        elif kind == "cut-file":
            path.write_bytes(content[:place])
        else:
            path.unlink()
        self.damage = Damage(Path(name), before, _read_if_there(path))
        self.committed = self._reader.saved(self.out)
        return f"{name} at byte {place}"

    def _move(self, kind: str, call: Call) -> str | None:
        """Rename the job's folder. With name-reused, another job's folder takes the old name."""
        if not self.committed or self.damage:
            return None
        other_job = self._folder / "other-job"
        if kind == "name-reused" and not other_job.exists():
            shutil.copytree(self._folder.with_name("undisturbed"), other_job, symlinks=True)
        if kind == "moved-at-rest":
            processes.kill_all()
        elif call.name not in ON_OPEN_FILE or not call.is_alone:
            return None  # the gate would stretch the instant between a job's check of a path and its use
        old = self.out
        self.out = old.rename(old.with_name(f"{old.name}-moved"))
        if kind == "name-reused":
            other_job.rename(old)
        self.old_names[old] = digest_files(old, "**/*")
        return f"to {self.out.name}"

    def _disturb_slurm(self, kind: str, choose: random.Random) -> str | None:
        cluster = self._cluster
        running = cluster.run("squeue", "--noheader", "--states=RUNNING", "--partition=gpu", "--format=%i").split()
        if not running:
            return None
        job = choose.choice(sorted(running))
        nodes = cluster.nodes_of(job)
        number = choose.randrange(len(nodes))
        if kind == "preemption":
            cluster.submit("true", "--partition=urgent", "--exclusive", f"--nodelist={nodes[number]}")
        elif kind == "requeue":
            cluster.run("scontrol", "requeue", job, check=False)
        elif kind == "scancel":
            cluster.run("scancel", job)
        else:
            victims = _on_node(nodes[number])
            processes.send(victims, signal.SIGSTOP)
            cluster.set_down(nodes[number])
            processes.send(victims, signal.SIGKILL)
        if not processes.wait_until(lambda: cluster.field(job, "State") != "RUNNING", 20, pause=0.1):
            return None
        return f"node {number + 1} of {len(nodes)}"

    def _list_files(self) -> list[str]:
        paths = [path for path in self.out.rglob("*") if path.is_file() and path.stat().st_size]
        return sorted(str(path.relative_to(self.out)) for path in paths)


def _read_if_there(path: Path) -> bytes | None:
    return path.read_bytes() if path.exists() else None


def _on_node(node: str) -> list[psutil.Process]:
    found = []
    for process in processes.find_processes():
        with suppress(psutil.Error):
            if process.environ().get("SLURMD_NODENAME") == node:
                found.append(process)
    return found
