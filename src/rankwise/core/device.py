"""Chooses and checks the device, and holds the operations that are done differently on a CPU and on a GPU."""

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
from rankwise.verdict import CauseId

# From glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4

MATMUL_CACHE_VARIABLES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")

SELF_TEST_SIZE = 256
TIMED_MATMUL_SIZE = {"cuda": 4096, "cpu": 512}
MIN_TIMED_MATMULS = 3
TIMED_SECONDS = {"cuda": 0.3, "cpu": 0.05}


def tune_allocators() -> None:
    """Set up the memory allocators for training. Call this before the first tensor is made."""
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")  # reduces fragmentation
    # On a CPU, torch keeps a bf16 matmul for each of the last 1,024 shapes. Chats bring new shapes at every step, so
    # these caches would fill and fragment the heap for hundreds of steps, just as a leak does.
    for variable in MATMUL_CACHE_VARIABLES:
        os.environ.setdefault(variable, "128")
    # By default, glibc returns each large block to the kernel when it is freed, and the next step needs fresh pages.
    with ignore(AttributeError):  # another C library may have no mallopt
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)


def count_gpus() -> int:
    """Count the GPUs that torch can use."""
    with warnings.catch_warnings():
        # `_describe_old_driver` reports the same problem, and also says what to do.
        warnings.filterwarnings("ignore", ".*driver on your system is too old")
        if not torch.cuda.is_available():
            return 0
        return torch.cuda.device_count()


def gpu_memory() -> int:
    """Return the total bytes of the first GPU."""
    return torch.cuda.get_device_properties(0).total_memory


def spare_gpu_memory(device: torch.device) -> int:
    """Return the bytes that new tensors can take: those that are free, and those that torch holds but does not use."""
    free, _ = torch.cuda.mem_get_info(device)
    return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def gpu_has_bf16() -> bool:
    """Tell whether the GPU has bf16 that is not emulated."""
    return has_fast_bf16(torch.device("cuda"))


def is_cpu_build() -> bool:
    """Tell whether the installed torch was built without support for GPUs."""
    return torch.version.cuda is None and torch.version.hip is None


def why_no_gpu() -> str:
    """Explain why torch sees no GPU, as the end of a sentence."""
    if is_cpu_build():
        return f"torch {torch.__version__} is a CPU-only build"
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        return f"CUDA_VISIBLE_DEVICES={visible!r} shows none"
    return "torch finds none"


def check_build(cpu_option: str, local_rank: int = 0) -> None:
    """Raise a UserError if this build of torch does not suit the driver or the GPU. That is not a hardware fault.

    `cpu_option` is what the user can type to compute on the CPU instead.
    """
    gpu_count = count_gpus()
    if gpu_count:
        problem = _describe_missing_kernels(local_rank % gpu_count)
    else:
        problem = _describe_old_driver()
    if problem:
        raise UserError(
            f"{problem}. To compute on the CPU instead, give {cpu_option}.", cause=CauseId.GPU_BUILD_MISMATCH
        )


def _describe_missing_kernels(index: int) -> str | None:
    """Describe the problem and its fix if torch has no kernels for this GPU."""
    with warnings.catch_warnings(action="ignore"):  # torch prints a long warning when it first uses such a GPU
        major, minor = torch.cuda.get_device_capability(index)
    architectures = torch.cuda.get_arch_list()
    if torch_build.has_kernels(architectures, (major, minor)):
        return None
    return (
        f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(index)} (sm_{major}{minor}), "
        f"only for {', '.join(architectures)}. {torch_build.advice_for_gpu((major, minor))}"
    )


def _describe_old_driver() -> str | None:
    """Describe the problem and its fix if torch sees no GPU because the driver is too old."""
    if torch.version.cuda is None or os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return None
    try:
        pynvml.nvmlInit()
        version = pynvml.nvmlSystemGetCudaDriverVersion_v2()  # 12080 for 12.8
        pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        log.debug(f"Found no NVIDIA driver: {error}")
        return None
    major = version // 1000
    minor = version % 1000 // 10
    torch_major = int(torch.version.cuda.partition(".")[0])
    if major >= torch_major:  # a driver runs every CUDA up to the end of its own major version
        return None
    return (
        f"torch {torch.__version__} needs a driver for CUDA {torch.version.cuda}, "
        f"and the one on {socket.gethostname()} is for CUDA {major}.{minor}. {torch_build.advice_for_driver(major)}"
    )


@cache
def warn_of_unused_gpu() -> None:
    """Warn once if the CPU is used only because the GPU's driver is too old."""
    problem = _describe_old_driver()
    if problem:
        log.warning(f"Computing on the CPU, because {problem}.")


