"""The token folder's manifest."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from rankwise.core import files
from rankwise.data.stream import DTYPES, TokenFile
from rankwise.errors import UserError
from rankwise.store.tokens import MANIFEST

FORMAT = 1


class Shard(BaseModel):
    file: str
    tokens: int
    documents: int
    max_id: int
    sha256: str


class TokenizerIdentity(BaseModel):
    name: str
    fingerprint: str
    vocab: int
    eos: int


class Input(BaseModel):
    name: str
    bytes: int
    modified_ns: int


class TokenManifest(BaseModel):
    format: int = FORMAT
    dtype: Literal["uint16", "uint32"]
    tokenizer: TokenizerIdentity
    inputs: list[Input]
    text_field: str
    val_fraction: float
    text_sha256: str = ""
    engines: list[str] = []
    empty_documents: int = 0
    skipped_records: int = 0
    train: list[Shard] = []
    val: list[Shard] = []

    def files(self, folder: Path, shards: list[Shard]) -> list[TokenFile]:
        """The shards' files, which must be there in full."""
        found = [TokenFile(folder / shard.file, DTYPES[self.dtype], shard.tokens) for shard in shards]
        for file in found:
            size, expected = file.path.stat().st_size if file.path.exists() else 0, file.tokens * file.dtype.itemsize
            if size != expected:
                raise UserError(
                    f"{file.path} has {size:,} of its {expected:,} bytes. "
                    "Copy the folder again, or remove it and tokenize again."
                )
        return found


def read_manifest(folder: Path) -> TokenManifest:
    path = folder / MANIFEST
    content = files.read_manifest(path, FORMAT)
    try:
        return TokenManifest.model_validate(content)
    except ValidationError as error:
        where = ".".join(map(str, error.errors()[0]["loc"]))
        raise UserError(f"{path} has a bad or missing {where}. Tokenize the text again, into a new folder.") from None
