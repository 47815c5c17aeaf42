/* The few calls of the CUDA driver and of NVML that rankwise makes, for four GPUs that do not exist.
   As in the real ones, CUDA's numbers follow CUDA_VISIBLE_DEVICES and NVML's do not. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int physical(int ordinal) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    return visible ? visible[2 * ordinal] - '0' : ordinal;
}
static int planted(const char *fault, long gpu) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s-%ld", getenv("FAKE_GPU_FAULTS"), fault, gpu);
    return access(path, F_OK) == 0;
}

int cuInit(int flags) { return 0; }
int cuDeviceGetCount(int *count) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    *count = visible ? (strlen(visible) + 1) / 2 : 4;
    return 0;
}
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    const char *local = getenv("LOCAL_RANK");
    *active = local && (device == atoi(local) || device == 0); /* with a stray context on the first */
    return 0;
}
int cuDeviceGetUuid(char *uuid, int device) { memset(uuid, 0x11 * physical(device), 16); return 0; }
int cuDeviceGetPCIBusId(char *text, int size, int device) {
    snprintf(text, size, "0000:A%d:00.0", physical(device));
    return 0;
}

int nvmlInitWithFlags(int flags) { return 0; }
int nvmlShutdown(void) { return 0; }
const char *nvmlErrorString(int code) { return "fake error"; }
int nvmlDeviceGetHandleByUUID(const char *uuid, long *handle) {
    *handle = uuid[4] - '0' + 1;
    while (planted("stuck", *handle - 1)) usleep(100000);
    return planted("lost", *handle - 1) ? 15 : 0;
}
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 4; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle) { *handle = index + 1; return 0; }
int nvmlDeviceGetUUID(long handle, char *text, unsigned size) { snprintf(text, size, "GPU-%ld", handle - 1); return 0; }
int nvmlDeviceGetCudaComputeCapability(long handle, int *major, int *minor) { *major = 8; return 0; }
int nvmlDeviceGetUtilizationRates(long handle, unsigned *rates) { rates[0] = 90 + handle - 1; return 0; }
int nvmlDeviceGetMemoryInfo(long handle, unsigned long long *memory) {
    memory[0] = 48ULL << 30;
    memory[2] = planted("idle", handle - 1) ? 0 : (unsigned long long)handle << 30;
    return 0;
}
int nvmlDeviceGetPowerUsage(long handle, unsigned *milliwatts) { *milliwatts = 250500; return 0; }
int nvmlDeviceGetTemperature(long handle, int sensor, unsigned *degrees) { *degrees = 60; return 0; }
int nvmlDeviceGetCurrentClocksEventReasons(long handle, unsigned long long *bits) {
    *bits = planted("hot", handle - 1) ? 0x20 : 0x1;
    return 0;
}
int nvmlDeviceGetTotalEccErrors(long handle, int uncorrected, int counter, unsigned long long *count) {
    *count = uncorrected ? planted("ecc", handle - 1) : 7;
    return handle == 2 ? 3 : 0; /* GPU 1 has no ECC */
}
