"""A fake NVIDIA driver. The real ctypes and pynvml code loads it in place of the real one."""

import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest


@pytest.fixture
def fake_driver(tmp_path_factory):
    """Build the driver. `env` gives it to a job. Creating a file such as `faults / "ecc-2"` gives GPU 2 that fault."""
    folder = tmp_path_factory.mktemp("driver")
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        source = Path(__file__).with_suffix(".c")
        subprocess.run(["gcc", "-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", folder / name, source], check=True)
    env = {"LD_LIBRARY_PATH": str(folder), "LD_PRELOAD": str(folder / "libcuda.so.1"), "FAKE_GPU_FAULTS": str(folder)}
    return SimpleNamespace(env=env, faults=folder)
