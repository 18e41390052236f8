// A stand-in EGL vendor for the real glvnd loader. It lists and opens devices, and draws nothing.
// An open display gives its device's name as EGL_VENDOR, so a test can see where a simulator landed.
#include <glvnd/libeglabi.h>

#include "topology.h"

int fake_ordinal(unsigned serial);

static const __EGLapiExports* loader;

static EGLBoolean query_devices(EGLint limit, EGLDeviceEXT* result, EGLint* found) {
  load("egl");
  for (*found = 0; *found < count && (!result || *found < limit); ++*found)
    if (result) result[*found] = &devices[*found];
  return EGL_TRUE;
}

static const char* device_string(Device* device, EGLint key) {
  static char text[256];
  if (has(device, 'd')) return NULL;
  if (key == EGL_RENDERER_EXT) return device->name;
  sprintf(text, "EGL_EXT_device_drm EGL_EXT_device_query_name %s %s",
          has(device, 'c') ? "EGL_NV_device_cuda" : "",
          has(device, 'u') ? "EGL_EXT_device_persistent_id" : "");
  return key == EGL_EXTENSIONS ? text : NULL;
}

static EGLBoolean device_attribute(Device* device, EGLint key, EGLAttrib* result) {
  if (has(device, 'd')) raise(SIGSEGV);
  int ordinal = key == EGL_CUDA_DEVICE_NV && has(device, 'c') ? fake_ordinal(device->serial) : -1;
  if (ordinal < 0)
    loader->setEGLError(EGL_BAD_ATTRIBUTE);
  else
    *result = ordinal;
  return ordinal >= 0;
}

static EGLBoolean device_binary(Device* device, EGLint key, EGLint limit, void* result, EGLint* size) {
  memset(result, device->serial, *size = 16);
  return EGL_TRUE;
}

static int is_own(Device* device) { return device >= devices && device < devices + count; }

// glvnd has no dispatch of its own for this extension, and takes the first vendor's.
static EGLBoolean dispatch_binary(Device* device, EGLint key, EGLint limit, void* result, EGLint* size) {
  return is_own(device) && device_binary(device, key, limit, result, size);
}

static EGLDisplay get_display(EGLenum platform, void* device, const EGLAttrib* attributes) {
  return platform == EGL_PLATFORM_DEVICE_EXT && is_own(device) ? device : EGL_NO_DISPLAY;
}

static EGLBoolean initialize(Device* device, EGLint* major, EGLint* minor) {
  if (has(device, 'x')) loader->setEGLError(EGL_NOT_INITIALIZED);
  return !has(device, 'x');
}

static const char* query_string(Device* device, EGLint key) {
  if (!device)
    return "EGL_EXT_device_base EGL_EXT_device_enumeration EGL_EXT_device_query EGL_EXT_platform_base";
  return key == EGL_VENDOR ? device->name : key == EGL_VERSION ? "1.5" : "";
}

static const char* vendor_string(int key) { return "EGL_EXT_platform_device"; }
static EGLBoolean supports(EGLenum api) { return EGL_TRUE; }
static EGLint no_error(void) { return EGL_SUCCESS; }
static EGLBoolean succeed(void) { return EGL_TRUE; }
static void* refuse(void) { return NULL; }
static void set_index(const char* name, int index) {}

static void* find_dispatch(const char* name) {
  return strcmp(name, "eglQueryDeviceBinaryEXT") ? NULL : dispatch_binary;
}

static void* find(const char* name) {
  const struct {
    const char* name;
    void* function;
  } known[] = {
      {"eglQueryDevicesEXT", query_devices},
      {"eglQueryDeviceStringEXT", device_string},
      {"eglQueryDeviceAttribEXT", device_attribute},
      {"eglInitialize", initialize},
      {"eglQueryString", query_string},
      {"eglGetError", no_error},
      {"eglTerminate", succeed},
      {"eglReleaseThread", succeed},
      {"eglBindAPI", succeed},
  };
  for (size_t index = 0; index < sizeof known / sizeof *known; index++)
    if (!strcmp(name, known[index].name)) return known[index].function;
  return strncmp(name, "egl", 3) ? NULL : refuse;
}

EGLBoolean __egl_Main(uint32_t version, const __EGLapiExports* exports, __EGLvendorInfo* vendor,
                      __EGLapiImports* imports) {
  loader = exports;
  imports->getPlatformDisplay = get_display;
  imports->getSupportsAPI = supports;
  imports->getVendorString = vendor_string;
  imports->getProcAddress = find;
  imports->getDispatchAddress = find_dispatch;
  imports->setDispatchIndex = set_index;
  return EGL_TRUE;
}
