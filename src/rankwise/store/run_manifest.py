"""A run's run.json."""

from pathlib import Path

from pydantic import BaseModel, ValidationError

from rankwise.config import Config
from rankwise.core import files
from rankwise.errors import UserError

FORMAT = 1


class RunManifest(BaseModel):
    """What the run is. A resume is held against this, so editing config.toml cannot change a run unseen."""

    format: int = FORMAT
    id: str
    config: Config
    first_steps: int  # the length it was started with
    train_data: str  # fingerprints of the contents, so that data may move
    val_data: str | None
    tokenizer: str | None
    eos: int | None


def read_manifest(path: Path) -> RunManifest:
    content = files.read_json(path)
    files.check_format(content, path, FORMAT)
    try:
        return RunManifest.model_validate(content)
    except ValidationError as error:
        where = ".".join(map(str, error.errors()[0]["loc"]))
        raise UserError(f"{path} has a bad or unknown {where}. Restore it from a copy, or upgrade rankwise.") from None
