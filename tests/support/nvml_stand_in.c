/* A libnvidia-ml.so.1 for tests. GPU 0 draws 300 W and GPU 1 draws 100 W. Their counters tick every 100 ms.
   It lacks the newer call for clock events on purpose, as old drivers do. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { OK = 0, INVALID = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, NO_DRIVER = 9 };

/* Set by the tests, through ctypes or as NVML_STAND_IN_<name> in a subprocess's environment. */
int gpus, counter_error, power_error, temperature_error, delay_ms, counter_percent = 100, throttle, clock_mhz = 1980;
int calls_on_main_thread;
/* The plain power is a mean over a second, which lags behind the instant power of field 186. */
int mean_percent = 100, has_instant_power = 1, architecture = 9, power_limit_w = 700;

typedef struct { int index, is_slice; } Device;
static Device boards[] = {{0, 0}, {1, 0}}, slice = {0, 1};
static const char *uuids[] = {"GPU-aaaa", "GPU-bbbb"};
static const double watts[] = {300, 100};
static pthread_t main_thread;

__attribute__((constructor)) static void configure(void) {
    main_thread = pthread_self();
    if (getenv("NVML_STAND_IN_gpus")) gpus = atoi(getenv("NVML_STAND_IN_gpus"));
    if (getenv("NVML_STAND_IN_counter_error")) counter_error = atoi(getenv("NVML_STAND_IN_counter_error"));
    if (getenv("NVML_STAND_IN_delay_ms")) delay_ms = atoi(getenv("NVML_STAND_IN_delay_ms"));
}

static double now_s(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static int answer(int error) {
    calls_on_main_thread += pthread_equal(pthread_self(), main_thread) != 0;
    if (delay_ms) usleep(1000 * delay_ms);
    return error;
}

int nvmlInitWithFlags(unsigned flags) { return answer(gpus ? OK : NO_DRIVER); }
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int error) { return "stand-in error"; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = gpus; return OK; }
int nvmlDeviceGetUUID(Device *device, char *text, unsigned size) { snprintf(text, size, "%s", uuids[device->index]); return OK; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device **device) {
    if (index >= (unsigned)gpus) return INVALID;
    *device = &boards[index];
    return OK;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, Device **device) {
    if (!strcmp(uuid, "MIG-cccc")) { *device = &slice; return OK; }
    for (int index = 0; index < gpus; index++)
        if (!strcmp(uuid, uuids[index])) { *device = &boards[index]; return OK; }
    return NOT_FOUND;
}

int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(Device *device, Device **board) { *board = &boards[device->index]; return OK; }

int nvmlDeviceGetTotalEnergyConsumption(Device *device, unsigned long long *millijoules) {
    *millijoules = (unsigned long long)(now_s() * 10) * watts[device->index] * counter_percent;
    return answer(device->is_slice ? NOT_SUPPORTED : counter_error);
}

int nvmlDeviceGetPowerUsage(Device *device, unsigned *milliwatts) {
    *milliwatts = 10 * mean_percent * watts[device->index];
    return answer(device->is_slice ? NOT_SUPPORTED : power_error);
}

int nvmlDeviceGetArchitecture(Device *device, unsigned *found) { *found = architecture; return OK; }
int nvmlDeviceGetEnforcedPowerLimit(Device *device, unsigned *milliwatts) { *milliwatts = 1000 * power_limit_w; return OK; }
int nvmlDeviceGetPowerManagementDefaultLimit(Device *device, unsigned *milliwatts) { *milliwatts = 700000; return OK; }
int nvmlDeviceGetUtilizationRates(Device *device, unsigned rates[2]) { rates[0] = 87; rates[1] = 40; return answer(OK); }
int nvmlDeviceGetTemperature(Device *device, int sensor, unsigned *celsius) { *celsius = 64; return answer(temperature_error); }
int nvmlDeviceGetClockInfo(Device *device, int kind, unsigned *mhz) { *mhz = clock_mhz; return OK; }
int nvmlDeviceGetMaxClockInfo(Device *device, int kind, unsigned *mhz) { *mhz = 1980; return OK; }
int nvmlDeviceGetCurrentClocksThrottleReasons(Device *device, unsigned long long *bits) { *bits = throttle; return OK; }

typedef struct { unsigned pid; unsigned long long bytes; unsigned instances[2]; } Process;

/* On GPU 0: the first process always, and the second unless its id is 0, each with its share of the GPU's time. */
int first_pid = 1, first_percent = 50, second_pid, second_percent, utilization_error;

/* On GPU 1 computes the one whose id is in the file `on-gpu-1`. */
int nvmlDeviceGetComputeRunningProcesses_v3(Device *device, unsigned *count, Process *processes) {
    unsigned pid = device->index == 0 ? first_pid : 0, second = device->index == 0 ? second_pid : 0, room = *count;
    FILE *file = pid ? NULL : fopen("on-gpu-1", "r");
    if (file && fscanf(file, "%u", &pid) != 1) pid = 0;
    if (file) fclose(file);
    *count = (pid != 0) + (second != 0);
    if (room < *count) return INSUFFICIENT_SIZE;
    if (pid) processes[0].pid = pid;
    if (second) processes[1].pid = second;
    return OK;
}

typedef struct { unsigned pid; unsigned long long time_us; unsigned sm, memory, encoder, decoder; } Sample;

int nvmlDeviceGetProcessUtilization(Device *device, Sample *samples, unsigned *count, unsigned long long since_us) {
    if (utilization_error) return utilization_error;
    *count = 2;
    if (!samples) return INSUFFICIENT_SIZE;
    samples[0] = (Sample){first_pid, since_us + 1, first_percent};
    samples[1] = (Sample){second_pid, since_us + 1, second_percent};
    return answer(OK);
}

typedef struct { unsigned id, scope; long long time, latency; int type, status; unsigned long long value; } Field;
int nvlink_kib;

int nvmlDeviceGetFieldValues(Device *device, int count, Field *fields) {
    for (int index = 0; index < count; index++) {
        Field *field = &fields[index];
        if (field->id == 186) {
            field->status = answer(has_instant_power && !device->is_slice ? power_error : NOT_SUPPORTED);
            field->value = 1000 * watts[device->index];
            continue;
        }
        /* Only GPU 0 has links, four of them. A scope names one, or all. */
        field->status = device->index == 0 && (field->id == 138 || field->id == 139) ? OK : NOT_SUPPORTED;
        field->value = (unsigned long long)nvlink_kib * (field->id == 138 ? 1 : 2) * (field->scope == 0xFFFFFFFF ? 4 : 1);
    }
    return OK;
}
