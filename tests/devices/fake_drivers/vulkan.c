// A stand-in Vulkan driver for the real loader. It lists devices, and draws nothing.
#include <vulkan/vulkan.h>

#include "topology.h"

static VkResult create_instance(const void* request, const void* allocator, Device** result) {
  load("vulkan");
  *result = calloc(1, sizeof(Device));
  (*result)->loader_word = 0x01CDC0DE;
  return VK_SUCCESS;
}

static VkResult instance_version(uint32_t* result) {
  *result = VK_API_VERSION_1_1;
  return VK_SUCCESS;
}

static VkResult instance_extensions(const char* layer, uint32_t* found, void* result) { return *found = 0; }

static VkResult list_devices(void* instance, uint32_t* found, Device** result) {
  if (!result || *found > (uint32_t)count) *found = count;
  for (uint32_t index = 0; result && index < *found; index++) result[index] = &devices[index];
  return VK_SUCCESS;
}

static VkResult device_extensions(Device* device, const char* layer, uint32_t* found,
                                  VkExtensionProperties* result) {
  *found = has(device, 'p');
  if (result && *found) *result = (VkExtensionProperties){VK_EXT_PCI_BUS_INFO_EXTENSION_NAME, 2};
  return VK_SUCCESS;
}

static void properties(Device* device, VkPhysicalDeviceProperties* result) {
  *result = (VkPhysicalDeviceProperties){.apiVersion = VK_API_VERSION_1_1, .vendorID = 0x10de};
  result->deviceType = has(device, 's')   ? VK_PHYSICAL_DEVICE_TYPE_CPU
                       : has(device, 'i') ? VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU
                                          : VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU;
  strcpy(result->deviceName, device->name);
}

static void chained_properties(Device* device, VkPhysicalDeviceProperties2* result) {
  properties(device, &result->properties);
  for (VkBaseOutStructure* next = result->pNext; next; next = next->pNext) {
    if (next->sType == VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_ID_PROPERTIES)
      memset(((VkPhysicalDeviceIDProperties*)next)->deviceUUID, has(device, 'u') * device->serial,
             VK_UUID_SIZE);
    if (next->sType == VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PCI_BUS_INFO_PROPERTIES_EXT)
      ((VkPhysicalDevicePCIBusInfoPropertiesEXT*)next)->pciBus = device->bus;
  }
}

static VkResult do_nothing(void) { return VK_SUCCESS; }

VkResult vk_icdNegotiateLoaderICDInterfaceVersion(uint32_t* version) {
  if (*version > 3) *version = 3;
  return VK_SUCCESS;
}

void* vk_icdGetInstanceProcAddr(void* instance, const char* name) {
  const struct {
    const char* name;
    void* function;
  } known[] = {
      {"vkCreateInstance", create_instance},
      {"vkEnumerateInstanceVersion", instance_version},
      {"vkEnumerateInstanceExtensionProperties", instance_extensions},
      {"vkEnumeratePhysicalDevices", list_devices},
      {"vkEnumerateDeviceExtensionProperties", device_extensions},
      {"vkGetPhysicalDeviceProperties", properties},
      {"vkGetPhysicalDeviceProperties2", chained_properties},
  };
  for (size_t index = 0; index < sizeof known / sizeof *known; index++)
    if (!strcmp(name, known[index].name)) return known[index].function;
  return do_nothing;  // The loader insists on functions that listing devices never calls.
}
