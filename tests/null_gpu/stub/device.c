/* What the runtime and the driver say about themselves and their devices. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#include "null_gpu.h"

enum {
    WARP_SIZE = 32,
    THREADS_PER_BLOCK = 1024,
    REGISTERS = 65536,
    DEFAULT_SHARED_MEMORY = 48 * KIB,
    MAX_GRID_X = 2147483647,
    MAX_GRID_Y_Z = 65535,
    CLOCK_KHZ = 1800000,
    MEMORY_BUS_BITS = 384,
};

/* The limits that differ by architecture. Attention and Inductor choose their kernels by them. */
struct limits {
    int capability;
    int multiprocessors;
    int threads_per_multiprocessor;
    int shared_memory_per_block;
};

static const struct limits LIMITS[] = {
    {90, 132, 2048, 227 * KIB},
    {86, 84, 1536, 99 * KIB},
    {80, 108, 2048, 163 * KIB},
    {75, 40, 1024, 64 * KIB},
    {0, 80, 2048, 96 * KIB},
};

static const struct limits *limits(void) {
    const struct limits *found = LIMITS;
    while (found->capability > machine.capability)
        found++;
    return found;
}

/* Versions */

int cudaRuntimeGetVersion(int *version) {
    *version = RUNTIME_VERSION;
    return cudaSuccess;
}

int cudaDriverGetVersion(int *version) {
    *version = machine.driver_version;
    return cudaSuccess;
}

int cuDriverGetVersion(int *version) {
    return cudaDriverGetVersion(version);
}

int cudaGetDriverEntryPointByVersion(const char *name, void **function, int version, long flags, int *status) {
    *function = dlsym(RTLD_DEFAULT, name);
    if (status)
        *status = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
    return cudaSuccess;
}

int cuGetProcAddress_v2(const char *name, void **function, int version, long flags, int *status) {
    return cudaGetDriverEntryPointByVersion(name, function, version, flags, status);
}

/* Errors */

static __thread int last_error;

void set_last_error(int error) {
    last_error = error;
}

int cudaPeekAtLastError(void) {
    return last_error;
}

int cudaGetLastError(void) {
    int error = last_error;
    last_error = cudaSuccess;
    return error;
}

const char *cudaGetErrorName(void) {
    return "cudaError";
}

const char *cudaGetErrorString(int error) {
    switch (error) {
    case cudaErrorMemoryAllocation:
        return "out of memory";
    case cudaErrorInsufficientDriver:
        return "CUDA driver version is insufficient for CUDA runtime version";
    case cudaErrorInvalidDevice:
        return "invalid device ordinal";
    case cudaErrorNoKernelImageForDevice:
        return "no kernel image is available for execution on the device";
    default:
        return "unknown error";
    }
}

/* Choosing a device */

static __thread int current_ordinal;
static bool has_context[MAX_DEVICES];

int current_device(void) {
    return visible_device(current_ordinal);
}

void open_context(void) {
    has_context[current_ordinal] = true;
}

int cuDeviceGetCount(int *devices) {
    *devices = count_visible();
    return cudaSuccess;
}

int cudaGetDeviceCount(int *devices) {
    if (machine.driver_version < RUNTIME_VERSION)
        return cudaErrorInsufficientDriver;
    *devices = count_visible();
    return *devices ? cudaSuccess : cudaErrorNoDevice;
}

int cudaSetDevice(int ordinal) {
    if (visible_device(ordinal) == NO_DEVICE)
        return cudaErrorInvalidDevice;
    current_ordinal = ordinal;
    open_context();
    return cudaSuccess;
}

int cudaGetDevice(int *ordinal) {
    *ordinal = current_ordinal;
    return cudaSuccess;
}

int cuCtxGetDevice(int *ordinal) {
    return cudaGetDevice(ordinal);
}

int cuDeviceGet(int *device, int ordinal) {
    *device = ordinal;
    return cudaSuccess;
}

int cuDevicePrimaryCtxGetState(int ordinal, unsigned *flags, int *active) {
    *flags = 0;
    *active = has_context[ordinal];
    return cudaSuccess;
}

int cuCtxGetCurrent(void **context) {
    *context = &machine; /* any address but NULL */
    return cudaSuccess;
}

/* Make a distinct value for a stream, a module or the like. Nothing is stored behind it. */
void *new_handle(void) {
    static long last = 4096;
    return (void *)__sync_add_and_fetch(&last, 64);
}

