/* The GPUs that this machine pretends to have, and the faults planted in them. machine.py sets the variables. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "null_gpu.h"

enum { IDS_PER_GPU = 16 };

struct machine machine;
static const char *faults;

static int number_in(const char *variable) {
    const char *text = getenv(variable);
    return text ? atoi(text) : 0;
}

__attribute__((constructor)) static void read_environment(void) {
    machine.name = getenv("NULL_GPU_NAME");
    machine.capability = number_in("NULL_GPU_CAPABILITY");
    machine.gpus = number_in("NULL_GPU_COUNT");
    machine.slices = number_in("NULL_GPU_SLICES");
    machine.memory = number_in("NULL_GPU_MIB") * MIB;
    machine.driver_version = number_in("NULL_GPU_DRIVER");
    faults = getenv("NULL_GPU_FAULTS");
}

int device_id(int gpu, int slice) {
    return (gpu + 1) * IDS_PER_GPU + slice + 1;
}

int gpu_of(int id) {
    return id / IDS_PER_GPU - 1;
}

bool is_slice(int id) {
    return id != device_id(gpu_of(id), WHOLE_GPU);
}

long memory_of(int id) {
    return is_slice(id) ? machine.memory / machine.slices : machine.memory;
}

void write_uuid(int id, char *text) {
    text += sprintf(text, is_slice(id) ? "MIG" : "GPU");
    for (int byte = 0; byte < UUID_BYTES; byte++) {
        bool starts_group = byte == 0 || byte == 4 || byte == 6 || byte == 8 || byte == 10;
        text += sprintf(text, starts_group ? "-%02x" : "%02x", id);
    }
}

int find_uuid(const char *prefix) {
    for (int gpu = 0; gpu < machine.gpus; gpu++) {
        for (int slice = WHOLE_GPU; slice < machine.slices; slice++) {
            char uuid[UUID_LENGTH + 1];
            write_uuid(device_id(gpu, slice), uuid);
            if (strncmp(uuid, prefix, strlen(prefix)) == 0)
                return device_id(gpu, slice);
        }
    }
    return NO_DEVICE;
}

/* Find the device that one entry of CUDA_VISIBLE_DEVICES names, by its index or by the start of its UUID. */
static int find_entry(const char *entry) {
    char *end;
    long index = strtol(entry, &end, 10);
    if (end == entry)
        return find_uuid(entry);
    return index >= 0 && index < machine.gpus ? device_id(index, WHOLE_GPU) : NO_DEVICE;
}

static int visible[MAX_DEVICES];
static int visible_count = -1;

/* Read CUDA_VISIBLE_DEVICES as CUDA does: at its first use, and up to the first entry that names nothing. */
static void list_visible(void) {
    int found = 0;
    const char *setting = getenv("CUDA_VISIBLE_DEVICES");
    if (setting) {
        char *entries = strdup(setting);
        char *rest;
        for (char *entry = strtok_r(entries, ",", &rest); entry; entry = strtok_r(NULL, ",", &rest)) {
            if (find_entry(entry) == NO_DEVICE)
                break;
            visible[found++] = find_entry(entry);
        }
        free(entries);
    } else {
        for (int gpu = 0; gpu < machine.gpus; gpu++)
            visible[found++] = device_id(gpu, WHOLE_GPU);
    }
    if (machine.slices && found) { /* a process can use only one MIG instance */
        found = 1;
        if (!is_slice(visible[0]))
            visible[0] = device_id(gpu_of(visible[0]), 0);
    }
    visible_count = found;
}

int count_visible(void) {
    if (visible_count < 0)
        list_visible();
    return visible_count;
}

int visible_device(int ordinal) {
    return ordinal >= 0 && ordinal < count_visible() ? visible[ordinal] : NO_DEVICE;
}

/* Tell whether the file hang-N exists for this GPU. */
bool is_hung(int id) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/hang-%d", faults, gpu_of(id));
    return access(path, F_OK) == 0;
}

/* Read from the file taken-N how many bytes of this GPU another program holds. */
long memory_of_others(int id) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/taken-%d", faults, gpu_of(id));
    FILE *file = fopen(path, "r");
    if (!file)
        return 0;
    long bytes;
    if (fscanf(file, "%ld", &bytes) != 1)
        bytes = 0;
    fclose(file);
    return bytes;
}
