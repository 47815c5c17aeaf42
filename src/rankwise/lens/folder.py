"""A fit's folder, and the plan in it that tells each shard its work."""

from pydantic import BaseModel

from rankwise.core import files
from rankwise.lens.accumulator import Origin
from rankwise.lens.prompts import Prompt
from rankwise.store.lens import LensFolder

FORMAT = 1


class FitPlan(BaseModel):
    format: int = FORMAT
    model: str  # an absolute path, so that a node needs no hub
    tokenizer: str | None
    origin: Origin
    device: str | None
    dtype: str | None
    dim_batch: int | None
    checkpoint_every: int
    until_error: float | None
    prompts: int  # of the whole fit, with those that are done
    shards: list[list[Prompt]]
    too_long: dict[str, str] = {}  # the ids of the prompts that --skip-longer-than keeps from the shards, and why


class FitFolder(LensFolder):
    def write_plan(self, plan: FitPlan) -> None:
        files.write_atomic(self.plan_file, plan.model_dump_json())

    def plan(self) -> FitPlan:
        content = files.read_manifest(self.plan_file, FORMAT)
        return FitPlan.model_validate(content)
