// A stand-in for libnvidia-ml.so.1. It ignores CUDA_VISIBLE_DEVICES, as the real one does.
#include "topology.h"

int nvmlInit_v2(void) {
  load("nvml");
  return count ? 0 : 999;
}

const char* nvmlErrorString(int status) { return "Unknown Error"; }

int nvmlSystemGetDriverVersion(char* text, unsigned size) { return snprintf(text, size, "555.55") < 0; }

int nvmlDeviceGetCount_v2(unsigned* result) {
  *result = count;
  return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device** result) {
  *result = &devices[index];
  return 0;
}

int nvmlDeviceGetName(Device* device, char* text, unsigned size) {
  return snprintf(text, size, "%s", device->name) < 0;
}

int nvmlDeviceGetUUID(Device* device, char* text, unsigned size) {
  uuid_text("GPU", device->serial, text);
  return 0;
}

typedef struct {
  char legacy_id[16];
  unsigned domain, bus, device, model, subsystem;
  char id[32];
} PciInfo;

int nvmlDeviceGetPciInfo_v3(Device* device, PciInfo* result) {
  *result = (PciInfo){.bus = device->bus};
  return 0;
}
