/* ncclMemAlloc as a pluggable allocator for PyTorch, which withholds its own from a GPU without multicast. */

#include <stddef.h>

/* From the preloaded library. nccl.h would need CUDA's headers. */
int ncclMemAlloc(void** memory, size_t bytes);
int ncclMemFree(void* memory);

void* pool_allocate(size_t bytes, int device, void* stream) {
    void* memory;
    return ncclMemAlloc(&memory, bytes) == 0 ? memory : NULL;
}

void pool_free(void* memory, size_t bytes, int device, void* stream) {
    ncclMemFree(memory);
}
