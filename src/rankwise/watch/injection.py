"""Getting the probe into every Python process that a job starts, with a temporary folder and a few variables."""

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
from rankwise.watch.probe import hooks, identity, reporter
from rankwise.watch.probe.profiles import ProfileSettings
from rankwise.watch.process_tree import MARK

PROBE_PACKAGE = "_rankwise_probe"  # probe/startup.py imports the copy by this name
MIN_FREE_SHM_BYTES = 2**24
MAX_PATIENCE_SECONDS = 30


@contextmanager
def probe_folder() -> Iterator[Path]:
    """Create a temporary folder with a copy of the probe. The ranks post their states in it too."""
    with tempfile.TemporaryDirectory(prefix="rankwise-", dir=_choose_parent(), ignore_cleanup_errors=True) as name:
        folder = Path(name)
        (folder / PROBE_PACKAGE).mkdir()
        for file in Path(hooks.__file__).parent.glob("*.py"):
            if file.name == "startup.py":
                shutil.copyfile(file, folder / "sitecustomize.py")
            else:
                shutil.copyfile(file, folder / PROBE_PACKAGE / file.name)
        yield folder


def build_environment(folder: Path, options: WatchOptions, profiles: Path) -> dict[str, str]:
    """Return our own environment, with the variables that start the probe in `folder`."""
    variables = dict(os.environ)
    # We may ourselves be running under another watcher.
    variables.pop(hooks.PROFILE, None)
    variables.pop(identity.CLAIMED, None)

    search_path = [str(folder)]
    if variables.get("PYTHONPATH"):
        search_path.append(variables["PYTHONPATH"])
    variables["PYTHONPATH"] = os.pathsep.join(search_path)
    variables.setdefault("PYTHONUNBUFFERED", "1")  # the last lines of a killed rank are the most important ones
    variables[MARK] = str(folder)
    variables[reporter.PATIENCE] = str(min(options.stall_after / 2, MAX_PATIENCE_SECONDS))

    settings = _prepare_profiling(options, profiles)
    if settings:
        variables[hooks.PROFILE] = json.dumps(settings._asdict())
    return variables


def _choose_parent() -> str | None:
    """Return /dev/shm if it has room, because the ranks write all the time. Containers usually see it too."""
    with ignore(OSError):
        if os.access("/dev/shm", os.W_OK) and shutil.disk_usage("/dev/shm").free > MIN_FREE_SHM_BYTES:
            return "/dev/shm"
    return None


def _prepare_profiling(options: WatchOptions, profiles: Path) -> ProfileSettings | None:
    """Create the folder for the profiles and return the settings for the ranks, or None if there is no profiler."""
    if options.profile is None:
        return None
    nsys = find_nsys()
    if options.profile == "nsys" and nsys is None:
        warn_signed("nsys is not on PATH, so the job runs without a profile. Load its module first.")
        return None
    profiles.mkdir(exist_ok=True)
    return ProfileSettings(
        tool=options.profile,
        folder=str(profiles.absolute()),
        ranks=options.profile_ranks,
        steps=options.profile_steps,
        nsys=nsys or "",
        gpu_metrics=options.node_collects_gpu_metrics(),
    )
