/* A GPU that computes nothing.

   The library is preloaded in front of the CUDA runtime, the driver, cuBLAS, NCCL and NVML. These files hold the entry
   points that must give an answer. build.py generates all the others, which only return success.

   NVIDIA's prototypes are not included, so a function here lists its arguments only up to the last one that it reads.
   The driver and the runtime use the same numbers for the errors and attributes that occur here. */
#pragma once

#include <driver_types.h>
#include <stdbool.h>
#include <stddef.h>

#pragma GCC visibility push(hidden)

#define KIB 1024L
#define MIB (1024 * KIB)
#define GIB (1024 * MIB)

enum { RUNTIME_VERSION = 13000, UUID_BYTES = 16, UUID_LENGTH = 40 };

/* machine.c */

struct machine {
    const char *name;
    int capability; /* 86 for sm_86 */
    int gpus;
    int slices; /* MIG instances of each GPU, or 0 */
    long memory; /* bytes of each GPU */
    int driver_version; /* the newest CUDA that the driver runs, such as 12080 for 12.8 */
};
extern struct machine machine;

/* A device is a whole GPU or a MIG instance. Its id is one byte, and its UUID is that byte sixteen times. */
enum { NO_DEVICE = 0, WHOLE_GPU = -1, MAX_DEVICES = 256 };
int device_id(int gpu, int slice);
int gpu_of(int id);
bool is_slice(int id);
long memory_of(int id);
void write_uuid(int id, char *text);
int find_uuid(const char *prefix);

/* CUDA numbers the devices that CUDA_VISIBLE_DEVICES names. NVML numbers all GPUs. */
int count_visible(void);
int visible_device(int ordinal);

bool is_hung(int id);
long memory_of_others(int id);

/* device.c */

int current_device(void);
void open_context(void);
void *new_handle(void);
void set_last_error(int error);

/* memory.c */

void forget_upload(void);

/* counters.c, in the same order as in counters.py */

enum counter { ATEN, TRITON, GEMM, COPY, SYNC, COUNTERS };
enum collective { ALL_GATHER, REDUCE_SCATTER, ALL_REDUCE, BROADCAST, REDUCE, GATHER, ALL_TO_ALL, SEND, RECEIVE, KINDS };
enum { MAX_RANKS = 1024 };
void count(enum counter counter);
void count_collective(enum collective kind, int ranks, long bytes);

/* launches.c */

int launch(enum counter counter);
void note_peers(void);
int wait_for_gpu(void);
void wait_for_copy(void);

#pragma GCC visibility pop
