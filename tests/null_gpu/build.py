"""Compile the null GPU for one installation of torch, once."""

import fcntl
import hashlib
import os
import re
import subprocess
from functools import cache
from pathlib import Path

STUB = Path(__file__).parent / "stub"
LIBRARY = "libcuda.so.1"
OTHER_NAMES = ("libcuda.so", "libnvidia-ml.so.1")
CUDA_HEADERS = "nvidia/cu13/include"
TRITON_HEADERS = "triton/backends/nvidia/include"  # has the crt/ folder that NVIDIA's wheel lacks

# The calls of torch that the library takes over. The real runtime still registers torch's kernels, which needs no GPU.
TAKEN_OVER = re.compile(r"cuda[A-Z]|__cuda(GetKernel|Launch|Push|Pop)|cu[A-Z]|cublas|cusolver|cusparse|nccl")

MAKE_HANDLE = "*(void **)first = new_handle(); return 0;"
# The body of an entry point that stub/ does not define. The first pattern that matches its whole name decides.
# Patterns, unlike a list, also catch the variants that another version of torch calls.
GENERATED = {
    r"(__)?cudaLaunch\w*Kernel\w*|cudaGraphLaunch": "return launch(ATEN);",
    r"cuLaunch\w*Kernel\w*|cuGraphLaunch\w*": "return launch(TRITON);",
    r"cu(da)?Mem(cpy|set)\w*|cublas[GS]et(Matrix|Vector)\w*": "return launch(COPY);",
    r"cu(da)?(Device|Ctx|Stream|Event)Synchronize\w*": "return wait_for_gpu();",
    r"cudaStreamCreate\w*|cuModule(Load\w*|GetFunction)|cuDevicePrimaryCtxRetain": MAKE_HANDLE,
    r"(cublas|cublasLt|cusolverDn|cusparse)Create(_v2)?": MAKE_HANDLE,
    r"cublas(Set|Get|Destroy)\w*|cublasLt(?!Matmul$)\w*": "return 0;",
    r"cusolverDn(Create|Destroy|Set|Get)\w*|\w*_bufferSize\w*": "return 0;",
    r"cublas\w*|cusolverDn\w*": "return launch(GEMM);",
    r"\w*": "return 0;",
}


@cache
def find_packages(python):
    """Return the folder that holds the CUDA 13 build of torch which `python` imports, or None if there is none."""
    if not Path(python).exists():
        return None
    code = "import importlib.util; print(importlib.util.find_spec('torch').origin)"
    found = subprocess.run([python, "-c", code], capture_output=True, text=True)
    if found.returncode:
        return None
    packages = Path(found.stdout.strip()).resolve().parent.parent
    return packages if (packages / CUDA_HEADERS).is_dir() else None


@cache
def build(python):
    """Return the folder of the library for the torch of `python`. Compile it first if the cache does not have it."""
    packages = find_packages(python)
    digest = hashlib.sha256()
    for path in [packages / "torch/version.py", Path(__file__), *sorted(STUB.iterdir())]:
        digest.update(path.read_bytes())
    folder = cache_folder() / digest.hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # pytest's workers all arrive here at once
        if not (folder / "ready").exists():
            _compile(packages, folder)
            (folder / "ready").touch()
    return folder


def cache_folder():
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rankwise-null-gpu"


def _compile(packages, folder):
    gcc = ["gcc", "-O1", "-Wall", "-Werror", "-fPIC", "-shared", f"-Wl,-soname,{LIBRARY}", "-o", folder / LIBRARY]
    gcc += ["-I", STUB, "-isystem", packages / CUDA_HEADERS, "-isystem", packages / TRITON_HEADERS]
    gcc += sorted(STUB.glob("*.c"))
    libraries = ["-ldl", "-lpthread"]

    subprocess.run([*gcc, *libraries], check=True)  # only to learn what stub/ defines
    missing = _entry_points(packages) - _symbols("--defined-only", folder / LIBRARY)
    lines = ['#include "null_gpu.h"', *map(_generate, sorted(missing))]
    (folder / "generated.c").write_text("\n".join(lines) + "\n")
    subprocess.run([*gcc, folder / "generated.c", *libraries], check=True)

    for name in OTHER_NAMES:
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to(LIBRARY)


def _entry_points(packages):
    """List what torch links to, and the whole driver API, which torch and Triton look up while they run."""
    linked = _symbols("--undefined-only", *(packages / "torch/lib").glob("*.so"))
    driver = re.findall(r"CUDAAPI (cu[A-Z]\w+)", (packages / CUDA_HEADERS / "cuda.h").read_text())
    return {*filter(TAKEN_OVER.match, linked), *driver, *(f"{name}_v2" for name in driver)}


def _symbols(which, *libraries):
    listing = subprocess.check_output(["nm", "--dynamic", which, *libraries], text=True)
    return set(re.findall(r" [A-Za-z] (\w+)", listing))


def _generate(name):
    body = next(body for pattern, body in GENERATED.items() if re.fullmatch(pattern, name))
    return f"int {name}(void *first) {{ {body} }}"
