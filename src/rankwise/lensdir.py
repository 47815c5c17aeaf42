"""A lens fit's folder, as far as it can be read without torch: its names, and how the latest attempt stands."""

import shutil
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Literal, Self

from rankwise import files, lock
from rankwise.errors import UserError
from rankwise.history import stored_verdict
from rankwise.verdict import Verdict

CHECKPOINT, LENS = "fit-checkpoint-fp32.pt", "lens-bf16.pt"
FORMAT = 1
Ending = Literal["finished", "stopped", "failed"]


@dataclass(frozen=True)
class FitAttempt:
    prompts: int  # of the whole fit
    shards: list[int] = field(default_factory=list)  # the prompts that were dealt to each
    log_starts: list[int] = field(default_factory=list)  # where this attempt begins in each one's log
    ending: Ending | None = None  # None if nobody saw it end
    verdict: Verdict | None = None


@dataclass(frozen=True)
class LensDir:
    """Once there are shards, they are the record of what is done, and the checkpoint at the top is their sum."""

    path: Path

    @property
    def checkpoint(self) -> Path:
        return self.path / CHECKPOINT

    @property
    def lens(self) -> Path:
        return self.path / LENS

    @property
    def enough(self) -> Path:
        """Left by the shard that finds --until-error met, for the others to see."""
        return self.path / "fit-enough"

    @property
    def plan_file(self) -> Path:
        return self.path / "fit-plan.json"

    @property
    def jobs_file(self) -> Path:
        return self.path / "fit-jobs.json"

    @property
    def attempt_file(self) -> Path:
        return self.path / "fit-attempt.json"

    @property
    def stop_file(self) -> Path:
        """Left by `rankwise stop`, until the fit is started again."""
        return self.path / "stop-requested"

    @property
    def _progress(self) -> Path:
        return self.path / "fit-progress"

    def log(self, name: str) -> Path:
        return self.path / "logs" / f"{name}.log"

    def shard(self, number: int) -> Self:
        return type(self)(self.path / f"shard-{number}")

    def shards(self) -> list[Self]:
        numbers = (path.name.removeprefix("shard-") for path in self.path.glob("shard-*"))
        return [self.shard(number) for number in sorted({int(text) for text in numbers if text.isdecimal()})]

    def shard_checkpoints(self) -> list[Path]:
        return [shard.checkpoint for shard in self.shards() if shard.checkpoint.exists()]

    def is_ours(self) -> bool:
        return self.attempt_file.is_file()

    def is_alive(self) -> bool:
        return any(lock.is_claimed(folder.path) for folder in (self, *self.shards()))

    def attempt(self) -> FitAttempt:
        found = files.read_manifest(self.attempt_file, FORMAT)
        try:
            verdict = stored_verdict(found["verdict"])
            return FitAttempt(found["prompts"], found["shards"], found["log_starts"], found["ending"], verdict)
        except (KeyError, TypeError):
            raise UserError(f"{self.attempt_file} is damaged. Remove it; no prompt is lost by that.") from None

    def note_start(self, prompts: int, shards: list[int]) -> None:
        shutil.rmtree(self._progress, ignore_errors=True)
        self.jobs_file.unlink(missing_ok=True)
        logs = [self.log(f"shard-{number}") for number in range(len(shards))]
        self._note(FitAttempt(prompts, shards, [log.stat().st_size if log.exists() else 0 for log in logs]))

    def note_saved(self, number: int, prompts: int) -> None:
        """That many of those dealt to this shard are in its checkpoint."""
        self._progress.mkdir(exist_ok=True)
        files.write_atomic(self._progress / str(number), str(prompts))

    def saved(self, number: int) -> int:
        with suppress(OSError, ValueError):
            return int((self._progress / str(number)).read_text())
        return 0

    def note_finished(self, prompts: int) -> None:
        with suppress(OSError, UserError):
            if self.attempt() == FitAttempt(prompts, ending="finished"):
                return
        self._note(FitAttempt(prompts, ending="finished"))
        shutil.rmtree(self._progress, ignore_errors=True)

    def note_end(self, ending: Ending, verdict: Verdict | None = None) -> None:
        with suppress(OSError, UserError):  # the disk may be full, and then that is the error to report
            self._note(replace(self.attempt(), ending=ending, verdict=verdict))

    def _note(self, attempt: FitAttempt) -> None:
        files.write_json(self.attempt_file, {"format": FORMAT, **asdict(attempt)})
