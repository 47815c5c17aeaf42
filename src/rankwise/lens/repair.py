"""Setting aside the damaged files of a fit, so that the same command does their prompts again."""

from rankwise.lens import checkpoint
from rankwise.lens.folder import FitFolder


def set_aside_damaged(folder: FitFolder) -> None:
    """Check each checkpoint and the lens. The caller holds the lock, and no shard is running."""
    damaged_shards = [path for path in folder.shard_checkpoints() if checkpoint.set_aside_if_damaged(path)]
    checkpoint.set_aside_if_damaged(folder.checkpoint)
    checkpoint.set_aside_if_damaged(folder.lens)
    if damaged_shards and folder.shard_checkpoints() and folder.checkpoint.exists():
        checkpoint.set_aside(folder.checkpoint)  # it is the sum of the shards as they were, and is written again
