// A faulty driver: the simulated one, except that a copy of 4004 bytes loses its last 4.
#include <dlfcn.h>

using Copy = int(unsigned long to, unsigned long from, unsigned long bytes, void* stream);

extern "C" int cuMemcpyAsync(unsigned long to, unsigned long from, unsigned long bytes, void* stream) {
    auto* copy = reinterpret_cast<Copy*>(dlsym(RTLD_NEXT, "cuMemcpyAsync"));
    return copy(to, from, bytes == 4004 ? 4000 : bytes, stream);
}
