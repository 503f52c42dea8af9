// Answers as NVML's reference says that the driver's library does, for the calls that launcher makes.
// GPU 0 works 20% of the time, GPU 1 is unused, GPU 2 has MIG on, and GPU 3 has fallen off the bus.
// The handle 5 is an instance of GPU 2. A process that holds GPU N has written its id to the file gpu-N.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6, TOO_SMALL = 7, LOST = 15 };
enum { BUSY = 1, UNUSED, MIG_PARENT, BROKEN, MIG_INSTANCE };
typedef long Handle;

int nvmlInitWithFlags(unsigned flags) { return SUCCESS; }

int nvmlDeviceGetCount_v2(unsigned *count) { return *count = 4, SUCCESS; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle *handle) {
    return *handle = index + 1, index < 4 ? SUCCESS : INVALID_ARGUMENT;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, Handle *handle) {
    *handle = !strcmp(uuid, "MIG-a") ? MIG_INSTANCE : !strcmp(uuid, "GPU-b") ? UNUSED : 0;
    return *handle ? SUCCESS : NOT_FOUND;
}

static int unless_whole(Handle gpu) { return gpu == BROKEN ? LOST : gpu >= MIG_PARENT ? NOT_SUPPORTED : SUCCESS; }

int nvmlDeviceGetUtilizationRates(Handle gpu, unsigned rates[2]) {
    return rates[0] = gpu == BUSY ? 20 : 0, unless_whole(gpu);
}

int nvmlDeviceGetPowerUsage(Handle gpu, unsigned *milliwatts) {
    return *milliwatts = gpu == BUSY ? 250000 : 60000, unless_whole(gpu);
}

int nvmlDeviceGetMemoryInfo(Handle gpu, unsigned long long total_free_used[3]) {
    total_free_used[0] = gpu == MIG_INSTANCE ? 10e9 : 80e9;
    total_free_used[2] = gpu == UNUSED ? 5e8 : 6e9;
    return gpu == BROKEN ? LOST : gpu == MIG_PARENT ? NO_PERMISSION : SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(Handle gpu, unsigned *count, unsigned *first_pid) {
    if (gpu == BROKEN || gpu == MIG_PARENT) return gpu == BROKEN ? LOST : NO_PERMISSION;
    char path[4096];
    snprintf(path, sizeof path, "%s/gpu-%ld", getenv("NVML_FOLDER"), gpu - 1);
    FILE *file = fopen(path, "r");
    unsigned room = *count, pid = 0;
    *count = file && fscanf(file, "%u", &pid) == 1;
    if (file) fclose(file);
    if (*count > room) return TOO_SMALL;
    if (*count) *first_pid = pid;
    return SUCCESS;
}
