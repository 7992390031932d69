/* As a library, a rival NCCL. As a program, it prints the version of the NCCL that it is linked to, or that it opens. */

#include <dlfcn.h>
#include <stdio.h>

int ncclGetVersion(int* version);

#ifdef RIVAL
int ncclGetVersion(int* version) {
  *version = 1;
  return 0;
}
#else
int main(int argc, char** argv) {
  int version = 0;
  int (*get)(int*) = ncclGetVersion;
  if (argc > 1) {
    void* library = dlopen(argv[1], RTLD_NOW);
    if (!library) return puts(dlerror()), 1;
    get = (int (*)(int*))dlsym(library, "ncclGetVersion");
  }
  get(&version);
  printf("%d %s\n", version, get == ncclGetVersion ? "once" : "twice");
  return 0;
}
#endif
