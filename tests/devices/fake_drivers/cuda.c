// A stand-in for libcuda.so.1. Its lines are in the default order, fastest first.
#include "topology.h"

static Device* visible[MAX_DEVICES];
static int visible_count, started;

static unsigned own_serial(const Device* device) {
  return device->serial + has(device, 'm') * MIG_SERIAL_OFFSET;
}

static int by_bus(const void* a, const void* b) { return ((Device*)a)->bus - ((Device*)b)->bus; }

static Device* find(const char* entry, int by_uuid) {
  if (!by_uuid) {
    char* end;
    long index = strtol(entry, &end, 10);
    return end != entry && index >= 0 && index < count ? &devices[index] : NULL;
  }
  Device* found = NULL;
  for (int index = 0; index < count; index++) {
    char text[64];
    uuid_text(has(&devices[index], 'm') ? "MIG" : "GPU", own_serial(&devices[index]), text);
    if (strlen(entry) < 4 || strncmp(text, entry, strlen(entry))) continue;
    if (found) return NULL;
    found = &devices[index];
  }
  return found;
}

// The first invalid entry ends the list, and a repeat empties it.
static void apply_mask(char* mask) {
  int by_uuid = *mask == 'G' || *mask == 'M';
  for (char* entry; (entry = strsep(&mask, ","));) {
    Device* device = find(entry, by_uuid);
    if (!device) return;
    for (int earlier = 0; earlier < visible_count; earlier++)
      if (visible[earlier] == device) {
        visible_count = 0;
        return;
      }
    visible[visible_count++] = device;
    if (has(device, 'm')) return;
  }
}

int cuInit(unsigned flags) {
  if (!started++) {
    load("cuda");
    const char *order = getenv("CUDA_DEVICE_ORDER"), *mask = getenv("CUDA_VISIBLE_DEVICES");
    if (order && !strcmp(order, "PCI_BUS_ID")) qsort(devices, count, sizeof(Device), by_bus);
    if (mask) apply_mask(strdup(mask));
    for (int index = 0; !mask && index < count; index++) visible[visible_count++] = &devices[index];
  }
  return visible_count ? 0 : 100;
}

// For the EGL stand-in, whose CUDA attribute follows the mask.
int fake_ordinal(unsigned serial) {
  cuInit(0);
  for (int ordinal = 0; ordinal < visible_count; ordinal++)
    if (visible[ordinal]->serial == serial) return ordinal;
  return -1;
}

int cuDriverGetVersion(int* result) { return !(*result = 12040); }

int cuDeviceGetCount(int* result) {
  *result = visible_count;
  return 0;
}

int cuDeviceGet(int* result, int ordinal) {
  *result = ordinal;
  return ordinal < visible_count ? 0 : 101;
}

int cuDeviceGetName(char* text, int size, int ordinal) {
  return snprintf(text, size, "%s", visible[ordinal]->name) < 0;
}

int cuDeviceGetPCIBusId(char* text, int size, int ordinal) {
  return snprintf(text, size, "0000:%02X:00.0", visible[ordinal]->bus) < 0;
}

int cuDeviceGetUuid(char* result, int ordinal) { return !memset(result, visible[ordinal]->serial, 16); }

int cuDeviceGetUuid_v2(char* result, int ordinal) {
  return !memset(result, own_serial(visible[ordinal]), 16);
}
