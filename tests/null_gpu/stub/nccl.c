/* Collectives are counted and move nothing. No rank waits for another, so one process can play rank 0 of many. */
#include <stdlib.h>
#include <string.h>

#include "null_gpu.h"

enum { SUCCESS = 0, INVALID_USAGE = 5 }; /* of ncclResult_t */
enum { VERSION = 23007, UNIQUE_ID_BYTES = 128 };

enum dtype { INT8, UINT8, INT32, UINT32, INT64, UINT64, FLOAT16, FLOAT32, FLOAT64, BFLOAT16, FLOAT8_E4M3, FLOAT8_E5M2 };

static const int BYTES_OF[] = {
    [INT8] = 1,    [UINT8] = 1,    [FLOAT8_E4M3] = 1, [FLOAT8_E5M2] = 1,
    [FLOAT16] = 2, [BFLOAT16] = 2,
    [INT32] = 4,   [UINT32] = 4,   [FLOAT32] = 4,
    [INT64] = 8,   [UINT64] = 8,   [FLOAT64] = 8,
};

struct communicator {
    int ranks;
};

int ncclGetVersion(int *version) {
    *version = VERSION;
    return SUCCESS;
}

int ncclGetUniqueId(char *id) {
    memset(id, 1, UNIQUE_ID_BYTES);
    return SUCCESS;
}

const char *ncclGetErrorString(void) {
    return "the null GPU cannot split a communicator, nor make one of more than 1024 ranks";
}

const char *ncclGetLastError(void) {
    return ncclGetErrorString();
}

/* Communicators */

int ncclCommInitRank(struct communicator **made, int ranks) {
    if (ranks > MAX_RANKS)
        return INVALID_USAGE;
    *made = malloc(sizeof **made);
    (*made)->ranks = ranks;
    return SUCCESS;
}

int ncclCommInitRankConfig(struct communicator **made, int ranks) {
    return ncclCommInitRank(made, ranks);
}

int ncclCommInitRankScalable(struct communicator **made, int ranks) {
    return ncclCommInitRank(made, ranks);
}

/* Only the other ranks know how large the part would be, and a guess would make the counted bytes wrong. */
int ncclCommSplit(void) {
    return INVALID_USAGE;
}

int ncclCommCount(struct communicator *group, int *ranks) {
    *ranks = group->ranks;
    return SUCCESS;
}

int ncclCommGetAsyncError(struct communicator *group, int *error) {
    *error = SUCCESS;
    return SUCCESS;
}

/* Collectives. The bytes counted are those of the whole tensor, before it is scattered or after it is gathered. */

static int record(enum collective kind, size_t elements, enum dtype dtype, struct communicator *group) {
    if (group->ranks > 1)
        note_peers();
    count_collective(kind, group->ranks, elements * BYTES_OF[dtype]);
    return SUCCESS;
}

int ncclAllGather(void *from, void *to, size_t each, enum dtype dtype, struct communicator *group) {
    return record(ALL_GATHER, each * group->ranks, dtype, group);
}

int ncclReduceScatter(void *from, void *to, size_t each, enum dtype dtype, int op, struct communicator *group) {
    return record(REDUCE_SCATTER, each * group->ranks, dtype, group);
}

int ncclAllReduce(void *from, void *to, size_t elements, enum dtype dtype, int op, struct communicator *group) {
    return record(ALL_REDUCE, elements, dtype, group);
}

int ncclBroadcast(void *from, void *to, size_t elements, enum dtype dtype, int root, struct communicator *group) {
    return record(BROADCAST, elements, dtype, group);
}

int ncclBcast(void *buffer, size_t elements, enum dtype dtype, int root, struct communicator *group) {
    return record(BROADCAST, elements, dtype, group);
}

int ncclReduce(void *from, void *to, size_t elements, enum dtype dtype, int op, int root, struct communicator *group) {
    return record(REDUCE, elements, dtype, group);
}

int ncclGather(void *from, void *to, size_t each, enum dtype dtype, int root, struct communicator *group) {
    return record(GATHER, each * group->ranks, dtype, group);
}

int ncclAlltoAll(void *from, void *to, size_t each, enum dtype dtype, struct communicator *group) {
    return record(ALL_TO_ALL, each * group->ranks, dtype, group);
}

int ncclSend(void *from, size_t elements, enum dtype dtype, int peer, struct communicator *group) {
    return record(SEND, elements, dtype, group);
}

int ncclRecv(void *to, size_t elements, enum dtype dtype, int peer, struct communicator *group) {
    return record(RECEIVE, elements, dtype, group);
}
