"""The format of run.json, which identifies a run and records its settings."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ValidationError, model_validator

from rankwise.config import Config
from rankwise.core import files
from rankwise.errors import UserError
from rankwise.store.fork import BEGINNING, DataPosition, Fork

FORMAT = 1


def _check_inner_path(text: str) -> str:
    if Path(text).is_absolute() or ".." in Path(text).parts or "\0" in text:
        raise ValueError("should be a path inside the run's folder")
    return text


InnerPath = Annotated[str, AfterValidator(_check_inner_path)]


class KeptFiles(BaseModel):
    """The run's copy of the files that one setting needs."""

    folder: InnerPath  # within RUN/code
    entry: InnerPath  # the file that the setting names, within that folder
    files: dict[InnerPath, str]  # the SHA-256 of each file

    @model_validator(mode="after")
    def _require_entry(self) -> Self:
        if self.entry not in self.files:
            raise ValueError("should list its entry among its files")
        return self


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
    one_chat_per_row: bool = False  # the run has chats, and its model cannot keep packed ones apart
    code: dict[str, KeptFiles] = {}  # by the key of the setting, such as model.code
    signatures: list[str] = []  # of the code, by those who trust it
    fork: Fork | None = None  # only a branch has one

    @property
    def position(self) -> DataPosition:
        """Where the run's batches count from."""
        return self.fork.position if self.fork else BEGINNING

    def tokens_at(self, step: int) -> int:
        """Count the tokens that the model has been trained on after a step."""
        return count_tokens(self.config, self.fork, step)


def count_tokens(config: Config, fork: Fork | None, step: int) -> int:
    """Count the tokens of a run up to a step, with those that its parent took before the fork."""
    if fork is None:
        return step * config.tokens_per_step
    return fork.tokens + (step - fork.step) * config.tokens_per_step


def parse_manifest(content: dict[str, Any], path: Path) -> RunManifest:
    """Check the content of a run.json."""
    files.check_format(content, path, FORMAT)
    try:
        return RunManifest.model_validate(content)
    except ValidationError as error:
        key = ".".join(str(part) for part in error.errors()[0]["loc"])
        raise UserError(
            f"{path} has a bad or unknown {key}. If a newer rankwise wrote it, upgrade. "
            "Otherwise remove the file: each checkpoint has a copy."
        ) from None
