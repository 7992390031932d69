// An example whose kernel forgets its peers.

#include "rmsnorm.h"

__global__ void only_normalize(Job job) {
  for (int token = blockIdx.x; token < job.tokens; token += gridDim.x) {
    normalize_row(job.rows.localPtr() + token * job.hidden, job.hidden);
  }
}

int main(int argc, char** argv) {
  return run_rmsnorm(only_normalize, [](auto&, int, auto&) -> const char* { return nullptr; }, argc, argv);
}
