/* What was asked of the GPU, by this process and by all processes of the machine together. counters.py reads both. */
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "null_gpu.h"

struct counts {
    long events[COUNTERS];
    long calls[KINDS][MAX_RANKS + 1]; /* by the size of the communicator */
    long bytes[KINDS][MAX_RANKS + 1];
};

struct counts null_gpu_counts;
static struct counts *machine_counts;

__attribute__((constructor)) static void map_machine_counts(void) {
    const char *path = getenv("NULL_GPU_COUNTS");
    int file = path ? open(path, O_RDWR) : -1;
    if (file < 0)
        return;
    machine_counts = mmap(NULL, sizeof(struct counts), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
}

void count(enum counter counter) {
    __sync_fetch_and_add(&null_gpu_counts.events[counter], 1);
    if (machine_counts)
        __sync_fetch_and_add(&machine_counts->events[counter], 1);
}

static void add_collective(struct counts *counts, enum collective kind, int ranks, long bytes) {
    __sync_fetch_and_add(&counts->calls[kind][ranks], 1);
    __sync_fetch_and_add(&counts->bytes[kind][ranks], bytes);
}

void count_collective(enum collective kind, int ranks, long bytes) {
    add_collective(&null_gpu_counts, kind, ranks, bytes);
    if (machine_counts)
        add_collective(machine_counts, kind, ranks, bytes);
}
