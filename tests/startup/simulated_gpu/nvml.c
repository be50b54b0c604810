/* A stand-in for libnvidia-ml.so.1 that reports the GPUs described by variables:
 * SIMULATED_GPUS, SIMULATED_NAME, SIMULATED_MIB (0: a MIG slice, which may not ask),
 * SIMULATED_CAPABILITY (89 for 8.9) and SIMULATED_CUDA (13000 for 13.0). */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6 };
enum { RESERVED_MIB = 470 };

/* A handle is the GPU's index plus one. */
typedef uintptr_t Device;

typedef struct {
    unsigned long long total, free, used;
} Memory;

typedef struct {
    unsigned version;
    unsigned long long total, reserved, free, used;
} MemoryV2;

static unsigned long long setting(const char *name) { return strtoull(getenv(name), NULL, 10); }

int nvmlInit(void) { return SUCCESS; }
int nvmlInit_v2(void) { return SUCCESS; }
int nvmlInitWithFlags(unsigned flags) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }
const char *nvmlErrorString(int code) { return "Simulated error"; }
int nvmlSystemGetConfComputeState(void *state) { return NOT_SUPPORTED; }

int nvmlSystemGetCudaDriverVersion(int *version) {
    *version = setting("SIMULATED_CUDA");
    return SUCCESS;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = setting("SIMULATED_GPUS");
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device *device) {
    *device = index + 1;
    return index < setting("SIMULATED_GPUS") ? SUCCESS : INVALID_ARGUMENT;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, Device *device) {
    unsigned index;
    if (sscanf(uuid, "GPU-%8x", &index) != 1) return NOT_FOUND;
    return nvmlDeviceGetHandleByIndex_v2(index, device);
}

int nvmlDeviceGetIndex(Device device, unsigned *index) {
    *index = device - 1;
    return SUCCESS;
}

int nvmlDeviceGetUUID(Device device, char *uuid, unsigned length) {
    snprintf(uuid, length, "GPU-%08x-0000-0000-0000-000000000000", (unsigned)device - 1);
    return SUCCESS;
}

int nvmlDeviceGetName(Device device, char *name, unsigned length) {
    snprintf(name, length, "%s", getenv("SIMULATED_NAME"));
    return SUCCESS;
}

int nvmlDeviceGetCudaComputeCapability(Device device, int *major, int *minor) {
    *major = setting("SIMULATED_CAPABILITY") / 10;
    *minor = setting("SIMULATED_CAPABILITY") % 10;
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(Device device, Memory *memory) {
    memory->total = setting("SIMULATED_MIB") << 20;
    memory->used = (unsigned long long)RESERVED_MIB << 20;
    memory->free = memory->total - memory->used;
    return memory->total ? SUCCESS : NO_PERMISSION;
}

int nvmlDeviceGetMemoryInfo_v2(Device device, MemoryV2 *memory) {
    Memory plain;
    int result = nvmlDeviceGetMemoryInfo(device, &plain);
    *memory = (MemoryV2){memory->version, plain.total, plain.used, plain.free, 0};
    return result;
}
