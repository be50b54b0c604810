/* A stand-in for libcuda.so.1, which vLLM's extensions link to. A call that could spoil a fork
 * fails, and is written with its process id to the file that SIMULATED_LOG names. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { NO_DEVICE = 100 };

static int record(const char *name) {
    FILE *log = fopen(getenv("SIMULATED_LOG"), "a");
    fprintf(log, "%d %s\n", getpid(), name);
    fclose(log);
    return NO_DEVICE;
}

/* This one initializes nothing, and vLLM 0.35 calls it before the fork. */
int cuDriverGetVersion(int *version) {
    *version = atoi(getenv("SIMULATED_CUDA"));
    return 0;
}

#define FAILS(name) \
    int name(void) { return record(#name); }

/* How the CUDA runtime, Triton and torch first reach the driver. */
FAILS(cuInit)
FAILS(cuDeviceGetCount)
FAILS(cuGetExportTable)
FAILS(cuGetProcAddress)
FAILS(cuGetProcAddress_v2)

/* What else vLLM's extensions import, by `nm -D --undefined-only`. */
FAILS(cuCtxGetCurrent)
FAILS(cuCtxSetCurrent)
FAILS(cuDeviceGetAttribute)
FAILS(cuDevicePrimaryCtxRetain)
FAILS(cuGetErrorString)
FAILS(cuMemAddressFree)
FAILS(cuMemAddressReserve)
FAILS(cuMemCreate)
FAILS(cuMemGetAllocationGranularity)
FAILS(cuMemMap)
FAILS(cuMemRelease)
FAILS(cuMemSetAccess)
FAILS(cuMemUnmap)
FAILS(cuPointerGetAttribute)
FAILS(cuTensorMapEncodeTiled)
