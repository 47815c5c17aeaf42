"""The format of run.json, which identifies a run and records its settings."""

from pathlib import Path

from pydantic import BaseModel, ValidationError

from rankwise.config import Config
from rankwise.core import files
from rankwise.errors import UserError

FORMAT = 1


class RunManifest(BaseModel):
    """A resume is compared with this, so that an edit of config.toml cannot change a run unnoticed."""

    format: int = FORMAT
    id: str
    config: Config
    first_steps: int  # the length that the run was started with
    # These three are fingerprints of the contents, so that the data may be moved.
    train_data: str
    val_data: str | None
    tokenizer: str | None
    eos: int | None


def read_manifest(path: Path) -> RunManifest:
    """Read and check a run.json."""
    content = files.read_json(path)
    files.check_format(content, path, FORMAT)
    try:
        return RunManifest.model_validate(content)
    except ValidationError as error:
        key = ".".join(str(part) for part in error.errors()[0]["loc"])
        raise UserError(f"{path} has a bad or unknown {key}. Restore it from a copy, or upgrade rankwise.") from None
