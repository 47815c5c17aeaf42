"""The run folder, which is all the state a run has."""

import json
import socket
import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import orjson
import psutil

from rankwise import files, lock
from rankwise.checkpoints import Checkpoint, Checkpoints, SharedCheck
from rankwise.errors import UserError
from rankwise.history import History, stored_verdict
from rankwise.scores import Scores
from rankwise.verdict import Verdict

if TYPE_CHECKING:
    from rankwise.manifest import Manifest

SILENT_SECONDS = 120  # NFS may show a file as it was a minute ago


class RunDir:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest_file = path / "run.json"
        self.config_file = path / "config.toml"
        self.metrics_file = path / "metrics.jsonl"
        self.scores_file = path / "scores.jsonl"
        self.attempts_file = path / "attempts.jsonl"
        self.stop_file = path / "stop-requested"
        self.hold_file = path / "stay-stopped"  # for a Slurm job's driver, until the next submission
        self.script_file = path / "job.sbatch"
        self.scoring_script = path / "scoring.sbatch"
        self.tokenizer = path / "tokenizer"
        self.watch_file = path / "watch.json"  # for somebody else's program, in place of run.json
        self.logs = path / "logs"
        self.scoring_log = self.logs / "scoring.log"
        self.ranks = path / "ranks"
        self.profiles = path / "profiles"
        self.live = path / ".live"
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.scores = Scores(self.scores_file)

    def exists(self) -> bool:
        return self.manifest_file.is_file()

    def is_ours(self) -> bool:
        """Trained or watched. Other tools write a run.json too."""
        return self.attempts_file.is_file() and (self.exists() or self.watch_file.is_file())

    def has_progress(self) -> bool:
        return self.exists() and bool(self.checkpoints.steps() or any(files.read_jsonl(self.metrics_file)))

    def newest_checkpoint(self, *, thorough: bool = True, shared: SharedCheck | None = None) -> Checkpoint | None:
        """None only if the run never got as far as one: a purged or unmounted folder must not restart it."""
        if checkpoint := self.checkpoints.newest(thorough=thorough, shared=shared):
            return checkpoint
        if saves := [event for event in self.events() if event["event"] == "checkpoint"]:
            raise UserError(
                f"{self.path} saved step {saves[-1]['step']}, but {self.checkpoints.folder} holds no checkpoint now. "
                "Mount or restore it, or give another --out to train again from step 0."
            )
        return None

    def refuse_if_foreign(self) -> None:
        """Other files, such as a job's log, may lie in the folder, but none of them is ever overwritten."""
        ours = (self.config_file, self.metrics_file, self.scores_file, self.attempts_file, self.tokenizer)
        taken = [path.name for path in (*ours, self.checkpoints.folder) if path.exists()]
        if taken and not self.exists():
            raise UserError(
                f"{self.path} is not a rankwise run of `train`, yet holds {', '.join(taken)}. Give another --out."
            )

    def manifest(self) -> "Manifest":
        if not self.exists():
            raise UserError(f"{self.path} is not a run: it has no run.json. Give the --out folder of `rankwise train`.")
        from rankwise.manifest import read_manifest  # `status` has no time to import pydantic

        return read_manifest(self.manifest_file)

    def metrics(self) -> list[dict[str, Any]]:
        return list(files.read_jsonl(self.metrics_file))

    def unscored(self) -> list[tuple[int, str]]:
        """Each checkpoint's step with each entry of eval.tasks that it has no scores for, the newest step first."""
        return self.scores.missing(self.checkpoints.steps(), self.manifest().config.eval.tasks or ())

    def roll_back(self, step: int) -> None:
        """Forget all that came after `step`, so that each step is recorded once."""
        self.checkpoints.roll_back(step)
        self.scores.roll_back(step)
        rows = (row for row in files.read_jsonl(self.metrics_file) if row.get("step", 0) <= step)
        files.write_atomic(self.metrics_file, b"".join(orjson.dumps(row) + b"\n" for row in rows))

    def events(self) -> list[dict[str, Any]]:
        return [event for event in files.read_jsonl(self.attempts_file) if "event" in event]

    def history(self) -> History:
        history = History(self.events() if self.path.is_dir() else [])
        with suppress(OSError, KeyError):
            if not self.path.samefile(history.submitted["folder"]):  # this is a copy, and the job is the original's
                history.submitted, history.job_id, history.awaits_attempt = {}, None, False
        return history

    def note_submission(self, job_id: str, ranks: int) -> None:
        self.note_attempt("submitted", job_id=job_id, ranks=ranks, folder=str(self.path.resolve()))

    def note_attempt(self, event: str, **facts: Any) -> None:
        now = datetime.now(UTC).isoformat(timespec="seconds")
        files.append_jsonl(self.attempts_file, {"event": event, "time": now, **facts})

    def note_recovery(self, found: Verdict, action: str, message: str, **facts: Any) -> None:
        self.note_attempt("recovery", cause=found.cause, action=action, message=message, verdict=found, **facts)

    def slurm_log(self, job_id: str) -> Path:
        return self.logs / f"slurm-{job_id}.log"

    def telemetry_files(self) -> dict[int, Path]:
        named = {path.stem.removeprefix("rank-"): path for path in self.ranks.glob("rank-*.jsonl")}
        return {int(number): path for number, path in named.items() if number.isdecimal()}

    def newest_telemetry(self) -> dict[int, dict[str, Any]]:
        """Each rank's last reading."""
        newest = {}
        for rank, path in self.telemetry_files().items():
            if rows := [row for row in files.tail_jsonl(path, 2**12) if "event" not in row]:
                newest[rank] = rows[-1]
        return newest

    def is_alive(self) -> bool:
        """Our own training holds the lock. Anybody else's program has only its watchers' signs of life."""
        if self.exists():
            return lock.is_claimed(self.path)
        return any(map(is_watching, self.live.glob("*/*.json")))

    def declared_verdict(self) -> Verdict | None:
        """What the last job's watchers agreed on, which they may not have lived to note."""
        with suppress(OSError, ValueError, TypeError):
            newest = max(self.live.iterdir(), key=lambda folder: folder.stat().st_mtime)
            found = stored_verdict(json.loads((newest / "verdict").read_bytes()))
            return found if found and found.cause != "healthy" else None
        return None


def is_watching(post: Path) -> bool:
    """Whether the watcher that rewrites this file in `.live` is still there."""
    with suppress(OSError, ValueError, KeyError):
        node = json.loads(post.read_bytes())
        vanished = node["machine"] == socket.gethostname() and not psutil.pid_exists(node["pid"])
        return not node["ended"] and not vanished and time.time() - post.stat().st_mtime < SILENT_SECONDS
    return False
