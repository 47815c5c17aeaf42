"""Where the ranks of a Slurm job keep what Inductor and Triton compile: in a folder for this user and this node.

Triton's cache is not safe when several nodes write to it. By default it is in the home folder, which all nodes share.
"""

import os
import socket
import stat
import tempfile
from pathlib import Path

from rankwise.core.console import log
from rankwise.errors import ignore
from rankwise.slurm import env

SCRATCH = "RANKWISE_SCRATCH"  # the job's script sets this variable to the site's `scratch`
FOLDERS = {"TORCHINDUCTOR_CACHE_DIR": "inductor", "TRITON_CACHE_DIR": "triton"}


def cache_variables() -> dict[str, str]:
    """Return the variables to set before torch compiles. Those that the user has set are left out."""
    if env.job_id() is None:
        return {}
    parent = Path(os.environ.get(SCRATCH) or tempfile.gettempdir())
    variables = []
    for variable, name in FOLDERS.items():
        value = os.environ.get(variable, "")
        if not value:
            variables.append(variable)
        elif value.endswith(f"/rankwise-cache/{name}"):  # a script of version 0.1.0 names one folder for all nodes
            variables.append(variable)
            parent = Path(value).parent.parent
    if not variables:
        return {}
    try:
        folder = _make_private_folder(parent)
    except OSError as error:  # the job may compile nothing, so this must not end it
        log.debug("Cannot create a compile cache in %s: %s", parent, error)
        return {}
    return {variable: str(folder / FOLDERS[variable]) for variable in variables}


def _make_private_folder(parent: Path) -> Path:
    """Make a folder that nobody else can write to, because the ranks run the code that they find in it."""
    folder = parent / f"rankwise-cache-{os.getuid()}-{socket.gethostname()}"
    parent.mkdir(parents=True, exist_ok=True)
    with ignore(FileExistsError):
        folder.mkdir(mode=0o700)
    info = folder.lstat()
    is_our_folder = stat.S_ISDIR(info.st_mode) and info.st_uid == os.getuid()
    others_can_write = info.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    if is_our_folder and not others_can_write:
        return folder
    return Path(tempfile.mkdtemp(prefix=f"{folder.name}-", dir=parent))
