/* The device API: communication from inside a kernel. It takes source written for NCCL's, but not code compiled for it.
 *
 * C sees the host's half, and host C++ also teams and ncclSymPtr. A GPU compiler sees all of it. The headers
 * name each other from the top folder, since NVRTC finds those that it is given as text by no other name. */

#ifndef OXCCL_NCCL_DEVICE_H_
#define OXCCL_NCCL_DEVICE_H_

#include "nccl_device/types.h"

#ifndef OXCCL_RTC
#include "nccl_device/host.h"
#endif

#ifdef __cplusplus
#include "nccl_device/sym_ptr.h"
#include "nccl_device/team.h"
#endif

#ifdef OXCCL_DEVICE_COMPILER
#include "nccl_device/coop.h"
#include "nccl_device/gin.h"
#include "nccl_device/gin_barrier.h"
#include "nccl_device/ll_a2a.h"
#include "nccl_device/lsa_barrier.h"
#include "nccl_device/wait.h"
#include "nccl_device/window.h"
#endif

#endif
