/* NVML, as far as torch, the watcher and a local sweep ask it. A handle is a device's id. */
#include <string.h>

#include "null_gpu.h"

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6 }; /* of nvmlReturn_t */
enum { MAX_SLICES = 7, UTILISATION_PERCENT = 97, MILLIWATTS = 300000, DEGREES = 55 };

struct memory {
    long total;
    long free;
    long used;
};

int nvmlInit(void) {
    return SUCCESS;
}

int nvmlInit_v2(void) {
    return SUCCESS;
}

int nvmlInitWithFlags(void) {
    return SUCCESS;
}

int nvmlShutdown(void) {
    return SUCCESS;
}

int nvmlSystemGetCudaDriverVersion_v2(int *version) {
    *version = machine.driver_version;
    return SUCCESS;
}

/* Finding devices */

int nvmlDeviceGetCount_v2(unsigned *gpus) {
    *gpus = machine.gpus;
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(int gpu, long *handle) {
    *handle = device_id(gpu, WHOLE_GPU);
    return gpu < machine.gpus ? SUCCESS : INVALID_ARGUMENT;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, long *handle) {
    *handle = find_uuid(uuid);
    return strlen(uuid) == UUID_LENGTH && *handle != NO_DEVICE ? SUCCESS : NOT_FOUND;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *bus, long *handle) {
    *handle = current_device();
    return SUCCESS;
}

int nvmlDeviceGetUUID(long handle, char *text) {
    write_uuid(handle, text);
    return SUCCESS;
}

/* MIG, which came with sm_80 */

int nvmlDeviceGetMigMode(long handle, unsigned *current, unsigned *pending) {
    *current = *pending = machine.slices > 0;
    return machine.capability == 80 || machine.capability >= 90 ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetMaxMigDeviceCount(long handle, unsigned *slices) {
    *slices = MAX_SLICES;
    return SUCCESS;
}

int nvmlDeviceGetMigDeviceHandleByIndex(long handle, int slice, long *found) {
    *found = device_id(gpu_of(handle), slice);
    return slice < machine.slices ? SUCCESS : NOT_FOUND;
}

/* Readings */

int nvmlDeviceGetCudaComputeCapability(long handle, int *major, int *minor) {
    *major = machine.capability / 10;
    *minor = machine.capability % 10;
    return is_slice(handle) ? INVALID_ARGUMENT : SUCCESS;
}

int nvmlDeviceGetMemoryInfo(long handle, struct memory *memory) {
    if (machine.slices && !is_slice(handle))
        return NO_PERMISSION; /* only an administrator may sum up the instances */
    memory->total = memory_of(handle);
    memory->used = memory_of_others(handle);
    memory->free = memory->total - memory->used;
    return SUCCESS;
}

int nvmlDeviceGetUtilizationRates(long handle, unsigned *percent) {
    *percent = UTILISATION_PERCENT;
    return machine.slices ? NOT_SUPPORTED : SUCCESS;
}

int nvmlDeviceGetPowerUsage(long handle, unsigned *milliwatts) {
    *milliwatts = MILLIWATTS;
    return SUCCESS;
}

int nvmlDeviceGetTemperature(long handle, int sensor, unsigned *degrees) {
    *degrees = DEGREES;
    return SUCCESS;
}

int nvmlDeviceGetCurrentClocksEventReasons(long handle, long *reasons) {
    *reasons = 0;
    return SUCCESS;
}

int nvmlDeviceGetTotalEccErrors(long handle, int kind, int counter, long *errors) {
    *errors = 0;
    return SUCCESS;
}

/* torch refuses an NVML that lacks these. */

int nvmlDeviceGetComputeRunningProcesses(long handle, unsigned *processes) {
    *processes = 0;
    return SUCCESS;
}

int nvmlDeviceGetGpuFabricInfoV(void) {
    return SUCCESS;
}

int nvmlDeviceGetNvLinkRemoteDeviceType(void) {
    return NOT_SUPPORTED;
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) {
    return NOT_SUPPORTED;
}
