"""Finding the physical GPU that a process uses. We ask the CUDA driver, which has applied CUDA_VISIBLE_DEVICES.

None of these calls creates a CUDA context, so none takes GPU memory.
"""

from __future__ import annotations

import ctypes
import os
import uuid

DRIVER = "libcuda.so.1"
CUDA_SUCCESS = 0
UUID_BYTES = 16
BUS_ID_BYTES = 32


def find_uuid_in_use(local_rank: int) -> str | None:
    """Return the UUID of the GPU that this process uses, or None while it has no CUDA context.

    This neither loads nor initialises the driver, because that would break a later fork.
    """
    try:
        driver = ctypes.CDLL(DRIVER, mode=os.RTLD_NOLOAD)
    except OSError:
        return None
    in_use = [index for index in range(_count_devices(driver)) if _has_context(driver, index)]
    if not in_use:
        return None

    # Ranks often create an extra context on the first GPU by accident.
    index = local_rank if local_rank in in_use else in_use[-1]
    buffer = ctypes.create_string_buffer(UUID_BYTES)
    if driver.cuDeviceGetUuid(buffer, _get_device(driver, index)) != CUDA_SUCCESS:
        return None
    return f"GPU-{uuid.UUID(bytes=buffer.raw)}"


def predict_bus_id(local_rank: int) -> str | None:
    """Return the PCI address of the GPU that a rank will use.

    This initialises the driver, so it is only for a process that will not compute.
    """
    try:
        driver = ctypes.CDLL(DRIVER)
    except OSError:
        return None
    if driver.cuInit(0) != CUDA_SUCCESS:
        return None
    count = _count_devices(driver)
    if count == 0:
        return None

    device = _get_device(driver, local_rank % count)  # with --gpus-per-task, each rank sees only its own GPU
    buffer = ctypes.create_string_buffer(BUS_ID_BYTES)
    if driver.cuDeviceGetPCIBusId(buffer, len(buffer), device) != CUDA_SUCCESS:
        return None
    return buffer.value.decode()


def _count_devices(driver: ctypes.CDLL) -> int:
    count = ctypes.c_int()
    if driver.cuDeviceGetCount(ctypes.byref(count)) != CUDA_SUCCESS:
        return 0
    return count.value


def _has_context(driver: ctypes.CDLL, index: int) -> bool:
    flags = ctypes.c_uint()
    active = ctypes.c_int()
    status = driver.cuDevicePrimaryCtxGetState(_get_device(driver, index), ctypes.byref(flags), ctypes.byref(active))
    return status == CUDA_SUCCESS and bool(active.value)


def _get_device(driver: ctypes.CDLL, index: int) -> ctypes.c_int:
    device = ctypes.c_int()
    driver.cuDeviceGet(ctypes.byref(device), index)
    return device
