/* Adds up the ranks' numbers. It is both C and C++. */

#include <nccl.h>
#include <oxccl.h>
#include <stdio.h>

int main(void) {
  ncclComm_t comm;
  int rank, sum;
  if (oxcclCommInitFromEnv(&comm) || ncclCommUserRank(comm, &rank) ||
      ncclAllReduce(&rank, &sum, 1, ncclInt, ncclSum, comm, NULL) || ncclCommDestroy(comm)) {
    fprintf(stderr, "%s\n", ncclGetLastError(NULL));
    return 1;
  }
  printf("%d\n", sum);
  return 0;
}
