"""Which Slurm the tests use.

By default it is the 24.11 that `tests/get-slurm 24.11` has unpacked, or without that the one on PATH.
TEST_SLURM=22.05 chooses the other unpacked version, and TEST_SLURM=system the one on PATH.
"""

import os
import shutil
from pathlib import Path

import pytest

NEWEST = "24.11"
OLDEST = "22.05"
SYSTEM = "system"
SYSTEM_PATH = os.environ.get("PATH", os.defpath)


def unpacked_folder(version):
    """Return the folder into which tests/get-slurm unpacks this version."""
    if os.geteuid() == 0:
        cache = Path("/var/cache")
    else:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / f"rankwise-ci/slurm-{version}"


def default_version():
    """Return the version that a test gets unless it asks for one."""
    if os.environ.get("TEST_SLURM"):
        return os.environ["TEST_SLURM"]
    if os.environ.get("CI") or (unpacked_folder(NEWEST) / "bin").is_dir():
        return NEWEST
    return SYSTEM


def path_with(version):
    """Return a value for PATH on which this version's programs come first."""
    if version == SYSTEM:
        return SYSTEM_PATH
    return f"{unpacked_folder(version)}/bin:{SYSTEM_PATH}"


def find_slurm_program(program, version):
    """Return the path of one of this version's programs, or None."""
    if version == SYSTEM:
        return find_program(program)
    return shutil.which(program, path=unpacked_folder(version) / "bin")


def find_program(program):
    return shutil.which(program, path=f"{SYSTEM_PATH}:/usr/sbin")


def skip_or_fail(reason):
    """Skip a test that this machine cannot run. In CI, fail it instead."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)
