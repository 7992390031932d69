/* Each function named by an argument, and its alias, fails in the way that its return type allows. */

#define _GNU_SOURCE
#include <dlfcn.h>

#include "check.h"

static void check_not_built(const char* name, void* function) {
  CHECK(function);
  REFUSED(ncclGetVersion(NULL), "version");
  if (strstr(name, "ncclTeam")) {
    ncclTeam_t team = ((ncclTeam_t(*)(ncclComm_t))function)(NULL);
    CHECK(team.nRanks == 0 && team.rank == -1);
  } else {
    CHECK(((ncclResult_t(*)(void))function)() == ncclInvalidUsage);
  }
  char words[128];
  snprintf(words, sizeof words, "%s is not built yet", name);
  CHECK(strstr(ncclGetLastError(NULL), words));
}

int main(int argc, char** argv) {
  for (int i = 1; i < argc; i++) {
    char alias[64];
    snprintf(alias, sizeof alias, "p%s", argv[i]);
    check_not_built(argv[i], dlsym(RTLD_DEFAULT, argv[i]));
    check_not_built(argv[i], dlsym(RTLD_DEFAULT, alias));
  }
}
