"""The GPUs and MIG instances that trials on this machine may use.

NVML is asked, not torch: it knows what other programs hold, and CUDA shows a process only one of several MIG instances.
"""

import os
from dataclasses import dataclass
from typing import Any

import pynvml

from rankwise.errors import ignore

BF16_CAPABILITY = 8


@dataclass(frozen=True)
class Device:
    uuid: str
    index: int  # of the whole GPU. NVML numbers them as CUDA does where all are of one model
    gpu_uuid: str  # of the whole GPU
    memory: int
    used_memory: int
    bf16: bool

    @property
    def is_mig(self) -> bool:
        return self.uuid != self.gpu_uuid

    def is_named(self, entry: str) -> bool:
        """Tell whether an entry of CUDA_VISIBLE_DEVICES, an index or the start of a UUID, means this device."""
        if entry.startswith(("GPU-", "MIG-")):
            return self.uuid.startswith(entry) or self.gpu_uuid.startswith(entry)
        return entry == str(self.index)


def visible_devices() -> list[Device]:
    """List the devices that CUDA_VISIBLE_DEVICES allows, in its order."""
    devices = _all_devices()
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if setting is None:
        return devices
    visible: list[Device] = []
    for entry in setting.split(","):
        named = [device for device in devices if device.is_named(entry.strip())]
        if not named:  # CUDA too ignores what follows such an entry
            break
        visible += [device for device in named if device not in visible]
    return visible


def _all_devices() -> list[Device]:
    devices: list[Device] = []
    with ignore(pynvml.NVMLError):  # there is no driver
        pynvml.nvmlInit()
        for index in range(pynvml.nvmlDeviceGetCount()):
            with ignore(pynvml.NVMLError):  # this GPU is broken, or not ours to use
                devices += _devices_of(index)
        pynvml.nvmlShutdown()
    return devices


def _devices_of(index: int) -> list[Device]:
    """List the MIG instances of a GPU, or else the GPU itself."""
    gpu = pynvml.nvmlDeviceGetHandleByIndex(index)
    major, _ = pynvml.nvmlDeviceGetCudaComputeCapability(gpu)
    gpu_uuid = pynvml.nvmlDeviceGetUUID(gpu)
    devices = []
    for handle in _mig_instances(gpu) if _is_in_mig_mode(gpu) else [gpu]:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        uuid = pynvml.nvmlDeviceGetUUID(handle)
        devices.append(Device(uuid, index, gpu_uuid, memory.total, memory.used, major >= BF16_CAPABILITY))
    return devices


def _is_in_mig_mode(gpu: Any) -> bool:
    try:
        current, _pending = pynvml.nvmlDeviceGetMigMode(gpu)
    except pynvml.NVMLError:  # most models have no MIG
        return False
    return current == pynvml.NVML_DEVICE_MIG_ENABLE


def _mig_instances(gpu: Any) -> list[Any]:
    instances = []
    for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(gpu)):
        with ignore(pynvml.NVMLError):  # there is none at this index
            instances.append(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu, index))
    return instances
