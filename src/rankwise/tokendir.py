"""The names in a token folder, for `status` too, which has no time to import what reads them."""

from pathlib import Path

MANIFEST = "manifest.json"
UNFINISHED = "tokenize.unfinished"  # the folder that holds all work until the manifest is written
JOBS = f"{UNFINISHED}/jobs.json"
STOPPED = f"{UNFINISHED}/stop-requested"  # left by `rankwise stop`, until the work is started again
MERGE_LOG = "logs/merge.log"


def is_begun(path: Path) -> bool:
    return (path / UNFINISHED).is_dir()


def is_ours(path: Path) -> bool:
    """Begun or finished. Checkpoints and other tools have a manifest.json too."""
    return is_begun(path) or ((path / MANIFEST).is_file() and (path / "train-00000.npy").is_file())
