/* Stands for HIP's header, with the types that rccl.h shares with it. */

#ifndef HIP_VERSION
#define HIP_VERSION 70000000
typedef struct ihipStream_t* hipStream_t;
typedef struct ihipEvent_t* hipEvent_t;
int hipStreamSynchronize(hipStream_t stream);
#endif
