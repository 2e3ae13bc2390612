// Finding where top-k or top-p cuts a row, by radix selection instead of a sort.
#pragma once

#include "cuda/collectives.cuh"
#include "cuda/pack.cuh"

namespace fastrl::gpu {
namespace {

constexpr int kMaxSelectThreads = 1024;

// Counts and probabilities are both integers, whose sums do not depend on the order of atomic additions.
using Weight = unsigned long long;

// Numbers the values of T in order, without the float32 bits that T lacks. -0 and +0 are the same.
template <class T>
struct Rank {
  static constexpr int kUnusedBits = std::is_same_v<T, float> ? 0 : std::is_same_v<T, __half> ? 13 : 16;

  __device__ __forceinline__ static int of(float x) {
    const int magnitude = __float_as_uint(fabsf(x)) >> kUnusedBits;
    return x < 0 ? -magnitude : magnitude;
  }
  __device__ __forceinline__ static float value(int rank) {
    const float magnitude = __uint_as_float(static_cast<unsigned>(abs(rank)) << kUnusedBits);
    return rank < 0 ? -magnitude : magnitude;
  }
};

// Two bins for each thread. Their halves lie apart because shared memory adds only 32 bits natively.
struct Histogram {
  unsigned low[2 * kMaxSelectThreads], high[2 * kMaxSelectThreads];
  unsigned found_bin;
  Weight found_above;

  __device__ __forceinline__ void clear(int bin) { low[bin] = high[bin] = 0; }
  __device__ __forceinline__ Weight operator[](int bin) const { return Weight{high[bin]} << 32 | low[bin]; }
  __device__ __forceinline__ void add(int bin, Weight weight) {
    const unsigned part = static_cast<unsigned>(weight);
    const bool carry = atomicAdd(&low[bin], part) + part < part;
    if (const unsigned rest = static_cast<unsigned>(weight >> 32) + carry) atomicAdd(&high[bin], rest);
  }
};

// The largest value in [lowest, highest] such that the values from it up weigh `target` (at least 1) or more;
// `lowest` if there is none. each(floor, visit) calls visit(x) on the thread's share of the values >= floor.
// A round narrows the range by 11 bits at most, so 16-bit logits take two rounds and float32 three.
template <class T, class Each, class Weigh>
__device__ __forceinline__ float select_floor(Histogram& histogram, float lowest, float highest,
                                              Weight target, Each each, Weigh weigh) {
  const int bin_bits = 32 - __clz(blockDim.x), own = 2 * threadIdx.x;
  unsigned top = Rank<T>::of(highest), span = top - Rank<T>::of(lowest);  // modulo 2^32
  while (span > 0) {
    const int shift = max(32 - __clz(span) - bin_bits, 0);
    histogram.clear(own), histogram.clear(own + 1);
    __syncthreads();
    each(Rank<T>::value(top - span), [&](float x) {
      const unsigned depth = top - Rank<T>::of(x);
      if (depth <= span) histogram.add(depth >> shift, weigh(x));
    });
    __syncthreads();
    const Weight first = histogram[own], both = first + histogram[own + 1];
    const Scan<Weight> scan = block_scan(both, Weight{0}, Sum{});
    if (scan.total < target) return lowest;
    if (scan.before < target && target <= scan.before + both) {
      const bool second = scan.before + first < target;
      histogram.found_bin = own + second;
      histogram.found_above = scan.before + (second ? first : 0);
    }
    __syncthreads();
    const unsigned skipped = histogram.found_bin << shift;
    target -= histogram.found_above;
    top -= skipped;
    span = min(span - skipped, (1u << shift) - 1);
  }
  return Rank<T>::value(top);
}

}  // namespace
}  // namespace fastrl::gpu