/* Properties */

int cuDeviceGetUuid_v2(char *uuid, int ordinal) {
    memset(uuid, visible_device(ordinal), UUID_BYTES);
    return cudaSuccess;
}

/* The first version of this call names the whole GPU, also for a MIG instance. */
int cuDeviceGetUuid(char *uuid, int ordinal) {
    memset(uuid, device_id(gpu_of(visible_device(ordinal)), WHOLE_GPU), UUID_BYTES);
    return cudaSuccess;
}

int cuDeviceGetPCIBusId(char *text, int size, int ordinal) {
    snprintf(text, size, "0000:%02X:00.0", gpu_of(visible_device(ordinal)) + 1);
    return cudaSuccess;
}

int cudaGetDeviceProperties(struct cudaDeviceProp *properties, int ordinal) {
    *properties = (struct cudaDeviceProp){
        .major = machine.capability / 10,
        .minor = machine.capability % 10,
        .totalGlobalMem = memory_of(visible_device(ordinal)),
        .multiProcessorCount = limits()->multiprocessors,
        .warpSize = WARP_SIZE,
        .maxThreadsPerBlock = THREADS_PER_BLOCK,
        .maxThreadsPerMultiProcessor = limits()->threads_per_multiprocessor,
        .maxBlocksPerMultiProcessor = 16,
        .maxThreadsDim = {THREADS_PER_BLOCK, THREADS_PER_BLOCK, 64},
        .maxGridSize = {MAX_GRID_X, MAX_GRID_Y_Z, MAX_GRID_Y_Z},
        .regsPerBlock = REGISTERS,
        .regsPerMultiprocessor = REGISTERS,
        .sharedMemPerBlock = DEFAULT_SHARED_MEMORY,
        .sharedMemPerBlockOptin = limits()->shared_memory_per_block,
        .sharedMemPerMultiprocessor = limits()->shared_memory_per_block + KIB,
        .l2CacheSize = 6 * MIB,
        .memoryBusWidth = MEMORY_BUS_BITS,
        .unifiedAddressing = true,
    };
    snprintf(properties->name, sizeof properties->name, "%s", machine.name);
    return cuDeviceGetUuid_v2(properties->uuid.bytes, ordinal);
}

static int device_attribute(enum cudaDeviceAttr attribute) {
    switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor:
        return machine.capability / 10;
    case cudaDevAttrComputeCapabilityMinor:
        return machine.capability % 10;
    case cudaDevAttrMultiProcessorCount:
        return limits()->multiprocessors;
    case cudaDevAttrWarpSize:
        return WARP_SIZE;
    case cudaDevAttrMaxThreadsPerBlock:
        return THREADS_PER_BLOCK;
    case cudaDevAttrMaxThreadsPerMultiProcessor:
        return limits()->threads_per_multiprocessor;
    case cudaDevAttrMaxGridDimX:
        return MAX_GRID_X;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor:
        return REGISTERS;
    case cudaDevAttrMaxSharedMemoryPerBlock:
        return DEFAULT_SHARED_MEMORY;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
        return limits()->shared_memory_per_block;
    case cudaDevAttrClockRate:
    case cudaDevAttrMemoryClockRate:
        return CLOCK_KHZ;
    case cudaDevAttrGlobalMemoryBusWidth:
        return MEMORY_BUS_BITS;
    default:
        return 0;
    }
}

int cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute) {
    *value = device_attribute(attribute);
    return cudaSuccess;
}

int cuDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute) {
    return cudaDeviceGetAttribute(value, attribute);
}

int cudaFuncGetAttributes(struct cudaFuncAttributes *attributes) {
    *attributes = (struct cudaFuncAttributes){
        .maxThreadsPerBlock = THREADS_PER_BLOCK,
        .ptxVersion = machine.capability,
        .binaryVersion = machine.capability,
    };
    return cudaSuccess;
}

int cuFuncGetAttribute(int *value, int attribute) {
    enum { MAX_THREADS_PER_BLOCK = 0, NUM_REGS = 4 }; /* of CUfunction_attribute */
    *value = 0;
    if (attribute == MAX_THREADS_PER_BLOCK)
        *value = THREADS_PER_BLOCK;
    if (attribute == NUM_REGS)
        *value = 32;
    return cudaSuccess;
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks) {
    *blocks = 2;
    return cudaSuccess;
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) {
    return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks);
}
