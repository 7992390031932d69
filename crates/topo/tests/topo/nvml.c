/* Stands in for NVML, and is compiled against NVIDIA's header, so that it checks oxccl's types too.
 * It has GPUS of the made-up server's GPUs, the last first. Each has 4 active links, to a switch if SWITCHED, and else
 * to its neighbour. With MIG, the first in PCI order has instances in slots 1 and 4. */
#include <nvml.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

static int users;

static unsigned number(nvmlDevice_t device) { return (uintptr_t)device - 1; }

static nvmlReturn_t locate(unsigned gpu, nvmlPciInfo_t* pci) {
  _Static_assert(sizeof *pci == 68, "the size of PciInfo");
  memset(pci, 0xff, sizeof *pci);
  snprintf(pci->busId, sizeof pci->busId, NVML_DEVICE_PCI_BUS_ID_FMT, 0, 0x13 + gpu / 2 * 16 + gpu % 2, 0);
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlInit_v2(void) { return GPUS && !users++ ? NVML_SUCCESS : NVML_ERROR_DRIVER_NOT_LOADED; }
nvmlReturn_t nvmlShutdown(void) { return users--, NVML_SUCCESS; }
nvmlReturn_t nvmlDeviceGetCount_v2(unsigned* count) { return *count = GPUS, NVML_SUCCESS; }
nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t device, nvmlPciInfo_t* pci) { return locate(number(device), pci); }

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t* device) {
  return *device = (nvmlDevice_t)(uintptr_t)(GPUS - index), NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCudaComputeCapability(nvmlDevice_t device, int* major, int* minor) {
  return *major = 10, *minor = 3, NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetNvLinkState(nvmlDevice_t device, unsigned link, nvmlEnableState_t* state) {
  *state = link < 4 || link == NVML_NVLINK_MAX_LINKS - 1 ? NVML_FEATURE_ENABLED : NVML_FEATURE_DISABLED;
  return link == 0 ? NVML_ERROR_NOT_SUPPORTED : NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetNvLinkRemoteDeviceType(nvmlDevice_t device, unsigned link, nvmlIntNvLinkDeviceType_t* type) {
  return *type = SWITCHED ? NVML_NVLINK_DEVICE_TYPE_SWITCH : NVML_NVLINK_DEVICE_TYPE_GPU, NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetNvLinkRemotePciInfo_v2(nvmlDevice_t device, unsigned link, nvmlPciInfo_t* pci) {
  return SWITCHED ? NVML_ERROR_NOT_SUPPORTED : locate(number(device) ^ 1, pci);
}

#if MIG
nvmlReturn_t nvmlDeviceGetMaxMigDeviceCount(nvmlDevice_t device, unsigned* count) { return *count = 7, NVML_SUCCESS; }

nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t device, unsigned slot, nvmlDevice_t* instance) {
  *instance = (nvmlDevice_t)(uintptr_t)(0xa0 + slot);
  return number(device) == 0 && slot % 3 == 1 ? NVML_SUCCESS : NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t instance, char* uuid, unsigned length) {
  snprintf(uuid, length, "MIG-%02x000000-0000-0000-0000-000000000001", (unsigned)(uintptr_t)instance);
  return NVML_SUCCESS;
}
#endif
