"""Reading what W&B's offline client has stored."""

import json
import struct

WANDB_HEADER_BYTES = 7
WANDB_BLOCK_BYTES = 32768


def wandb_variables(folder):
    """Return the variables that keep W&B's own files in this folder."""
    return {f"WANDB_{name}_DIR": str(folder / name) for name in ("CACHE", "CONFIG", "DATA")}


def wandb_records(folder):
    """Yield the protobuf records in the offline client's file: a header, then blocks of fragments with headers."""
    content = next(folder.glob("*.wandb")).read_bytes()
    position = WANDB_HEADER_BYTES
    record = b""
    while position + WANDB_HEADER_BYTES <= len(content):
        _, length, kind = struct.unpack_from("<IHB", content, position)
        position += WANDB_HEADER_BYTES
        record += content[position : position + length]
        position += length
        left_in_block = -position % WANDB_BLOCK_BYTES
        if left_in_block < WANDB_HEADER_BYTES:
            position += left_in_block
        if kind in (1, 4):  # a complete record, or its last fragment
            yield record
            record = b""


def wandb_losses(folder):
    """Return the loss of each step that W&B's offline client has stored."""
    from wandb.proto.wandb_internal_pb2 import Record

    losses = {}
    for record in wandb_records(folder):
        items = Record.FromString(record).history.item
        row = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}
        if row:
            losses[row["_step"]] = row["loss"]
    return losses


def wandb_exit_codes(run):
    """Return the exit code of each attempt. W&B shows 0 as Finished, 1 as Failed and 255 as Killed."""
    from wandb.proto.wandb_internal_pb2 import Record

    folders = sorted(run.glob("wandb/offline-run-*"))
    records = [Record.FromString(record) for folder in folders for record in wandb_records(folder)]
    return [record.exit.exit_code for record in records if record.HasField("exit")]
