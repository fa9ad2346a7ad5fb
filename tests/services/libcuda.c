/* The one stand-in for the driver's library. `Machine` writes the files that lie beside it.
 *
 * Like the real one, it numbers the fastest cards first unless told otherwise, ends the list of
 * visible devices at the first wrong name, and shows only one device of each group of MIG instances.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { HANG = -1, CRASH = -2, NOT_INITIALIZED = 3, NO_DEVICE = 100, INVALID_DEVICE = 101 };
enum { MOST = 64, ILLEGAL_ADDRESS = 700, MAJOR = 75, MINOR = 76 };

struct device {
    char uuid[64], group[64];
    int number, context_error, major, minor;
};

static struct device all[MOST], *visible[MOST];
static int total, count, is_started, sticky_error;

static FILE *beside(const char *prefix, const char *name) {
    Dl_info self;
    char path[4096];
    dladdr((void *)beside, &self);
    int folder = strrchr(self.dli_fname, '/') - self.dli_fname;
    snprintf(path, sizeof path, "%.*s/%s%s", folder, self.dli_fname, prefix, name);
    return fopen(path, "r");
}

static const char *variable(const char *name, const char *otherwise) {
    return getenv(name) ? getenv(name) : otherwise;
}

static void show(struct device *device) {
    for (int at = 0; at < count; at++)
        if (!strcmp(visible[at]->group, device->group)) return;
    visible[count++] = device;
}

static struct device *named(const char *token) {
    char number[16];
    for (struct device *one = all; one < all + total; one++) {
        snprintf(number, sizeof number, "%d", one->number);
        if (!strcmp(token, number) || !strncmp(token, one->uuid, strlen(token))) return one;
    }
    return NULL;
}

int cuInit(unsigned flags) {
    int error = 0;
    if (is_started) return 0;
    FILE *file = beside("cuda-error-", variable("SLURMD_NODENAME", "here"));
    if (file && fscanf(file, "%d", &error) == 1) {
        while (error == HANG) pause();
        if (error == CRASH) abort();
        return error;
    }
    file = beside("cuda-", variable("CUDA_DEVICE_ORDER", "FASTEST_FIRST"));
    for (struct device *one = all; file && total < MOST; one++, total++)
        if (fscanf(file, "%63s %63s %d %d %d.%d", one->uuid, one->group, &one->number,
                   &one->context_error, &one->major, &one->minor) != 6)
            break;
    const char *names = getenv("CUDA_VISIBLE_DEVICES");
    for (int at = 0; !names && at < total; at++) show(all + at);
    for (char *token = names ? strtok(strdup(names), ",") : NULL; token && named(token);
         token = strtok(NULL, ","))
        show(named(token));
    is_started = count > 0;
    return count ? 0 : NO_DEVICE;
}

int cuDeviceGetCount(int *answer) {
    *answer = count;
    return is_started ? 0 : NOT_INITIALIZED;
}

int cuDeviceGet(int *device, int ordinal) {
    *device = ordinal;
    return !is_started ? NOT_INITIALIZED : ordinal < count ? 0 : INVALID_DEVICE;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    if (device >= count) return INVALID_DEVICE;
    *value = attribute == MAJOR ? visible[device]->major : visible[device]->minor;
    return attribute != MAJOR && attribute != MINOR;
}

int cuDeviceGetUuid_v2(unsigned char *uuid, int device) {
    if (device >= count) return INVALID_DEVICE;
    const char *text = visible[device]->uuid + strlen("GPU-");
    for (int at = 0; at < 16; at++, text += 2) {
        text += *text == '-';
        sscanf(text, "%2hhx", uuid + at);
    }
    return 0;
}

int cuDevicePrimaryCtxRetain(void **context, int device) {
    if (device >= count) return INVALID_DEVICE;
    *context = visible[device];
    return visible[device]->context_error;
}

int cuDevicePrimaryCtxRelease_v2(int device) { return device < count ? 0 : INVALID_DEVICE; }

int cuGetErrorString(int error, const char **text) {
    *text = error == 802 ? "system not yet initialized" : NULL;
    if (error == ILLEGAL_ADDRESS) *text = "an illegal memory access was encountered";
    return !*text;
}

/* Every kernel writes where it must not, and that shows only at the next synchronisation. */
int cuModuleLoadData(void **module, const char *ptx) {
    *module = (void *)ptx;
    return is_started ? 0 : NOT_INITIALIZED;
}

int cuModuleGetFunction(void **function, void *module, const char *name) {
    *function = strstr(module, name);
    return *function ? 0 : 500;
}

int cuLaunchKernel(void *function, ...) {
    sticky_error = ILLEGAL_ADDRESS;
    return 0;
}

int cuCtxSynchronize(void) { return sticky_error; }
