/* Device memory is address space that stays untouched, so an 80 GB card costs no RAM. */
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "null_gpu.h"

#define GRANULARITY (2 * MIB)
#define LARGEST_KEPT_UPLOAD (16 * KIB)

struct block {
    char *start;
    size_t size;
    int device;
    struct block *next;
};

static struct block *device_blocks;
static struct block *pinned_blocks;
static pthread_mutex_t blocks_lock = PTHREAD_MUTEX_INITIALIZER;
static long used[MAX_DEVICES]; /* by this process */

static void add_block(struct block **list, void *start, size_t size) {
    struct block *block = malloc(sizeof *block);
    pthread_mutex_lock(&blocks_lock);
    *block = (struct block){start, size, current_device(), *list};
    *list = block;
    pthread_mutex_unlock(&blocks_lock);
}

/* Take a block off a list and return it. Its size is 0 if there was none. */
static struct block remove_block(struct block **list, void *start) {
    struct block removed = {0};
    pthread_mutex_lock(&blocks_lock);
    while (*list && (*list)->start != start)
        list = &(*list)->next;
    if (*list) {
        removed = **list;
        free(*list);
        *list = removed.next;
    }
    pthread_mutex_unlock(&blocks_lock);
    return removed;
}

static bool is_pinned(const char *address) {
    bool found = false;
    pthread_mutex_lock(&blocks_lock);
    for (struct block *block = pinned_blocks; block && !found; block = block->next)
        found = address >= block->start && address < block->start + block->size;
    pthread_mutex_unlock(&blocks_lock);
    return found;
}

static void *reserve_addresses(size_t size) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    uintptr_t start = (uintptr_t)mmap(NULL, size + GRANULARITY, PROT_READ | PROT_WRITE, flags, -1, 0);
    return (void *)((start + GRANULARITY - 1) / GRANULARITY * GRANULARITY);
}

static long free_memory(void) {
    int device = current_device();
    return memory_of(device) - memory_of_others(device) - used[device];
}

static bool take_memory(size_t size) {
    open_context();
    if ((long)size > free_memory())
        return false;
    __sync_fetch_and_add(&used[current_device()], size);
    return true;
}

int cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    *free_bytes = free_memory();
    *total_bytes = memory_of(current_device());
    return cudaSuccess;
}

/* torch's ordinary allocator */

int cudaMalloc(void **address, size_t size) {
    if (!take_memory(size))
        return cudaErrorMemoryAllocation;
    *address = reserve_addresses(size);
    add_block(&device_blocks, *address, size);
    return cudaSuccess;
}

int cudaFree(void *address) {
    struct block block = remove_block(&device_blocks, address);
    __sync_fetch_and_sub(&used[block.device], block.size);
    if (block.size)
        munmap(block.start, block.size);
    return cudaSuccess;
}

/* torch's expandable segments, which reserve addresses first and add memory piece by piece */

int cuMemGetAllocationGranularity(size_t *granularity) {
    *granularity = GRANULARITY;
    return cudaSuccess;
}

int cuMemAddressReserve(void **address, size_t size) {
    *address = reserve_addresses(size);
    return cudaSuccess;
}

int cuMemCreate(struct block **piece, size_t size) {
    if (!take_memory(size))
        return cudaErrorMemoryAllocation;
    *piece = malloc(sizeof **piece);
    **piece = (struct block){.size = size, .device = current_device()};
    return cudaSuccess;
}

int cuMemRelease(struct block *piece) {
    __sync_fetch_and_sub(&used[piece->device], piece->size);
    free(piece);
    return cudaSuccess;
}

/* Pinned host memory */

int cudaHostRegister(void *address, size_t size) {
    add_block(&pinned_blocks, address, size);
    return cudaSuccess;
}

int cudaHostUnregister(void *address) {
    remove_block(&pinned_blocks, address);
    return cudaSuccess;
}

int cudaHostAlloc(void **address, size_t size) {
    *address = reserve_addresses(size);
    return cudaHostRegister(*address, size);
}

int cudaFreeHost(void *address) {
    struct block block = remove_block(&pinned_blocks, address);
    if (block.size)
        munmap(block.start, block.size);
    return cudaSuccess;
}

int cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, void *address) {
    memset(attributes, 0, sizeof *attributes);
    attributes->type = is_pinned(address) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
    return cudaSuccess;
}

int cuPointerGetAttribute(void **value, int attribute, void *address) {
    enum { DEVICE_POINTER = 3 }; /* of CUpointer_attribute */
    if (attribute == DEVICE_POINTER)
        *value = address;
    return cudaSuccess;
}

/* Copies. Whatever is read from the GPU is zero, with two exceptions. */

/* The first: a small upload can be read back until the next kernel, since DDP sends its bucket indices that way. */
static __thread struct {
    const char *address;
    size_t size;
    char bytes[LARGEST_KEPT_UPLOAD];
} last_upload;

void forget_upload(void) {
    last_upload.size = 0;
}

static void upload(const char *to, const char *from, size_t size) {
    last_upload.address = to;
    last_upload.size = size <= LARGEST_KEPT_UPLOAD ? size : 0;
    memcpy(last_upload.bytes, from, last_upload.size);
}

static void download(char *to, const char *from, size_t size) {
    if (from == last_upload.address && size == last_upload.size)
        memcpy(to, last_upload.bytes, size);
    else if (size == sizeof(bool)) /* The second: a single boolean is true, so that "all are finite" holds. */
        *to = true;
    else
        memset(to, 0, size);
}

static void copy(char *to, const char *from, size_t size, enum cudaMemcpyKind kind) {
    launch(COPY);
    if (kind == cudaMemcpyHostToDevice)
        upload(to, from, size);
    else if (kind == cudaMemcpyDeviceToHost)
        download(to, from, size);
}

int cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
    copy(to, from, size, kind);
    if (kind != cudaMemcpyDeviceToDevice)
        wait_for_copy();
    return cudaSuccess;
}

/* In spite of the name, the host waits for a copy into memory that is not pinned. */
int cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
    copy(to, from, size, kind);
    if (kind == cudaMemcpyDeviceToHost && !is_pinned(to))
        wait_for_copy();
    return cudaSuccess;
}

int cudaMemcpy2DAsync(char *to, size_t to_pitch, const void *from, size_t from_pitch, size_t width, size_t rows,
                      enum cudaMemcpyKind kind) {
    launch(COPY);
    if (kind != cudaMemcpyDeviceToHost)
        return cudaSuccess;
    for (size_t row = 0; row < rows; row++)
        memset(to + row * to_pitch, 0, width);
    if (!is_pinned(to))
        wait_for_copy();
    return cudaSuccess;
}