def default_device() -> torch.device:
    """Return a GPU if there is one, or else the CPU."""
    if count_gpus():
        return torch.device("cuda")
    warn_of_unused_gpu()
    return torch.device("cpu")


def backend() -> str:
    """Return the backend for torch.distributed.

    CPU tensors always go through gloo, so that ranks can exchange decisions without waiting for their GPUs.
    """
    if count_gpus() and dist.is_nccl_available():
        return "cpu:gloo,cuda:nccl"
    return "gloo"


def claim(kind: str, local_rank: int) -> torch.device:
    """Return this rank's device. If it is a GPU, make it torch's current one."""
    if kind == "cpu":
        return torch.device("cpu")
    index = local_rank % torch.cuda.device_count()  # under --gpus-per-task, a rank sees only its own GPU
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def problem_with(kind: str, local_rank: int) -> str | None:
    """Test this rank's device on a matmul whose result is known exactly. Return what is wrong, or None.

    If torch does not suit the device, the device is not faulty, so that raises a UserError instead.
    """
    try:
        if kind == "cuda":
            check_build("train.device=cpu", local_rank)
            if not count_gpus():
                return why_no_gpu()
        ones = torch.ones(SELF_TEST_SIZE, SELF_TEST_SIZE, device=claim(kind, local_rank))
        if not (ones @ ones == SELF_TEST_SIZE).all():
            return "it multiplies matrices wrongly"
    except RuntimeError as error:
        return first_line(error)
    return None


def name(device: torch.device) -> str:
    """Return the driver's name for a GPU, or "CPU"."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return "CPU"


def has_fast_bf16(device: torch.device) -> bool:
    """Tell whether the device has instructions for bf16, so that it does not have to emulate it."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu._is_avx512_bf16_supported())


@contextmanager
def attention_for_any_length() -> Iterator[None]:
    """Keep torch from using cuDNN for attention, which it prefers on an H100.

    cuDNN builds a plan for each new shape. That pays off in training, but a growing text has a new shape at each token.
    """
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        yield


def upload(array: NDArray[np.int64] | NDArray[np.int32], device: torch.device) -> torch.Tensor:
    """Put an array on the device. The copy to a GPU goes through pinned memory, so the host does not wait for it."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor


def synchronize(device: torch.device) -> None:
    """Wait until the device has finished all its work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Return the FLOP/s that count as an MFU of 100%: the data sheet's figure for a known GPU, or a measured one."""
    known = gpus.find(name(device))
    if known:
        return known.peak_flops(bf16=dtype == torch.bfloat16)
    return measure_matmul(device, dtype, TIMED_MATMUL_SIZE[device.type], TIMED_SECONDS[device.type])


def measure_matmul(device: torch.device, dtype: torch.dtype, size: int, duration: float) -> float:
    """Time square matmuls for `duration` seconds, and return the FLOP/s of the fastest."""
    matrix = torch.randn(size, size, device=device).to(dtype)
    product = torch.empty_like(matrix)
    seconds: list[float] = []
    while len(seconds) < MIN_TIMED_MATMULS or sum(seconds) < duration:
        synchronize(device)
        start = time.perf_counter()
        torch.mm(matrix, matrix.T, out=product)
        synchronize(device)
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


def can_compile(device: torch.device, dtype: torch.dtype) -> bool:
    """Tell whether torch.compile works, by trying it. A node may lack a C++ compiler, Triton or Python's headers."""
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
    if tensors[0].is_cuda:
        return _sum_of_squares_on_gpu(tensors)
    return _sum_of_squares_on_cpu(tensors)


def _sum_of_squares_on_cpu(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Take the norm of each row, which uses all cores. The norm of a whole tensor would run on one core."""
    row_norms = []
    for tensor in tensors:
        rows = tensor.flatten(1) if tensor.ndim > 1 else tensor[:, None]
        row_norms.append(torch.linalg.vector_norm(rows, dim=1))
    return torch.cat(row_norms).float().square().sum()


def _sum_of_squares_on_gpu(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Take the norms of all tensors of one dtype together, which needs a few launches instead of one for each."""
    norms = [tensors[0].new_zeros((), dtype=torch.float32)]  # a shard may hold no element at all
    for dtype in (torch.float32, torch.bfloat16):
        group = [tensor for tensor in tensors if tensor.dtype == dtype and tensor.numel()]
        if group:
            norms += torch._foreach_norm(group, dtype=torch.float32)
    return torch.stack(norms).square().sum()
