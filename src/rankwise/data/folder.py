"""The manifest of a token folder. The field names are a stored format: see docs/formats.md."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from rankwise.core import files
from rankwise.data.readers.input_file import InputFormat
from rankwise.data.stream import DTYPES, TokenFile
from rankwise.errors import UserError
from rankwise.store.tokens import MANIFEST

FORMAT = 1
CHAT_FORMAT = 2  # only a folder of chats has it, so that version 0.1.0 still reads every folder of plain text
CHAT_ROW_BYTES = 8  # after its tokens, a shard of chats has a table with a row for each chat

TrainOn = Literal["assistant", "last", "all"]


class Shard(BaseModel):
    file: str
    tokens: int
    documents: int
    max_id: int
    sha256: str
    trained: int | None = None  # how many of the tokens are trained. Only a shard of chats has it


class TokenizerIdentity(BaseModel):
    name: str
    fingerprint: str
    vocab: int
    eos: int


class InputIdentity(BaseModel):
    name: str
    bytes: int
    modified_ns: int


class ChatSettings(BaseModel):
    """How chats were turned into tokens. The template itself is stored with the folder's tokenizer."""

    train_on: TrainOn
    end_of_turn: list[int]  # the ids with which the assistant ends its answer, so generation stops at them
    template_sha256: str = ""  # it covers the special tokens too, which a template may write
    date: str | None = None  # the time that a template got, if it writes the date
    left_out: dict[str, int] = {}  # for each kind of text that the template does not write, the number of chats
    typed_markers: int = 0  # the number of chats that have a marker as ordinary text
    empty_answers: int = 0  # the number of chats that have one


class TokenManifest(BaseModel):
    """Store it with `exclude_none`, so that a folder of plain text has none of the fields for chats."""

    format: int = FORMAT
    dtype: Literal["uint16", "uint32"]
    tokenizer: TokenizerIdentity
    inputs: list[InputIdentity]
    text_field: str
    input_format: InputFormat | None = None  # the value of --format
    val_fraction: float
    text_sha256: str = ""
    engines: list[str] = []
    empty_documents: int = 0
    skipped_records: int = 0
    losses: dict[str, int] | None = None  # if the tokenizer has lost text: see `LossCheck`
    train: list[Shard] = []
    val: list[Shard] = []
    chats: ChatSettings | None = None

    def open_shards(self, folder: Path, shards: list[Shard]) -> list[TokenFile]:
        """Return the shards' files, and refuse one that is missing or has the wrong size."""
        dtype = DTYPES[self.dtype]
        token_files = [TokenFile(folder / shard.file, dtype, shard.tokens, sha256=shard.sha256) for shard in shards]
        for file, shard in zip(token_files, shards, strict=True):
            size = file.stamp.size if file.stamp else 0
            expected = file.tokens * file.dtype.itemsize
            if self.chats:
                expected += shard.documents * CHAT_ROW_BYTES
            if size != expected:
                raise UserError(
                    f"{file.path} has {size:,} of its {expected:,} bytes. "
                    "Copy the folder again, or remove it and tokenize again."
                )
        return token_files


def read_manifest(folder: Path) -> TokenManifest:
    """Read and validate a token folder's manifest."""
    path = folder / MANIFEST
    content = files.read_manifest(path, CHAT_FORMAT)
    try:
        return TokenManifest.model_validate(content)
    except ValidationError as error:
        field = ".".join(map(str, error.errors()[0]["loc"]))
        raise UserError(f"{path} has a bad or missing {field}. Tokenize the text again, into a new folder.") from None
