"""Everything that differs between a CPU and a CUDA device."""

import ctypes
import os
import socket
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
import pynvml
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch.nn.attention import SDPBackend, sdpa_kernel

from rankwise.core import gpus, torch_build
from rankwise.core.console import log
from rankwise.errors import UserError, first_line, ignore

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def tune_allocators() -> None:
    """Call before the first tensor is made."""
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")  # against fragmentation
    # glibc hands each large block back to the kernel when it is freed, and the next step pays for fresh pages.
    with ignore(AttributeError):  # another C library
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)


def count_gpus() -> int:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*driver on your system is too old")  # `_old_driver` also says what to do
        return torch.cuda.device_count() if torch.cuda.is_available() else 0


def gpu_memory() -> int:
    return torch.cuda.get_device_properties(0).total_memory


def spare_gpu_memory(device: torch.device) -> int:
    """What the driver has free, and what torch holds without using it."""
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def gpu_has_bf16() -> bool:
    return has_fast_bf16(torch.device("cuda"))


def why_no_gpu() -> str:
    if is_cpu_build():
        return f"torch {torch.__version__} is a CPU-only build"
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"CUDA_VISIBLE_DEVICES={visible!r} shows none"
    return "torch finds none"


def check_build(cpu_option: str, local_rank: int = 0) -> None:
    """Raise a UserError if this build of torch does not suit the driver or the GPU. Neither of those is broken then."""
    problem = _missing_kernels(local_rank % count_gpus()) if count_gpus() else _old_driver()
    if problem:
        raise UserError(f"{problem}. To compute on the CPU instead, give {cpu_option}.")


def _missing_kernels(index: int) -> str | None:
    with warnings.catch_warnings(action="ignore"):  # on its first use of such a GPU, torch warns at length
        major, minor = torch.cuda.get_device_capability(index)
    architectures = torch.cuda.get_arch_list()
    if torch_build.has_kernels(architectures, (major, minor)):
        return None
    return (
        f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(index)} (sm_{major}{minor}), "
        f"only for {', '.join(architectures)}. {torch_build.advice_for_gpu((major, minor))}"
    )


def _old_driver() -> str | None:
    """Say so if the driver is why torch sees no GPU. A driver runs every CUDA up to the end of its major version."""
    if torch.version.cuda is None or os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return None
    try:
        pynvml.nvmlInit()
        version = pynvml.nvmlSystemGetCudaDriverVersion_v2()  # 12080 for 12.8
        pynvml.nvmlShutdown()
    except pynvml.NVMLError:  # there is no driver
        return None
    major, minor = version // 1000, version % 1000 // 10
    if major >= int(torch.version.cuda.partition(".")[0]):
        return None
    return (
        f"torch {torch.__version__} needs a driver for CUDA {torch.version.cuda}, "
        f"and the one on {socket.gethostname()} is for CUDA {major}.{minor}. {torch_build.advice_for_driver(major)}"
    )


@cache
def warn_of_unused_gpu() -> None:
    """Say once why the CPU is taken on a machine that has a GPU."""
    if problem := _old_driver():
        log.warning(f"Computing on the CPU, because {problem}.")


def default_device() -> torch.device:
    if count_gpus():
        return torch.device("cuda")
    warn_of_unused_gpu()
    return torch.device("cpu")


def choose(wanted: str) -> torch.device:
    """`wanted` is a --device."""
    if wanted not in ("auto", "cpu", "cuda"):
        raise UserError(f"--device {wanted} is unknown. Choose from: auto, cpu, cuda.")
    device = default_device() if wanted == "auto" else torch.device(wanted)
    if device.type == "cuda":
        check_build("--device cpu")
        if not count_gpus():
            raise UserError(f"--device cuda, but there is no GPU: {why_no_gpu()}. Run this where torch sees one.")
    return device


def backend() -> str:
    """CPU tensors always go by gloo, so ranks can agree on things without waiting for their GPUs."""
    return "cpu:gloo,cuda:nccl" if count_gpus() and dist.is_nccl_available() else "gloo"


def claim(kind: str, local_rank: int) -> torch.device:
    if kind == "cpu":
        return torch.device("cpu")
    index = local_rank % torch.cuda.device_count()  # under --gpus-per-task a rank sees only its own
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def problem_with(kind: str, local_rank: int) -> str | None:
    """Say why this rank's device cannot be trusted, from a product whose result is known exactly.

    A torch that does not suit the device is no fault of the device's, and raises a UserError.
    """
    try:
        if kind == "cuda":
            check_build("train.device=cpu", local_rank)
            if not count_gpus():
                return why_no_gpu()
        ones = torch.ones(256, 256, device=claim(kind, local_rank))
        return None if bool((ones @ ones == 256).all()) else "it multiplies matrices wrongly"
    except RuntimeError as error:
        return first_line(error)


def is_cpu_build() -> bool:
    return torch.version.cuda is None and torch.version.hip is None


def name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu._is_avx512_bf16_supported())


@contextmanager
def attention_for_any_length() -> Iterator[None]:
    """Keep attention away from cuDNN, which torch prefers on an H100.

    cuDNN builds a plan for each new shape. That pays in training, but a text that grows has a new shape at every token.
    """
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        yield


def upload(array: NDArray[np.int64], device: torch.device) -> torch.Tensor:
    """From pinned memory, the copy joins the GPU's queue and the host does not wait for it."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """What MFU is a share of: the data sheet's figure for a known GPU, else a measured one."""
    if known := gpus.find(name(device)):
        return known.peak_flops(dtype == torch.bfloat16)
    return measure_matmul(device, dtype, 4096 if device.type == "cuda" else 512)


def measure_matmul(device: torch.device, dtype: torch.dtype, size: int) -> float:
    """The best FLOP/s of a third of a second of square matmuls."""
    matrix = torch.randn(size, size, device=device).to(dtype)
    product = torch.empty_like(matrix)
    seconds: list[float] = []
    while len(seconds) < 3 or sum(seconds) < 0.3:
        synchronize(device)
        start = time.perf_counter()
        torch.mm(matrix, matrix.T, out=product)
        synchronize(device)
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


def can_compile(device: torch.device, dtype: torch.dtype) -> bool:
    """Try it: compute nodes lack the C++ compiler, Triton or Python's headers in too many ways to list."""
    if device.type == "cuda" and dtype == torch.bfloat16 and not has_fast_bf16(device):
        return False  # torch.compile refuses the bf16 that a T4 or a V100 emulates
    try:
        torch.compile(lambda x: x.sin() + 1, fullgraph=True)(torch.ones(8, device=device))
    except Exception as error:
        reason = first_line(error)
        log.warning(f"Training without torch.compile, which is slower. Is a C++ compiler installed? ({reason:.200})")
        return False
    return True


def sum_of_squares(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Add up the squares of all elements, in fp32."""
    if not tensors[0].is_cuda:  # there, the norm of a whole tensor runs on one core, and those of its rows on all
        rows = [tensor if tensor.ndim == 2 else tensor[:, None] for tensor in tensors]
        return torch.cat([torch.linalg.vector_norm(each, dim=1) for each in rows]).float().square().sum()
    norms = [tensors[0].new_zeros((), dtype=torch.float32)]  # a shard may hold no element at all
    for dtype in (torch.float32, torch.bfloat16):  # a list of one dtype takes a few launches, and not one for each
        group = [tensor for tensor in tensors if tensor.dtype == dtype and tensor.numel()]
        if group:
            norms += torch._foreach_norm(group, dtype=torch.float32)
    return torch.stack(norms).square().sum()
