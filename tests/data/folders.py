"""Helpers for the data tests: making inputs, and reading token folders without the product's reader."""

import io
import json
import sys

import numpy as np
import pyarrow.feather
import pyarrow.parquet

from rankwise.config import DataConfig
from rankwise.data.corpus import open_corpus
from rankwise.tokenize import parts, plan

PART_BYTES = 20_000
SHARD_TOKENS = 6000
BYTES_EOS = 256
# The rankwise command, with the sizes of `use_small_parts`.
IN_SMALL_PARTS = (
    sys.executable,
    "-c",
    "import sys; from rankwise.tokenize import plan\n"
    f"plan.PART_BYTES, plan.SHARD_TOKENS = {PART_BYTES}, {SHARD_TOKENS}\n"
    "from rankwise.cli import main; sys.exit(main())",
)


def use_small_parts(monkeypatch):
    """Make a small input give many parts and shards."""
    monkeypatch.setattr(plan, "PART_BYTES", PART_BYTES)
    monkeypatch.setattr(plan, "SHARD_TOKENS", SHARD_TOKENS)
    monkeypatch.setattr(parts, "BATCHES_PER_THREAD", 1)


def manifest(folder):
    return json.loads((folder / "manifest.json").read_text())


def shards(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.npy")}


def stored_ids(folder, side="train"):
    content = manifest(folder)
    ids = []
    for shard in content[side]:
        ids += np.fromfile(folder / shard["file"], content["dtype"]).tolist()
    return ids


def texts_in(folder):
    """Return the training documents of a folder that was made with the tokenizer `bytes`."""
    texts = []
    document = []
    for token in stored_ids(folder):
        if token == BYTES_EOS:
            texts.append(bytes(document).decode())
            document = []
        else:
            document.append(token)
    return texts


def open_path(path, **settings):
    return open_corpus(DataConfig(path=str(path), **settings))


def all_ids(stream):
    return stream.read(0, len(stream)).tolist()


def columnar_file(columns, kind="parquet", rows_per_group=3):
    """Return the bytes of a Parquet file, a Feather file or an Arrow stream."""
    table = pyarrow.table(columns)
    file = io.BytesIO()
    if kind == "parquet":
        pyarrow.parquet.write_table(table, file, row_group_size=rows_per_group)
    elif kind == "feather":
        pyarrow.feather.write_feather(table, file, chunksize=rows_per_group)
    else:
        with pyarrow.ipc.new_stream(file, table.schema) as writer:
            writer.write_table(table, rows_per_group)
    return file.getvalue()
