"""What a site check tries on each node. It runs under srun, in the site's Python."""

import importlib
import os
import shutil
import socket
import sys
import sysconfig
import tempfile
import time
from argparse import ArgumentParser, Namespace
from pathlib import Path

from rankwise.core import files
from rankwise.errors import UserError, first_line
from rankwise.sitecheck.findings import announce
from rankwise.sitecheck.leader import FIXES_IF_UNFINISHED
from rankwise.slurm import caches, env
from rankwise.train import network

PACKAGES = ("numpy", "torch", "tokenizers", "safetensors", "transformers")
FOLDER_SECONDS = 20  # for a file from one node to show on the others
POLL_SECONDS = 0.1
MEMORY_TOLERANCE = 0.1  # the driver keeps some of a GPU's memory
ALL_REDUCE_NUMBERS = 2**20
FOLDER_FIX = (
    "Keep your runs in a folder that every node can write to, and give that folder with --out. "
    "If `python` or `srun` starts a container, bind the folder into it."
)


def main() -> None:
    args = _parse_arguments()
    rank = env.number("PROCID")
    size = env.number("STEP_NUM_TASKS", 1)
    interface = args.host if network.is_loopback(args.host) else ""  # "" is all of them
    with socket.create_server((interface, 0)) as listener:  # only rank 0's is used
        port = _check_folder(args.out, rank, size, listener.getsockname()[1])
        if not _check_imports():
            sys.exit(1)
        has_gpu = _check_gpu(args.gpu_bytes)
        _check_compiler()
        if size == 1:
            announce("all-reduce", "skipped", "The job has only one node.")
        elif port is None:
            announce("all-reduce", "skipped", "The ranks find each other through the folder.")
        else:
            os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
            _check_all_reduce(args.host, port, listener, has_gpu=has_gpu)


def _parse_arguments() -> Namespace:
    parser = ArgumentParser()
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--host", required=True, help="the address of the first node")
    parser.add_argument("--gpu-bytes", type=int, help="a GPU's memory according to the site; 0 if it does not say")
    return parser.parse_args()


def _check_folder(folder: Path, rank: int, size: int, own_port: int) -> int | None:
    """Exchange a file with each other node. Return the port in rank 0's file, or None if the exchange fails."""
    names = [f"node-{env.job_id()}-{number}" for number in range(size)]
    try:
        if not folder.is_dir():
            announce("folder", "failed", f"The job's Python does not see {folder.parent}.", FOLDER_FIX)
            return None
        files.write_atomic(folder / names[rank], str(own_port))
        if not _wait_for_files(folder, names):
            summary = f"A file that another node writes in {folder.parent} is not here after {FOLDER_SECONDS} s."
            announce("folder", "failed", summary, FOLDER_FIX)
            return None
        port = int((folder / names[0]).read_text())
    except OSError as error:
        announce("folder", "failed", f"{files.explain(error)}.", FOLDER_FIX)
        return None

    scratch = Path(os.environ.get(caches.SCRATCH) or tempfile.gettempdir())
    try:
        scratch.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=scratch).close()
    except OSError as error:
        summary = f"{folder.parent} is shared, but compile caches cannot go to {scratch}: {error.strerror}."
        announce("folder", "warning", summary, "Set `scratch` to a folder on the node's own disk.")
    else:
        announce("folder", "ok", f"The login node and the job share {folder.parent}.")
    return port


def _wait_for_files(folder: Path, names: list[str]) -> bool:
    deadline = time.monotonic() + FOLDER_SECONDS
    while time.monotonic() < deadline:
        if {path.name for path in folder.iterdir()}.issuperset(names):  # NFS would remember that one name is missing
            return True
        time.sleep(POLL_SECONDS)
    return False


def _check_imports() -> bool:
    versions = []
    for name in PACKAGES:
        try:
            package = importlib.import_module(name)
        except Exception as error:
            summary = f"`import {name}` fails with {type(error).__name__}: {first_line(error)}."
            fix = f"Install {name} for {sys.executable}. In `setup`, load the modules that you had when you installed."
            announce("imports", "failed", summary, fix)
            return False
        versions.append(f"{name} {package.__version__}")
    announce("imports", "ok", f"{', '.join(versions)}.")
    return True


