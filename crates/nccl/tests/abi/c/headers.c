/* The headers' layouts and version are NCCL's. This is both C99 and C++. */

#undef NDEBUG
#include <assert.h>
#include <oxccl.h>

int main(void) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  int version = 0;
  assert(ncclGetVersion(&version) == ncclSuccess && version == 23207 && version == NCCL_VERSION_CODE);
  assert(NCCL_VERSION(NCCL_MAJOR, NCCL_MINOR, NCCL_PATCH) == version && NCCL_VERSION(2, 8, 4) == 2804);
  assert(sizeof(ncclUniqueId) == 128 && sizeof(ncclRedOp_t) == 4 && sizeof config == 120);
  assert(offsetof(ncclConfig_t, blocking) == 16 && offsetof(ncclConfig_t, netName) == 32);
  assert(offsetof(ncclConfig_t, commName) == 48 && offsetof(ncclConfig_t, nvlsHostMode) == 112);
  assert(config.nvlsHostMode == NCCL_CONFIG_UNDEF_INT && config.commName == NCCL_CONFIG_UNDEF_PTR);
  assert(oxcclBarrier(NCCL_COMM_NULL, (cudaStream_t)0) == ncclInvalidArgument);
#ifdef WITH_CUDA
  cudaStreamSynchronize(0);
#endif
  return 0;
}
