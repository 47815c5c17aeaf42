"""The folder of a job that runs as one unit, attempt after attempt: a run, a third-party job, or a task of an array."""

import json
import os
import socket
import time
from pathlib import Path
from typing import Any

import psutil

from rankwise.core import files
from rankwise.errors import ignore
from rankwise.store.events import Event, SubmitEvent, parse_event
from rankwise.store.folder import JobFolder
from rankwise.store.history import History
from rankwise.verdict import CauseId, Verdict, parse_verdict

SILENT_SECONDS = 120  # NFS may show a file as it was a minute ago


class SingleJobFolder(JobFolder):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.attempts_file = path / "attempts.jsonl"
        self.hold_file = path / "stay-stopped"  # until the next submission, a Slurm driver starts no attempt
        self.script_file = path / "job.sbatch"
        self.ranks = path / "ranks"
        self.profiles = path / "profiles"
        self.live = path / ".live"

    def events(self) -> list[Event]:
        """Read attempts.jsonl, without the rows that are damaged."""
        parsed = map(parse_event, files.read_jsonl(self.attempts_file))
        return [event for event in parsed if event is not None]

    def record(self, event: Event) -> None:
        """Add an event to attempts.jsonl. It is synced, so that the history outlives a machine that dies."""
        files.append_jsonl(self.attempts_file, event.to_json(), synced=True)

    def record_submission(self, job_id: str, ranks: int, *, shared: bool = False) -> None:
        self.record(SubmitEvent(job_id=job_id, ranks=ranks, folder=str(self.path.resolve()), shared=shared or None))

    def history(self) -> History:
        history = History(self.events() if self.path.is_dir() else [])
        if history.submission and history.submission.folder and is_copy(self.path, history.submission.folder):
            history.forget_slurm_job()
        return history

    def submitted_ranks(self) -> int | None:
        """Return the number of ranks of the last submission, if there was one."""
        for event in reversed(self.events()):
            if isinstance(event, SubmitEvent):
                return event.ranks
        return None

    def saved_steps(self) -> list[int]:
        """Return the steps that have a checkpoint. Only training has any."""
        return []

    def slurm_log(self, job_id: str) -> Path:
        return self.logs / f"slurm-{job_id}.log"

    def link_slurm_log(self, job_id: str, real_log: Path) -> None:
        """Make `slurm_log` a link, for a job that writes its log in another place."""
        link = self.slurm_log(job_id)
        if link.resolve() == real_log.resolve():
            return
        link.parent.mkdir(exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(os.path.relpath(real_log.resolve(), link.parent.resolve()))

    def telemetry_files(self) -> dict[int, Path]:
        """Return each rank's file of readings."""
        found = {}
        for path in self.ranks.glob("rank-*.jsonl"):
            number = path.stem.removeprefix("rank-")
            if number.isdecimal():
                found[int(number)] = path
        return found

    def newest_telemetry(self) -> dict[int, dict[str, Any]]:
        """Return each rank's last reading."""
        newest = {}
        for rank, path in self.telemetry_files().items():
            readings = [row for row in files.tail_jsonl(path, 2**12) if "event" not in row]
            if readings:
                newest[rank] = readings[-1]
        return newest

    def has_watcher(self) -> bool:
        """Tell whether a watcher of the job is still posting its state."""
        return any(map(is_watching, self.live.glob("*/*.json")))

    def declared_verdict(self) -> Verdict | None:
        """Return the failure that the last attempt's watchers agreed on. They may be killed before they record it."""
        with ignore(OSError, ValueError, TypeError, AttributeError):
            newest = max(self.live.iterdir(), key=lambda folder: folder.stat().st_mtime)
            found = parse_verdict(files.parse_nested(json.loads, (newest / "verdict").read_bytes()))
            if found and found.cause is not CauseId.HEALTHY:
                return found
        return None


def is_copy(folder: Path, original: str) -> bool:
    """Tell whether `folder` is another folder than `original`, which still exists. Slurm's jobs belong to that one."""
    with ignore(OSError):
        return not folder.samefile(original)
    return False


def is_watching(post: Path) -> bool:
    """Tell whether the watcher that rewrites this file in `.live` is still there."""
    with ignore(OSError, ValueError, KeyError, TypeError):
        node = files.parse_nested(json.loads, post.read_bytes())
        if node["ended"]:
            return False
        if node["machine"] == socket.gethostname() and not psutil.pid_exists(node["pid"]):
            return False
        return time.time() - post.stat().st_mtime < SILENT_SECONDS
    return False
