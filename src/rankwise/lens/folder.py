"""A fit's folder, and the plan in it that gives each shard its work."""

from pydantic import BaseModel, ValidationError

from rankwise.core import files
from rankwise.errors import UserError, ignore
from rankwise.lens import checkpoint
from rankwise.lens.accumulator import Origin
from rankwise.lens.prompts import Prompt
from rankwise.store.lens import LensFolder

FORMAT = 1


class FitPlan(BaseModel):
    """The contents of fit-plan.json. A field with the name of a flag holds that flag's value."""

    format: int = FORMAT
    model: str  # an absolute path, so that a compute node needs no network
    tokenizer: str | None
    origin: Origin
    device: str | None
    dtype: str | None
    dim_batch: int | None
    checkpoint_every: int
    until_error: float | None
    prompts: int  # in the whole fit, including those that are done
    shards: list[list[Prompt]]  # the prompts that each shard has to do
    trust_code: bool = False
    too_long: dict[str, str] = {}  # the id of each prompt that --skip-longer-than leaves out, and the reason


class FitFolder(LensFolder):
    """Adds the plan, which cannot be read without torch."""

    def set_aside_damaged(self) -> None:
        """Rename each checkpoint or lens that is damaged, so that the fit does its prompts again."""
        damaged_shards = [path for path in self.shard_checkpoints() if checkpoint.set_aside_if_damaged(path)]
        checkpoint.set_aside_if_damaged(self.checkpoint)
        checkpoint.set_aside_if_damaged(self.lens)
        if damaged_shards and self.shard_checkpoints() and self.checkpoint.exists():
            checkpoint.set_aside(self.checkpoint)  # it is the sum of the shards as they were, and is written again

    def write_plan(self, plan: FitPlan) -> None:
        """Store the plan for the shards and the merge to read."""
        files.write_atomic(self.plan_file, plan.model_dump_json())

    def plan(self) -> FitPlan:
        """Read the plan of the latest start."""
        with ignore(FileNotFoundError, ValidationError):
            return FitPlan.model_validate(files.read_manifest(self.plan_file, FORMAT))
        raise UserError(f"{self.plan_file} is lost or damaged. The finished prompts are safe. {self.resume_advice}")