def _check_gpu(expected_bytes: int | None) -> bool:
    """Compute on this node's GPU, and compare it with the site's. Return whether it works."""
    import torch

    from rankwise.core import device

    if expected_bytes is None:
        announce("gpu", "skipped", "The site has gpus_per_node = 0.")
        return False
    try:
        problem = device.problem_with("cuda", local_rank=0)
    except UserError as error:  # its message has the fix
        announce("gpu", "failed", "This build of torch does not suit the GPU.", str(error))
        return False
    if problem:
        announce("gpu", "failed", f"No GPU works: {problem}.", _fix_for_no_gpu())
        return False

    name = device.name(torch.device("cuda"))
    gib = device.gpu_memory() / 2**30
    summary = f"torch {torch.__version__} computes on the {name} with {gib:.0f} GiB."
    fix = f'Write gpu = "{name}" and gpu_memory = "{device.gpu_memory() // 2**20}M" in the site file.'
    if not expected_bytes:
        announce("gpu", "warning", f"{summary} The site does not say that, so the memory check is off.", fix)
    elif abs(device.gpu_memory() / expected_bytes - 1) > MEMORY_TOLERANCE:
        announce("gpu", "warning", f"{summary} The site says {expected_bytes / 2**30:.0f} GiB.", fix)
    else:
        announce("gpu", "ok", summary)
    return True


def _fix_for_no_gpu() -> str:
    from rankwise.core import device

    if device.is_cpu_build():
        return f"Install a build of torch for GPUs for {sys.executable}. pytorch.org has the command."
    if device.count_gpus():
        return FIXES_IF_UNFINISHED["gpu"]
    return (
        "Check `partition` and `gres`, and that `setup` and `env` leave CUDA_VISIBLE_DEVICES alone. "
        "In `python`, Apptainer needs --nv."
    )


def _check_compiler() -> None:
    """Look for what torch.compile needs. To compile something could take longer than the job has."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if not compiler or not shutil.which(compiler.split()[0]):
        summary = "There is no C compiler, so training will run without torch.compile, which is slower."
        announce("compiler", "warning", summary, "Load a compiler's module in `setup`, such as gcc.")
    elif not Path(sysconfig.get_path("include"), "Python.h").exists():
        summary = "Python.h is missing, so training will run without torch.compile, which is slower."
        announce("compiler", "warning", summary, "Use a Python that has its headers, such as a module's or conda's.")
    else:
        announce("compiler", "ok", f"{compiler} and Python's headers are there for torch.compile.")


def _check_all_reduce(host: str, port: int, listener: socket.socket, *, has_gpu: bool) -> None:
    try:
        socket.getaddrinfo(host, port)
    except OSError:
        fix = "Set `rendezvous_host` to an address of the job's first node, or remove it if it is wrong."
        announce("all-reduce", "failed", f"The name {host} does not resolve on this node.", fix)
        sys.exit(1)
    try:
        libraries = _all_reduce(host, port, listener, has_gpu=has_gpu)
    except RuntimeError as error:
        announce("all-reduce", "failed", f"{first_line(error)}.", FIXES_IF_UNFINISHED["all-reduce"])
        sys.exit(1)
    announce("all-reduce", "ok", f"The nodes add up their numbers correctly through {libraries}.")


def _all_reduce(host: str, port: int, listener: socket.socket, *, has_gpu: bool) -> str:
    """Join the other ranks as training does, and add up a tensor. Return the names of the libraries that did it."""
    import torch
    import torch.distributed as dist

    from rankwise.train.distributed import join

    os.environ.update(network.gloo_settings(host))
    world = join(f"{host}:{port}", os.dup(listener.fileno()))  # torch closes the descriptor that it gets
    libraries = {"cpu": "gloo"}
    if all(world.all_gather(has_gpu)):
        libraries["cuda"] = "NCCL"
    for kind, library in libraries.items():
        numbers = torch.full((ALL_REDUCE_NUMBERS,), world.rank + 1.0, device=kind)
        dist.all_reduce(numbers)
        if not (numbers == sum(range(1, world.size + 1))).all():
            raise RuntimeError(f"{library} gives a wrong sum")
    dist.destroy_process_group()
    return " and ".join(libraries.values())


if __name__ == "__main__":
    main()
