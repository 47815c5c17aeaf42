"""Where a Slurm job's ranks keep what Inductor and Triton have compiled: in a folder of this user and this node.

Triton's cache is not safe for writers on several nodes, and by default it lies in the home folder, which they share.
"""

import os
import socket
import stat
import tempfile
from pathlib import Path

from rankwise.errors import ignore

SCRATCH = "RANKWISE_SCRATCH"  # the site's `scratch`, from the job's script
FOLDERS = {"TORCHINDUCTOR_CACHE_DIR": "inductor", "TRITON_CACHE_DIR": "triton"}


def on_this_node() -> dict[str, str]:
    """Return the variables to set before torch compiles. Those that the user has set are left out."""
    if "SLURM_JOB_ID" not in os.environ:
        return {}
    parent = Path(os.environ.get(SCRATCH) or tempfile.gettempdir())
    unset = {}
    for variable, name in FOLDERS.items():
        value = os.environ.get(variable, "")
        if value.endswith(f"/rankwise-cache/{name}"):  # a script of version 0.1.0 names one folder for all nodes
            parent = Path(value).parent.parent
        elif value:
            continue
        unset[variable] = name
    if not unset:
        return {}
    try:
        folder = _private_folder(parent)
    except OSError:  # a job that compiles nothing must not fail for this
        return {}
    return {variable: str(folder / name) for variable, name in unset.items()}


def _private_folder(parent: Path) -> Path:
    """Make a folder that nobody else can write to, since the ranks run the code that they find in it."""
    folder = parent / f"rankwise-cache-{os.getuid()}-{socket.gethostname()}"
    parent.mkdir(parents=True, exist_ok=True)
    with ignore(FileExistsError):
        folder.mkdir(mode=0o700)
    found = folder.lstat()
    others_may_write = found.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    if stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not others_may_write:
        return folder
    return Path(tempfile.mkdtemp(prefix=f"{folder.name}-", dir=parent))
