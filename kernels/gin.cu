// The porter, which does GIN's tasks while no application's kernel does. It waits for nothing.
#include "platform.h"

// It stays for about 100 us after the last task, and must leave now and then, since a free waits for it.
constexpr uint32_t kIdlePolls = oxccl::kSpinsPerCheck / 8;
constexpr uint32_t kMostTasks = 1024;

extern "C" __global__ void oxccl_porter(const oxccl::gin::Handle handle) {
  using namespace oxccl::gin;
  const ncclCoopCta block;
  OXCCL_NO_UNROLL for (uint32_t done = 0; done < kMostTasks; ++done) {
    uint32_t task = kNoTask;
    const uint32_t most_polls = block.thread_rank() == 0 ? kIdlePolls : 0;
    OXCCL_NO_UNROLL for (uint32_t polls = 0; task == kNoTask && polls < most_polls; ++polls) {
      task = claim(handle.queues, handle.state);
      if (task == kNoTask) oxccl::spin_hint();
    }
    task = ncclCoopBcast(block, task, 0);
    if (task == kNoTask) return;
    do_task(block, handle, task);
  }
}
