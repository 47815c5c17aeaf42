"""Getting the probe into every Python that a job starts: a private folder on this node, and a few variables."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rankwise.core.console import warn_signed
from rankwise.errors import ignore
from rankwise.watch.options import WatchOptions, find_nsys
from rankwise.watch.probe import hooks, place, reporter
from rankwise.watch.process_tree import MARK

ROOM = 2**24
PATIENCE_SECONDS = 30


@contextmanager
def probe_folder() -> Iterator[Path]:
    """In memory if there is room, as the ranks write to it all the time. Containers usually see /dev/shm too."""
    parent = None
    with ignore(OSError):
        if os.access("/dev/shm", os.W_OK) and shutil.disk_usage("/dev/shm").free > ROOM:
            parent = "/dev/shm"
    with tempfile.TemporaryDirectory(prefix="rankwise-", dir=parent, ignore_cleanup_errors=True) as name:
        folder, source = Path(name), Path(hooks.__file__).parent
        (folder / "_rankwise_probe").mkdir()
        for file in source.glob("*.py"):
            copy = "sitecustomize.py" if file.name == "startup.py" else f"_rankwise_probe/{file.name}"
            shutil.copyfile(file, folder / copy)
        yield folder


def environment(folder: Path, options: WatchOptions, profiles: Path) -> dict[str, str]:
    """Ours, with the probe added."""
    variables = {name: value for name, value in os.environ.items() if name not in (hooks.PROFILE, place.CLAIMED)}
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, (str(folder), os.environ.get("PYTHONPATH"))))
    variables.setdefault("PYTHONUNBUFFERED", "1")  # a killed rank's last lines are the ones that matter
    variables[MARK] = str(folder)
    variables[reporter.PATIENCE] = str(min(options.stall_after / 2, PATIENCE_SECONDS))
    nsys = find_nsys()
    if options.profile == "nsys" and nsys is None:
        warn_signed("nsys is not on PATH, so the job runs without a profile. Load its module first.")
    elif options.profile:
        profiles.mkdir(exist_ok=True)
        variables[hooks.PROFILE] = json.dumps(
            {
                "tool": options.profile,
                "folder": str(profiles.absolute()),
                "ranks": options.profile_ranks,
                "steps": options.profile_steps,
                "nsys": nsys,
                "gpu_metrics": options.collects_here(),
            }
        )
    return variables
