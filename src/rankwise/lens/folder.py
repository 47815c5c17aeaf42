"""A fit's folder, and the plan in it that tells each shard its work."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from rankwise import files
from rankwise.lens.prompts import Prompt
from rankwise.lens.sums import Origin

CHECKPOINT, LENS = "fit-checkpoint-fp32.pt", "lens-bf16.pt"
FORMAT = 1


class Plan(BaseModel):
    format: int = FORMAT
    model: str  # an absolute path, so that a node needs no hub
    tokenizer: str | None
    origin: Origin
    device: str | None
    dtype: str | None
    dim_batch: int | None
    checkpoint_every: int
    until_error: float | None
    shards: list[list[Prompt]]
    too_long: dict[str, str] = {}  # the ids of the prompts that --skip-longer-than keeps from the shards, and why


@dataclass(frozen=True)
class Folder:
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

    def log(self, name: str) -> Path:
        return self.path / "logs" / f"{name}.log"

    def shard(self, number: int) -> "Folder":
        return Folder(self.path / f"shard-{number}")

    def shards(self) -> list["Folder"]:
        numbers = (path.name.removeprefix("shard-") for path in self.path.glob("shard-*"))
        return [self.shard(number) for number in sorted({int(text) for text in numbers if text.isdecimal()})]

    def shard_checkpoints(self) -> list[Path]:
        return [shard.checkpoint for shard in self.shards() if shard.checkpoint.exists()]

    def write_plan(self, plan: Plan) -> None:
        files.write_atomic(self.plan_file, plan.model_dump_json())

    def plan(self) -> Plan:
        content = files.read_manifest(self.plan_file, FORMAT)
        return Plan.model_validate(content)
