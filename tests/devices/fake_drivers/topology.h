// Shared by the stand-in drivers: reads one API's device list from the file that FAKE_TOPOLOGY names.
//
// A line is "API NAME SERIAL BUS FLAGS". SERIAL fills the UUID. FLAGS has a letter for each trait:
//   u gives its UUID        p gives its PCI address   c is a CUDA device to EGL   x does not open
//   d is denied by a cgroup s is software             i is integrated             m is a MIG instance
// Built with -DCRASH or -DHANG, a driver does that as soon as it is asked for devices.
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_DEVICES = 32, MIG_SERIAL_OFFSET = 0x40 };

typedef struct {
  uintptr_t loader_word;  // The Vulkan loader owns the first word of every handle.
  char name[64], flags[16];
  unsigned serial, bus;
} Device;

static Device devices[MAX_DEVICES];
static int count;

static inline void load(const char* api) {
#if defined(CRASH)
  *(volatile int*)0 = 0;
#elif defined(HANG)
  for (;;) pause();
#endif
  if (count) return;
  FILE* file = fopen(getenv("FAKE_TOPOLOGY"), "r");
  char own[16];
  Device next = {.loader_word = 0x01CDC0DE};
  while (fscanf(file, "%15s %63s %x %x %15s", own, next.name, &next.serial, &next.bus, next.flags) == 5)
    if (!strcmp(own, api)) devices[count++] = next;
  fclose(file);
}

static inline int has(const Device* device, char flag) { return strchr(device->flags, flag) != NULL; }

static inline void uuid_text(const char* prefix, unsigned serial, char* text) {
  text += sprintf(text, "%s", prefix);
  for (int byte = 0; byte < 16; byte++)
    text += sprintf(text, byte == 0 || (byte >= 4 && byte <= 10 && byte % 2 == 0) ? "-%02x" : "%02x", serial);
}
