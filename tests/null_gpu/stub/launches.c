/* Work for the GPU is counted and dropped. build.py sends every entry point that launches something to launch(). */
#include <stdlib.h>
#include <unistd.h>

#include "null_gpu.h"

enum { OLDEST_CAPABILITY = 75 }; /* that CUDA 13 has kernels for */
enum { POLL_MICROSECONDS = 20000, KERNEL_MILLISECONDS = 20 };

/* torch follows a blocking copy with a stream synchronization. The host waits once, so that counts once. */
static __thread bool has_waited_for_copy;

static bool has_peers;

void note_peers(void) {
    has_peers = true;
}

/* A GPU that hangs also holds up the GPUs that share collectives with it. */
static bool is_stuck(int device) {
    for (int gpu = 0; has_peers && gpu < machine.gpus; gpu++) {
        if (is_hung(device_id(gpu, WHOLE_GPU)))
            return true;
    }
    return is_hung(device);
}

int launch(enum counter counter) {
    has_waited_for_copy = false;
    count(counter);
    if (counter != COPY)
        forget_upload();
    if (counter == ATEN && machine.capability < OLDEST_CAPABILITY)
        set_last_error(cudaErrorNoKernelImageForDevice);
    return cudaSuccess;
}

int wait_for_gpu(void) {
    while (is_stuck(current_device()))
        usleep(POLL_MICROSECONDS);
    if (!has_waited_for_copy)
        count(SYNC);
    has_waited_for_copy = false;
    return cudaSuccess;
}

void wait_for_copy(void) {
    wait_for_gpu();
    has_waited_for_copy = true;
}

/* Events and streams */

/* An event knows its device, because NCCL's watchdog asks from a thread that has chosen none. */
struct event {
    int device;
};

int cudaEventCreate(struct event **made) {
    *made = malloc(sizeof **made);
    (*made)->device = current_device();
    return cudaSuccess;
}

int cudaEventCreateWithFlags(struct event **made) {
    return cudaEventCreate(made);
}

int cudaEventDestroy(struct event *event) {
    free(event);
    return cudaSuccess;
}

int cudaEventQuery(struct event *event) {
    return is_stuck(event->device) ? cudaErrorNotReady : cudaSuccess;
}

int cudaStreamQuery(void) {
    return is_stuck(current_device()) ? cudaErrorNotReady : cudaSuccess;
}

int cudaEventElapsedTime(float *milliseconds) {
    *milliseconds = KERNEL_MILLISECONDS;
    return cudaSuccess;
}

int cudaDeviceGetStreamPriorityRange(int *lowest, int *highest) {
    *lowest = 0;
    *highest = -5;
    return cudaSuccess;
}

int cudaStreamIsCapturing(void *stream, enum cudaStreamCaptureStatus *status) {
    *status = cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

int cudaStreamGetCaptureInfo(void *stream, enum cudaStreamCaptureStatus *status) {
    return cudaStreamIsCapturing(stream, status);
}
