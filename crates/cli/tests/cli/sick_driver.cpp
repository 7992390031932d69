// A driver that fails to start, in the way that SICKNESS names.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

extern "C" int cuInit(unsigned) {
    const char* sickness = getenv("SICKNESS");
    if (!strcmp(sickness, "crash")) {
        fputs("the driver's last words\n", stderr);
        abort();
    }
    while (!strcmp(sickness, "hang")) pause();
    return 802;
}

extern "C" int cuGetErrorName(int, const char** name) {
    *name = "CUDA_ERROR_SYSTEM_NOT_READY";
    return 0;
}
