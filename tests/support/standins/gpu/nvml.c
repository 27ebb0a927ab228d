/* libnvidia-ml.so.1, as far as pynvml, Dask and dask-cuda call it. See machine.h. */
#include "machine.h"
#include <dlfcn.h>

enum { UNINITIALIZED = 1, INVALID_ARGUMENT = 2, NOT_FOUND = 6, TIMEOUT = 10, XID_EVENT = 8 };
static int started;

/* Defines a call that fails with `error` if that is not 0, and otherwise does `effect`. */
#define CALL(name, parameters, error, effect) \
    int nvml##name parameters { \
        int failure = started ? (error) : UNINITIALIZED; \
        if (!failure) effect; \
        return failure; \
    }

/* The same for a query of the device `d`, which fails first of all if that is lost. */
#define QUERY(name, parameters, error, effect) \
    CALL(name, parameters, fault(d) ? fault(d) : (error), effect)
#define ONLY_SLICES (d->parent ? 0 : INVALID_ARGUMENT)

static int fault(Device *d) {
    return *d->lost_file && !access(d->lost_file, F_OK) ? GPU_IS_LOST : d->error;
}

int nvmlInitWithFlags(unsigned flags) {
    dlopen("libcuda.so.1", RTLD_NOW); /* as the real one does, without starting it */
    int error = start("nvmlInit");
    started = !error;
    return error;
}
const char *nvmlErrorString(int error) { return "stand-in error"; }

static Device *by_uuid(const char *uuid) {
    for (int i = 0; i < device_count; i++)
        if (!strcmp(devices[i].uuid, uuid)) return &devices[i];
    return NULL;
}

CALL(Shutdown, (void), 0, {})
CALL(SystemGetDriverVersion, (char *out, unsigned size), 0, strcpy(out, "580.00.00"))
CALL(DeviceGetCount_v2, (unsigned *out), 0, *out = card_count)
CALL(DeviceGetHandleByIndex_v2, (unsigned i, Device **out),
     i < card_count ? fault(cards[i]) : INVALID_ARGUMENT, *out = cards[i])
CALL(DeviceGetHandleByUUID, (const char *uuid, Device **out),
     by_uuid(uuid) ? fault(by_uuid(uuid)) : NOT_FOUND, *out = by_uuid(uuid))
QUERY(DeviceGetName, (Device *d, char *out, unsigned size), 0, strcpy(out, d->name))
QUERY(DeviceGetUUID, (Device *d, char *out, unsigned size), 0, strcpy(out, d->uuid))
QUERY(DeviceGetIndex, (Device *d, unsigned *out), 0, *out = d->index)
QUERY(DeviceGetMemoryInfo, (Device *d, unsigned long long *out), d->memory_error,
     (out[0] = out[1] = d->memory, out[2] = 0))
QUERY(DeviceGetUtilizationRates, (Device *d, unsigned *out), d->parent ? NOT_SUPPORTED : 0,
     out[0] = out[1] = 0)
QUERY(DeviceGetCudaComputeCapability, (Device *d, int *major, int *minor),
     d->parent ? INVALID_ARGUMENT : 0, (*major = d->major, *minor = d->minor))
QUERY(DeviceGetCpuAffinity, (Device *d, unsigned words, unsigned long *out),
     d->parent ? INVALID_ARGUMENT : d->cpus ? 0 : NOT_SUPPORTED, out[0] = d->cpus)
QUERY(DeviceGetMigMode, (Device *d, unsigned *now, unsigned *next),
     d->mig || d->major >= 8 ? 0 : NOT_SUPPORTED, *now = *next = d->mig)
QUERY(DeviceGetMaxMigDeviceCount, (Device *d, unsigned *out), 0, *out = d->mig ? d->slices + 1 : 0)
QUERY(DeviceGetMigDeviceHandleByIndex, (Device *d, unsigned i, Device **out),
     i < d->slices ? 0 : NOT_FOUND, *out = d + 1 + i)
QUERY(DeviceIsMigDeviceHandle, (Device *d, unsigned *out), 0, *out = d->parent != NULL)
QUERY(DeviceGetDeviceHandleFromMigDeviceHandle, (Device *d, Device **out), ONLY_SLICES, *out = d->parent)
QUERY(DeviceGetGpuInstanceId, (Device *d, unsigned *out), ONLY_SLICES, *out = d - d->parent)
QUERY(DeviceGetComputeInstanceId, (Device *d, unsigned *out), ONLY_SLICES, *out = 0)
QUERY(DeviceGetComputeRunningProcesses_v3, (Device *d, unsigned *count, void *out), 0, *count = 0)
QUERY(DeviceGetComputeRunningProcesses_v2, (Device *d, unsigned *count, void *out), 0, *count = 0)
QUERY(DeviceGetComputeRunningProcesses, (Device *d, unsigned *count, void *out), 0, *count = 0)

typedef struct { char awaited[MOST]; } EventSet;
typedef struct { Device *device; unsigned long long type, data; unsigned instance, compute; } Event;

static int next_event(EventSet *set, Event *out) {
    for (int i = 0; i < device_count; i++) {
        FILE *file = set->awaited[i] ? fopen(devices[i].xid_file, "r") : NULL;
        if (!file) continue;
        *out = (Event){&devices[i], XID_EVENT, 0, ~0U, ~0U};
        int written = fscanf(file, "%llu", &out->data) == 1;
        fclose(file);
        if (written) return set->awaited[i] = 0, 1;
    }
    return 0;
}

static int wait_for_event(EventSet *set, Event *out, unsigned milliseconds) {
    for (unsigned waited = 0; !next_event(set, out); waited += 20) {
        if (waited >= milliseconds) return TIMEOUT;
        usleep(20000);
    }
    return 0;
}

CALL(EventSetCreate, (EventSet **out), 0, *out = calloc(1, sizeof **out))
CALL(EventSetFree, (EventSet *set), 0, free(set))
CALL(EventSetWait_v2, (EventSet *set, Event *out, unsigned milliseconds),
     set ? wait_for_event(set, out, milliseconds) : INVALID_ARGUMENT, {})
QUERY(DeviceGetSupportedEventTypes, (Device *d, unsigned long long *out),
      d->parent ? INVALID_ARGUMENT : 0, *out = XID_EVENT)
QUERY(DeviceRegisterEvents, (Device *d, unsigned long long types, EventSet *set),
      d->parent ? INVALID_ARGUMENT : types & ~XID_EVENT ? NOT_SUPPORTED : 0,
      set->awaited[d - devices] = types == XID_EVENT)
