/* Work for the GPU is counted and dropped. build.py sends every entry point that launches something to launch(). */
#include <unistd.h>

#include "null_gpu.h"

enum { OLDEST_CAPABILITY = 75 }; /* that CUDA 13 has kernels for */
enum { POLL_MICROSECONDS = 20000, KERNEL_MILLISECONDS = 20 };

/* torch follows a blocking copy with a stream synchronization. The host waits once, so that counts once. */
static __thread bool has_waited_for_copy;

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
    while (is_hung(current_device()))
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

int cudaEventQuery(void) {
    return is_hung(current_device()) ? cudaErrorNotReady : cudaSuccess;
}

int cudaStreamQuery(void) {
    return cudaEventQuery();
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

/* cuBLASLt always finds one algorithm. */
int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *algorithms, int *found) {
    *found = 1;
    return cudaSuccess;
}
