// The optional arguments of GIN's calls: what to do on the peer and on this rank when a put is done, and hints.

#ifndef OXCCL_NCCL_DEVICE_GIN_ACTIONS_H_
#define OXCCL_NCCL_DEVICE_GIN_ACTIONS_H_

#include "nccl_device/gin_queue.h"

struct ncclGin_None {};

// A weak signal follows its own put's bytes. A strong one also follows all earlier puts to that peer, and so does one
// that says neither. A VA signal is an aligned 64-bit word in one of the peer's windows.
#define OXCCL_GIN_ACTIONS(Strength, kFlags)                                                                          \
  struct ncclGin_##Strength##SignalInc {                                                                             \
    ncclGinSignal_t signal;                                                                                          \
  };                                                                                                                 \
  struct ncclGin_##Strength##SignalAdd {                                                                             \
    ncclGinSignal_t signal;                                                                                          \
    uint64_t value;                                                                                                  \
  };                                                                                                                 \
  struct ncclGin_##Strength##VASignalInc {                                                                           \
    ncclWindow_t signalWindow;                                                                                       \
    size_t signalOffset;                                                                                             \
  };                                                                                                                 \
  struct ncclGin_##Strength##VASignalAdd {                                                                           \
    ncclWindow_t signalWindow;                                                                                       \
    size_t signalOffset;                                                                                             \
    uint64_t value;                                                                                                  \
  };                                                                                                                 \
  namespace oxccl {                                                                                                  \
  namespace gin {                                                                                                    \
  OXCCL_DEVICE Signal signal_of(ncclGin_##Strength##SignalInc it) { return {kFlags, 0, it.signal, 1}; }              \
  OXCCL_DEVICE Signal signal_of(ncclGin_##Strength##SignalAdd it) { return {kFlags, 0, it.signal, it.value}; }       \
  OXCCL_DEVICE Signal signal_of(ncclGin_##Strength##VASignalInc it) {                                                \
    return {kFlags, name_of(it.signalWindow), it.signalOffset, 1};                                                   \
  }                                                                                                                  \
  OXCCL_DEVICE Signal signal_of(ncclGin_##Strength##VASignalAdd it) {                                                \
    return {kFlags, name_of(it.signalWindow), it.signalOffset, it.value};                                            \
  }                                                                                                                  \
  }                                                                                                                  \
  }

namespace oxccl {
namespace gin {

// Any action on the peer. `place` is an offset in the window, or without one the signal's number in its context.
struct Signal {
  uint8_t flags;
  uint32_t window;
  uint64_t place, amount;
};

// A window as the proxy knows it, which is never 0.
OXCCL_DEVICE uint32_t name_of(ncclWindow_t window) { return window ? load_constant(&window->id) : ~0u; }

OXCCL_DEVICE Signal signal_of(ncclGin_None) { return {}; }
OXCCL_DEVICE Signal signal_of(Signal it) { return it; }

}  // namespace gin
}  // namespace oxccl

OXCCL_GIN_ACTIONS(Weak, kSignals)
OXCCL_GIN_ACTIONS(Strong, kSignals | kStrong)
OXCCL_GIN_ACTIONS(, kSignals | kStrong)
#undef OXCCL_GIN_ACTIONS

// Either adds one to a counter of this rank's, once the put's source may be written again.
struct ncclGin_WeakCounterInc {
  ncclGinCounter_t counter;
};
struct ncclGin_CounterInc {
  ncclGinCounter_t counter;
};

// What flushAsync gives to wait.
typedef struct ncclGinRequest {
  uint32_t posted;
} ncclGinRequest_t;

// ---- Hints for NICs that a GPU drives. The proxy needs none of them. ----

struct ncclGinDescriptorSmem {
  alignas(16) char space[64];
};
struct ncclGin_DescriptorSmem {
  ncclGinDescriptorSmem* descriptor;
};

struct ncclGin_SegmentDevice {};
struct ncclGin_SegmentMixed {};
struct ncclGin_SegmentHostNuma {};

enum ncclGinOptFlags {
  ncclGinOptFlagsDefault = 0,
  ncclGinOptFlagsMaySkipCreditCheck = 1,
  ncclGinOptFlagsAggregateRequests = 2
};

enum ncclGinResourceSharingMode : uint8_t {
  NCCL_GIN_RESOURCE_SHARING_GPU,
  NCCL_GIN_RESOURCE_SHARING_CTA,
  NCCL_GIN_RESOURCE_SHARING_THREAD
};

#endif
