/* Stands for CUDA's header, with the types that nccl.h shares with it. */

#ifndef CUDART_VERSION
#define CUDART_VERSION 13000
typedef struct CUstream_st* cudaStream_t;
typedef struct CUevent_st* cudaEvent_t;
int cudaStreamSynchronize(cudaStream_t stream);
#endif
