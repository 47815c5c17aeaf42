"""The folder to which a user's own model is exported: its weights, its code, and the arguments that build it."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from rankwise.config import Config
from rankwise.core import files, user_code
from rankwise.core.console import printable
from rankwise.errors import UserError, first_line
from rankwise.own_code import kept, trust
from rankwise.store.run import RunFolder

FORMAT = 1
DESCRIPTION = "build.json"
CODE = "code"


class Description(BaseModel):
    """The contents of build.json."""

    format: int = FORMAT
    code: str  # as in model.code. A file's path starts in the folder code/
    arguments: dict[str, Any]  # all keyword arguments for that code
    seed: int  # with which the model was built
    signature: str | None = None  # by the user who exported it


@dataclass(frozen=True)
class OwnExport:
    """An exported model of the user's own class."""

    folder: Path
    description: Description

    @property
    def config(self) -> Config:
        """The settings that build the model."""
        arguments = _store_none(self.description.arguments)
        data = {"seq_len": arguments.pop("seq_len")}
        spec = user_code.parse_spec(self.description.code)
        if spec.file:
            spec = user_code.CodeSpec(str(self.folder / CODE / spec.place), spec.name)
        model = {"code": str(spec), "vocab": arguments.pop("vocab"), "args": arguments}
        return Config.model_validate({"model": model, "data": data, "train": {"seed": self.description.seed}})

    def identity(self) -> dict[str, Any]:
        """Return all that decides which code runs."""
        folder = self.folder / CODE
        paths = [path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
        digests = {path.relative_to(folder).as_posix(): files.sha256(path) for path in paths}
        return {"code": self.description.code, "arguments": self.description.arguments, "files": digests}


def is_own_export(folder: Path) -> bool:
    """Tell whether a folder is the export of a user's own class."""
    return (folder / DESCRIPTION).is_file() and not (folder / "config.json").exists()


def open_own_export(folder: Path, *, trust_code: bool) -> OwnExport:
    """Open an export without running its code. Refuse one that the user has neither made nor trusted."""
    file = folder / DESCRIPTION
    try:
        export = OwnExport(folder.absolute(), Description.model_validate(files.read_manifest(file, FORMAT)))
        code = export.config.model.code
    except (ValidationError, ValueError, KeyError) as error:
        raise UserError(f"{file} is damaged ({first_line(error)}). Export the run again.") from None
    if not trust_code and not trust.is_signed(export.identity(), [export.description.signature or ""]):
        raise UserError(
            f"{folder} has Python code ({printable(str(code))}), and it was changed, or was not exported from your "
            f"account on this system. Such code can do all that you can do. Read {file} and the files in "
            f"{folder / CODE}. If you trust them, add --trust-code (in Python, trust_code=True)."
        )
    return export


def identify_run(run: RunFolder) -> dict[str, Any]:
    """Return the `identity` that the export of a run's own model has."""
    description, code_files = _describe_run(run)
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in code_files.items()}
    return {"code": description.code, "arguments": description.arguments, "files": digests}


def _store_none(value: Any) -> Any:
    """Return arguments as a run's settings hold them."""
    if isinstance(value, dict):
        return {name: _store_none(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_store_none(item) for item in value]
    return user_code.NONE if value is None else value


def _describe_run(run: RunFolder) -> tuple[Description, dict[str, bytes]]:
    """Return the description of a run's own model, and the files of its code. An installed library has none."""
    manifest = run.manifest()
    config = manifest.config
    assert config.model.code is not None
    spec = user_code.parse_spec(config.model.code)
    code_files = {}
    if "model.code" in manifest.code:
        source = kept.read_copy(run, manifest.code["model.code"])
        spec = user_code.CodeSpec(source.entry, spec.name)
        code_files = source.files
    arguments = {"vocab": config.model.vocab, "seq_len": config.data.seq_len}
    arguments |= user_code.restore_none(config.model.args)
    return Description(code=str(spec), arguments=arguments, seed=config.train.seed), code_files


def write_code(run: RunFolder, folder: Path) -> OwnExport:
    """Write build.json and the code of a run that the user trusts."""
    description, code_files = _describe_run(run)
    for name, content in code_files.items():
        file = folder / CODE / name
        file.parent.mkdir(parents=True, exist_ok=True)
        files.write_atomic(file, content)
    export = OwnExport(folder, description)
    description.signature = trust.sign(export.identity())
    files.write_json(folder / DESCRIPTION, description.model_dump())
    return export
