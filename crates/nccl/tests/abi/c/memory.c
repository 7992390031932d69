/* Allocating memory, and hinting at its use. */

#include "check.h"

static void allocations(void) {
  char* memory;
  OK(ncclMemAlloc((void**)&memory, 5000));
  CHECK((uintptr_t)memory % NCCL_WIN_REQUIRED_ALIGNMENT == 0);
  memset(memory, 1, 5000);
  REFUSED(ncclMemFree(memory + 1), "not from ncclMemAlloc");
  OK(ncclMemFree(memory));
  REFUSED(ncclMemFree(memory), "has been freed");
  CHECK(ncclMemAlloc((void**)&memory, 0) == ncclSuccess && memory == NULL);
  OK(ncclMemFree(NULL));
  REFUSED(ncclMemAlloc(NULL, 1), "ptr is null");
  REFUSED(ncclMemAlloc((void**)&memory, SIZE_MAX), "size");
  memory = (char*)&memory;
  CHECK(ncclMemAlloc((void**)&memory, (size_t)1 << 60) != ncclSuccess && memory == NULL);
}

static void hints(void) {
  ncclComm_t comms[2];
  void *first, *second, *none = comms;
  OK(ncclCommInitAll(comms, 2, NULL));
  OK(ncclCommRegister(comms[0], comms, sizeof comms, &first));
  OK(ncclCommRegister(comms[0], comms, sizeof comms, &second));
  REFUSED(ncclCommRegister(comms[0], NULL, 1, &none), "buff is null");
  REFUSED(ncclCommRegister(comms[0], comms, SIZE_MAX, &none), "not the address");
  CHECK(first && second && !none);
  REFUSED(ncclCommDeregister(comms[1], first), "not registered");
  REFUSED(ncclCommDeregister(comms[0], comms), "not registered");
  REFUSED(ncclCommWindowDeregister(comms[0], first), "not a window");
  OK(ncclCommDeregister(comms[0], first));
  REFUSED(ncclCommDeregister(comms[0], first), "not registered");
  OK(ncclCommDeregister(comms[0], second));
  OK(ncclCommDeregister(comms[0], NULL));
}

MAIN(SCENARIO(allocations), SCENARIO(hints))
