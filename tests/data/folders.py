"""Reading token folders without the product's reader, and making small inputs into many parts and shards."""

import json
import sys

import numpy as np

from rankwise.tokenize import parts, plan

PART_BYTES, SHARD_TOKENS = 20_000, 6000
IN_SMALL_PARTS = (
    sys.executable,
    "-c",
    "import sys; from rankwise.tokenize import plan\n"
    f"plan.PART_BYTES, plan.SHARD_TOKENS = {PART_BYTES}, {SHARD_TOKENS}\n"
    "from rankwise.cli import main; sys.exit(main())",
)


def use_small_parts(patch):
    patch.setattr(plan, "PART_BYTES", PART_BYTES)
    patch.setattr(plan, "SHARD_TOKENS", SHARD_TOKENS)
    patch.setattr(parts, "BATCHES_A_THREAD", 1)


def manifest(folder):
    return json.loads((folder / "manifest.json").read_text())


def shards(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.npy")}


def stored(folder, side="train"):
    dtype, listed = manifest(folder)["dtype"], manifest(folder)[side]
    return [token for shard in listed for token in np.fromfile(folder / shard["file"], dtype).tolist()]


def texts_in(folder):
    """Of a folder made with `bytes`."""
    return bytes(0xFF if token == 256 else token for token in stored(folder)).decode("latin-1").split("\xff")[:-1]
