"""The machine that the check runs on."""

import multiprocessing
import platform
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import pynvml
import torch

from rankwise.core import device as devices


@dataclass(frozen=True)
class Machine:
    name: str = "CPU"
    gpus: int = 0
    gpu_bytes: int = 0
    bf16: bool = False
    driver: str = "none"
    problem: str | None = None  # why its values would prove nothing about a GPU

    @property
    def device(self):
        return "cuda" if self.gpus else "cpu"

    def describe(self):
        hardware = f"{self.gpus} x {self.name}, driver {self.driver}" if self.gpus else self.name
        return f"{hardware}, torch {torch.__version__}, Python {platform.python_version()}"


def find_machine():
    """Look at the GPU from another process, so that this one holds none of its memory during the check."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(examine).result()


def examine():
    if not devices.count_gpus():
        return Machine(problem=devices.why_no_gpu())
    squares = torch.arange(1, 5, device="cuda").square().tolist()
    return Machine(
        name=torch.cuda.get_device_name(),
        gpus=devices.count_gpus(),
        gpu_bytes=devices.gpu_memory(),
        bf16=devices.gpu_has_bf16(),
        driver=driver_version(),
        problem=None if squares == [1, 4, 9, 16] else f"this one gives {squares} as the squares of 1 to 4",
    )


def driver_version():
    try:
        pynvml.nvmlInit()
        return pynvml.nvmlSystemGetDriverVersion()
    except pynvml.NVMLError:  # some containers hide NVML, and no check needs it
        return "unknown"
