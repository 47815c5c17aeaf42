/* What torch asks cuBLAS and cuSOLVER before it launches their work. */
#include "null_gpu.h"

enum { WORKSPACE = 256 };

/* cuBLASLt always finds one algorithm. */
int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *algorithms, int *found) {
    *found = 1;
    return cudaSuccess;
}

/* Workspaces for the LU and QR factorizations of the lens */

int cusolverDnSgetrf_bufferSize(void *handle, int rows, int columns, void *matrix, int stride, int *size) {
    *size = WORKSPACE;
    return cudaSuccess;
}

int cusolverDnDgetrf_bufferSize(void *handle, int rows, int columns, void *matrix, int stride, int *size) {
    return cusolverDnSgetrf_bufferSize(handle, rows, columns, matrix, stride, size);
}

int cusolverDnSorgqr_bufferSize(void *handle, int rows, int columns, int reflectors, void *matrix, int stride,
                                void *tau, int *size) {
    *size = WORKSPACE;
    return cudaSuccess;
}

int cusolverDnXgeqrf_bufferSize(void *handle, void *options, long rows, long columns, int dtype, void *matrix,
                                long stride, int tau_dtype, void *tau, int compute_dtype, size_t *on_device,
                                size_t *on_host) {
    *on_device = WORKSPACE;
    *on_host = WORKSPACE;
    return cudaSuccess;
}
