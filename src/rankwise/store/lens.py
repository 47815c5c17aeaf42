"""The folder of a lens fit, as far as it can be read without torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar, Self

from rankwise.core import lock
from rankwise.store.array_job import ArrayFolder
from rankwise.store.events import EndState
from rankwise.verdict import CauseId

CHECKPOINT = "fit-checkpoint-fp32.pt"
LENS = "lens-bf16.pt"
LESS_GPU_MEMORY = "Lower --dim-batch, or add --skip-longer-than."


class LensFolder(ArrayFolder):
    """Once there are shards, they are the record of what is done, and the checkpoint at the top is their sum."""

    kind = "lens"
    activity = "The fit"
    worker = "rankwise.lens.worker"
    unit = "prompts"
    task_prefix = "shard"
    total_key = "prompts"
    resume_advice = "Run the same command to finish the fit."
    fixes: ClassVar[Mapping[CauseId, str]] = {
        CauseId.CUDA_OOM: LESS_GPU_MEMORY,
        CauseId.CUDA_FRAGMENTATION: LESS_GPU_MEMORY,
        CauseId.HOST_OOM: "Lower --ranks or --dim-batch, or raise the site's memory_per_gpu.",
        CauseId.TIME_LIMIT: "Raise --time if no prompt was finished in it.",
        CauseId.RANK_STALLED: "Check the GPU and the file system. If a step is really so slow, raise --stall-after.",
    }

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.attempt_file = path / "fit-attempt.json"
        self.jobs_file = path / "fit-jobs.json"
        self.array_script = path / "fit-shards.sbatch"
        self.merge_script = path / "fit-merge.sbatch"
        self.saved_folder = path / "fit-progress"
        self.plan_file = path / "fit-plan.json"
        self.checkpoint = path / CHECKPOINT
        self.lens = path / LENS
        self.enough = path / "fit-enough"  # the shard that finds --until-error met makes it, for the others to see

    def is_job(self) -> bool:
        return self.attempt_file.is_file()

    def is_finished(self) -> bool:
        attempt = self.attempt()
        return attempt is not None and attempt.ending is EndState.FINISHED

    def is_running(self) -> bool:
        return any(lock.is_claimed(folder.path) for folder in (self, *self.shards()))

    def shard(self, number: int) -> Self:
        return type(self)(self.path / f"shard-{number}")

    def shards(self) -> list[Self]:
        suffixes = (path.name.removeprefix("shard-") for path in self.path.glob("shard-*"))
        numbers = {int(suffix) for suffix in suffixes if suffix.isdecimal()}
        return [self.shard(number) for number in sorted(numbers)]

    def shard_checkpoints(self) -> list[Path]:
        return [shard.checkpoint for shard in self.shards() if shard.checkpoint.exists()]
