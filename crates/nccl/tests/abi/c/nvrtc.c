/* Compiles the text that is the second argument with the NVRTC that the first names. The others are its options. */

#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#define NVRTC(name, types, ...) ((int(*) types)dlsym(library, #name))(__VA_ARGS__)

int main(int argc, const char** argv) {
  static char log[1 << 20];
  void *library = dlopen(argv[1], RTLD_NOW), *program;
  if (!library) return fputs(dlerror(), stderr), 1;
  NVRTC(nvrtcCreateProgram, (void**, const char*, const char*, int, void*, void*), &program, argv[2], "a.cu", 0, 0, 0);
  int status = NVRTC(nvrtcCompileProgram, (void*, int, const char**), program, argc - 3, argv + 3);
  NVRTC(nvrtcGetProgramLog, (void*, char*), program, log);
  /* A warning fails too. */
  return fputs(log, stderr), status != 0 || strlen(log) > 0;
}
