/* The headers' constants are NCCL's, and their initializers are complete. This is both C99 and C++. */

#undef NDEBUG
#include <assert.h>
#ifdef FOR_RCCL
#include <rccl/rccl.h>
typedef hipStream_t Stream;
#if RCCL_BFLOAT16 + RCCL_FLOAT8 + RCCL_GATHER_SCATTER + RCCL_ALLTOALLV + RCCL_ALLREDUCE_WITH_BIAS + \
    RCCL_SUSPEND_RESUME != 6
#error "a feature macro is missing"
#endif
#else
#include <nccl.h>
typedef cudaStream_t Stream;
#endif
#include <nccl_device.h>
#include <oxccl.h>
#include <oxccl_moe.h>

/* The constants are the numbers from `first` on, in order. */
#define IN_ORDER(first, ...)                                                                      \
  do {                                                                                            \
    const int values[] = {__VA_ARGS__};                                                           \
    for (int i = 0; i < (int)(sizeof values / sizeof *values); i++) assert(values[i] == first + i); \
  } while (0)

static void constants(void) {
  IN_ORDER(0, ncclSuccess, ncclUnhandledCudaError, ncclSystemError, ncclInternalError, ncclInvalidArgument,
           ncclInvalidUsage, ncclRemoteError, ncclInProgress, ncclTimeout, ncclNumResults);
  IN_ORDER(0, ncclInt8, ncclUint8, ncclInt32, ncclUint32, ncclInt64, ncclUint64, ncclFloat16, ncclFloat32, ncclFloat64,
           ncclBfloat16, ncclFloat8e4m3, ncclFloat8e5m2, ncclNumTypes);
  IN_ORDER(0, ncclSum, ncclProd, ncclMax, ncclMin, ncclAvg, ncclNumOps);
  IN_ORDER(0, ncclScalarDevice, ncclScalarHostImmediate);
  IN_ORDER(0, ncclStatGpuMemSuspend, ncclStatGpuMemSuspended, ncclStatGpuMemPersist, ncclStatGpuMemTotal);
  IN_ORDER(0, NCCL_CTA_POLICY_DEFAULT, NCCL_CTA_POLICY_EFFICIENCY, NCCL_CTA_POLICY_ZERO);
  IN_ORDER(0, NCCL_WIN_DEFAULT, NCCL_WIN_COLL_SYMMETRIC, NCCL_WIN_STRICT_ORDERING);
  IN_ORDER(0, NCCL_ENCRYPTION_MODE_NONE, NCCL_ENCRYPTION_MODE_PSK);
  IN_ORDER(0, NCCL_GIN_CONNECTION_NONE, NCCL_GIN_CONNECTION_FULL, NCCL_GIN_CONNECTION_RAIL,
           NCCL_GIN_CONNECTION_CUSTOM_STRIDE, NCCL_GIN_CONNECTION_CUSTOM_ARRAY);
  IN_ORDER(2, NCCL_GIN_TYPE_PROXY, NCCL_GIN_TYPE_GDAKI, NCCL_GIN_TYPE_GPI, NCCL_GIN_TYPE_EFA_GDA);
  IN_ORDER(-1, NCCL_SPLIT_NOCOLOR, NCCL_SHRINK_DEFAULT, NCCL_SHRINK_ABORT);
  IN_ORDER(0, NCCL_REVOKE_DEFAULT, NCCL_SUSPEND_MEM);
  assert(NCCL_WIN_GIN_ONLY == 4 && NCCL_WIN_CFT_COUNTED == 8 && NCCL_WIN_REQUIRED_ALIGNMENT == 4096);
  assert(NCCL_GIN_TYPE_NONE == 0 && NCCL_API_MAGIC == 0xcafebeef && ncclMaxRedOp == INT_MAX);
  assert(sizeof(ncclUniqueId) == 128 && sizeof(ncclRedOp_t) == 4);
}

static void initializers(void) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  ncclCollConfig_t call = NCCL_COLLCONFIG_INITIALIZER;
  ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER;
  ncclEncryptionConfig_t encryption = NCCL_ENCRYPTION_CONFIG_INITIALIZER;
  ncclCommProperties_t props = NCCL_COMM_PROPERTIES_INITIALIZER;
  ncclDevCommRequirements_t reqs = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
  assert(config.nvlsHostMode == NCCL_CONFIG_UNDEF_INT && config.commName == NCCL_CONFIG_UNDEF_PTR);
  assert(call.size == 72 && call.forceAlgSelection == 1 && call.CTAPolicy == NCCL_CONFIG_UNDEF_INT);
  assert(info.magic == 0x74685283 && info.estimatedTime < 0 && encryption.size == 32 && props.size == 152);
  assert(reqs.size == 136 && reqs.ginContextCount == 4 && reqs.ginCustomStride == 1);
  assert(offsetof(ncclDevCommRequirements_t, ginCustomStride) == 96);
}

int main(void) {
  int version = 0;
  assert(ncclGetVersion(&version) == ncclSuccess && version == 23207 && version == NCCL_VERSION_CODE);
  assert(NCCL_VERSION(NCCL_MAJOR, NCCL_MINOR, NCCL_PATCH) == version && NCCL_VERSION(2, 8, 4) == 2804);
  assert(pncclSend(NULL, 0, ncclInt, 0, NCCL_COMM_NULL, (Stream)0) == ncclInvalidArgument);
  assert(oxcclBarrier(NCCL_COMM_NULL, (Stream)0) == ncclInvalidArgument);
  constants();
  initializers();
#ifdef SYNCHRONIZE
  SYNCHRONIZE(0);
#endif
  return 0;
}
