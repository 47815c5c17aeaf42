"""Trying out code that asks for a GPU, on a login node that has none."""

import re
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# What torch, Triton and kernel packages say, or where they say it, when they find no GPU or get a tensor on the CPU.
GPU_WORDS = re.compile(r"cuda|cudnn|nvidia|triton|\bgpus?\b|active drivers|'CPU' backend|on CPU", re.IGNORECASE)
GPU_PACKAGES = re.compile(r"/(torch/cuda|triton|flash_attn\w*)/")
GPU_ERRORS = (RuntimeError, AssertionError, ImportError, OSError, ValueError)


def asks_for_gpu(error: BaseException | None) -> bool:
    """Tell whether an exception means only that the code cannot run on a CPU."""
    if error is None or isinstance(error, ModuleNotFoundError | FileNotFoundError):
        return False
    frames = traceback.extract_tb(error.__traceback__)
    if any(GPU_PACKAGES.search(frame.filename) for frame in frames):
        return True
    if isinstance(error, AssertionError) and GPU_WORDS.search(frames[-1].line or ""):
        return True
    return isinstance(error, GPU_ERRORS) and bool(GPU_WORDS.search(str(error)))


class CpuInPlaceOfGpu(TorchFunctionMode):
    """Puts each tensor that is meant for a GPU on the CPU."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.cuda:
            return args[0].cpu()
        if func is torch.device:  # the name alone does no harm
            return func(*args, **kwargs or {})
        kwargs = {name: _on_cpu(value) for name, value in (kwargs or {}).items()}
        return func(*map(_on_cpu, args), **kwargs)


def _on_cpu(value: Any) -> Any:
    if isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda":
        return "cpu"
    return value
