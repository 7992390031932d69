// Starts ranks on this machine, as threads and as processes, and gives each what it needs to run a kernel.
//
// Ranks are dealt to the GPUs in turn, and share them if there are too few. Kernels that wait for each other must then
// all be running at once, which takes three things: a grid small enough for all to fit, a hardware queue for each
// stream, and no call that waits for the GPU between the first rank's launch and the last's.
#pragma once

#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <string>
#include <thread>
#include <vector>

#include "runtime.h"

// The ranks are divided evenly among the processes, and those among hosts that the machine pretends to be.
struct Placement {
  int ranks = 4, processes = 1, hosts = 1;
};

// This rank's part of a window.
template <class T>
struct Window {
  ncclSymPtr<T> start;
  T* memory;
  size_t count;
};

class Rank {
 public:
  const int rank, size;
  int device;
  ncclComm_t comm;
  cudaStream_t stream;
  ncclCommProperties_t properties = NCCL_COMM_PROPERTIES_INITIALIZER;
  // A grid that leaves room for every rank on this GPU.
  int most_blocks, most_threads;

  Rank(int rank, int size, ncclUniqueId id, pthread_barrier_t* siblings) : rank(rank), size(size), siblings(siblings) {
    int gpus;
    CUDA(cudaGetDeviceCount(&gpus));
    CUDA(cudaSetDevice(device = rank % gpus));
    most_blocks = std::max(1, attribute(cudaDevAttrMultiProcessorCount) / ((size + gpus - 1) / gpus));
    most_threads = attribute(cudaDevAttrMaxThreadsPerBlock);
    CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    NCCL(ncclCommInitRank(&comm, size, id, rank));
    NCCL(ncclCommQueryProperties(comm, &properties));
  }

  // The communicator takes its windows and device communicators with it.
  ~Rank() {
    if (comm) NCCL(ncclCommDestroy(comm));
    for (void* memory : allocations) NCCL(ncclMemFree(memory));
    CUDA(cudaStreamDestroy(stream));
  }

  int attribute(cudaDeviceAttr which) const {
    int value;
    CUDA(cudaDeviceGetAttribute(&value, which, device));
    return value;
  }

  template <class T>
  T* allocate(size_t count) {
    allocations.push_back(nullptr);
    NCCL(ncclMemAlloc(&allocations.back(), count * sizeof(T)));
    return static_cast<T*>(allocations.back());
  }

  // Every rank makes this call and the next.
  template <class T>
  Window<T> window(size_t count) {
    Window<T> made = {{}, allocate<T>(count), count};
    NCCL(ncclCommWindowRegister(comm, made.memory, count * sizeof(T), &made.start.window, NCCL_WIN_COLL_SYMMETRIC));
    return made;
  }

  ncclDevComm dev_comm(const ncclDevCommRequirements_t& requirements) {
    ncclDevComm made;
    NCCL(ncclDevCommCreate(comm, &requirements, &made));
    return made;
  }

  template <class T>
  void write(const Window<T>& window, const std::vector<T>& values) {
    CUDA(cudaMemcpyAsync(window.memory, values.data(), values.size() * sizeof(T), cudaMemcpyDefault, stream));
    CUDA(cudaStreamSynchronize(stream));
  }

  template <class T>
  std::vector<T> read(const Window<T>& window) {
    std::vector<T> values(window.count);
    CUDA(cudaMemcpyAsync(values.data(), window.memory, values.size() * sizeof(T), cudaMemcpyDefault, stream));
    CUDA(cudaStreamSynchronize(stream));
    return values;
  }

  // Every rank of this process calls it.
  template <class... Parameters>
  void launch(void (*kernel)(Parameters...), int blocks, int threads, std::common_type_t<Parameters>... arguments) {
    void* pointers[] = {&arguments...};
    pthread_barrier_wait(siblings);
    CUDA(cudaLaunchKernel(kernel, dim3(blocks), dim3(threads), pointers, 0, stream));
    pthread_barrier_wait(siblings);
  }

  // A kernel also ends if its communicator fails, so the stream's end alone proves no result.
  ncclResult_t finish() {
    ncclResult_t result;
    CUDA(cudaStreamSynchronize(stream));
    NCCL(ncclCommGetAsyncError(comm, &result));
    return result;
  }

  template <class Kernel, class... Arguments>
  void run(Kernel kernel, int blocks, int threads, Arguments... arguments) {
    launch(kernel, blocks, threads, arguments...);
    NCCL(finish());
  }

 private:
  pthread_barrier_t* const siblings;
  std::vector<void*> allocations;
};

// What the processes share.
struct Rendezvous {
  pthread_barrier_t has_id;
  ncclUniqueId id;
};

template <class Body>
void run_process(Placement placement, int process, Rendezvous* shared, Body body) {
  const int threads = placement.ranks / placement.processes, host = process * placement.hosts / placement.processes;
  if (placement.hosts > 1) {
    setenv("NCCL_HOSTID", ("host" + std::to_string(host)).c_str(), 1);
    setenv("NCCL_SOCKET_IFNAME", "=lo", 0);
  }
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
  setenv("GPU_MAX_HW_QUEUES", "32", 0);
  if (process == 0) NCCL(ncclGetUniqueId(&shared->id));
  pthread_barrier_wait(&shared->has_id);

  pthread_barrier_t siblings;
  pthread_barrier_init(&siblings, nullptr, threads);
  std::vector<std::thread> running;
  for (int nth = 0; nth < threads; ++nth) {
    running.emplace_back([&, nth] {
      Rank rank(process * threads + nth, placement.ranks, shared->id, &siblings);
      body(rank);
    });
  }
  for (std::thread& thread : running) thread.join();
}

// Calls `body(Rank&)` on every rank. The result is 0, or the exit status of the first process to fail. Call it before
// anything else uses the GPU, which a forked process could not. A test may name a process that is to be killed.
template <class Body>
int run_ranks(Placement placement, Body body, int victim = -1) {
  if (placement.ranks % placement.processes != 0 || placement.processes % placement.hosts != 0) {
    FAIL("%d ranks, %d processes and %d hosts: each must be a multiple of the next", placement.ranks,
         placement.processes, placement.hosts);
  }
  void* const memory = mmap(nullptr, sizeof(Rendezvous), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) FAIL("cannot map memory");
  Rendezvous* const shared = static_cast<Rendezvous*>(memory);
  pthread_barrierattr_t among_processes;
  pthread_barrierattr_init(&among_processes);
  pthread_barrierattr_setpshared(&among_processes, PTHREAD_PROCESS_SHARED);
  pthread_barrier_init(&shared->has_id, &among_processes, placement.processes);

  std::fflush(nullptr);
  std::vector<pid_t> children;
  for (int process = 0; process < placement.processes; ++process) {
    children.push_back(fork());
    if (children.back() < 0) FAIL("cannot start a process");
    if (children.back() > 0) continue;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    run_process(placement, process, shared, body);
    std::exit(0);
  }
  const pid_t doomed = victim < 0 ? 0 : children[victim];
  int result = 0, status;
  for (pid_t child; (child = wait(&status)) > 0;) {
    children.erase(std::remove(children.begin(), children.end(), child), children.end());
    if (status == (child == doomed ? SIGKILL : 0) || result != 0) continue;
    result = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
    // They may be waiting for it to join.
    for (pid_t other : children) kill(other, SIGKILL);
  }
  return result;
}
