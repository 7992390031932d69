// The entry points of the all-reduce with RMSNorm. They are a program of their own, compiled beside the others.
#include "rmsnorm_packets.h"
#include "rmsnorm_staged.h"

// The residual and the norm with no peer: all of a lone rank's call, or the end of one whose sum came some other way.
// A block takes one batch.
template <class Element>
DEVICE void normalize_alone(const Tokens<Element> tokens) {
  const Launch& launch = tokens.launch;
  const Norm& norm = tokens.norm;
  const u64 first = u64(blockIdx.x) * norm.batch_tokens, start = first * tokens.token_bytes();
  const u32 count = norm.tokens - first < norm.batch_tokens ? u32(norm.tokens - first) : norm.batch_tokens;
  struct Terms {
    Vector input, residual;
  };
  const auto add = [&](Terms terms) {
    return add_residual(Lanes<Element, 16>::widen(terms.input), launch.bias, terms.residual);
  };
  if (tokens.fit_tiles()) {
    const auto open = [&](u32 token, u32 span) {
      const u64 at = start + (token * norm.hidden + span * norm.span_runs * kNormRun) * tokens.kElementBytes;
      const Vector* const input = (const Vector*)(launch.send + at);
      const Vector* const residual = (const Vector*)(launch.bias + at);
      const bool has_residual = launch.bias;
      return [=](u32 v) {
        return Terms{load_streaming(input + v), has_residual ? load_streaming(residual + v) : Vector{}};
      };
    };
    const bool writes_sums = launch.recv != norm.output && (launch.recv != launch.send || launch.bias);
    if (norm.span_runs == kSpanRuns) {
      return tokens.template normalize_tiles<kSpanRuns, false>(first, count, writes_sums, open, add);
    }
    return tokens.template normalize_tiles<kSpanRuns / 2, false>(first, count, writes_sums, open, add);
  }
  const u32 bytes = count * tokens.token_bytes();
  NO_UNROLL for (u32 at = threadIdx.x * sizeof(Vector); at < bytes; at += blockDim.x * sizeof(Vector)) {
    const Terms terms = {load_vector_out_of_line(launch.send + start + at, bytes - at),
                         load_vector_out_of_line(launch.bias + start + at, launch.bias ? bytes - at : 0)};
    store_vector_out_of_line(launch.recv + start + at, bytes - at, add(terms));
  }
  tokens.normalize_in_place(first, count);
}

// The last waits for nobody, so two of its blocks may share a multiprocessor. It has no state outside a communicator.
#define NORM_KERNELS(suffix, Element)                                                                    \
  KERNEL(oxccl_norm_packets_##suffix, Normed, it) {                                                      \
    const Call call(it.launch);                                                                          \
    if (call.may_start()) NormedPackets<Element>{call, it.launch, {it.launch, it.norm}}.run();           \
    call.end_launch(0);                                                                                  \
  }                                                                                                      \
  KERNEL(oxccl_norm_staged_##suffix, Normed, it) {                                                       \
    const Call call(it.launch);                                                                          \
    if (call.may_start()) NormedStaged<Element>{call, it.launch, {it.launch, it.norm}}.run();            \
    call.end_launch(it.launch.steps - 1);                                                                \
  }                                                                                                      \
  DENSE_KERNEL(sizeof(Element::Stored) == 2 ? 2 : 1, oxccl_norm_alone_##suffix, Normed, it) {            \
    if (!it.launch.state || Call(it.launch).may_start()) normalize_alone<Element>({it.launch, it.norm}); \
    if (it.launch.state) Call(it.launch).end_launch(0);                                                  \
  }

NORM_KERNELS(f32, F32)
NORM_KERNELS(f16, F16)
NORM_KERNELS(bf16, Bf16)
