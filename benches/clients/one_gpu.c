/* Preloaded, it shows a program GPU 0 under every device number, for launchers that insist on a GPU a rank.
 *
 * It covers the runtime calls that nccl-tests gives a device number to. oxccl uses the driver, and sees the truth. */

#define _GNU_SOURCE
#include <dlfcn.h>

#define NEXT(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

enum { SHOWN = 64 };

int cudaGetDeviceCount(int* count) {
    int status = NEXT(cudaGetDeviceCount)(count);
    if (status == 0 && *count > 0) *count = SHOWN;
    return status;
}

int cudaSetDevice(int device) {
    return NEXT(cudaSetDevice)(0);
}

int cudaDeviceGetAttribute(int* value, int attribute, int device) {
    return NEXT(cudaDeviceGetAttribute)(value, attribute, 0);
}

int cudaGetDeviceProperties(void* properties, int device) {
    return NEXT(cudaGetDeviceProperties)(properties, 0);
}

/* Its name in CUDA 12. */
int cudaGetDeviceProperties_v2(void* properties, int device) {
    return NEXT(cudaGetDeviceProperties_v2)(properties, 0);
}
