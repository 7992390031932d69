/* RCCL's function for C++, as PyTorch calls it. */

#include <rccl/rccl.h>

#ifndef NCCL_COMM_DUMP
#error "PyTorch looks for this"
#endif

int main() {
  ncclComm_t comm;
  std::unordered_map<std::string, std::string> dump = {{"key", "value"}};
  if (ncclCommInitAll(&comm, 1, nullptr) != ncclSuccess || ncclCommDump(comm, dump) != ncclSuccess) return 1;
  if (dump.size() != 1 || ncclCommDestroy(comm) != ncclSuccess) return 2;
  return ncclCommDump(nullptr, dump) == ncclInvalidArgument ? 0 : 3;
}
