// Streaming a row of logits, whatever its alignment and stride, and its softmax in one pass.
#pragma once

#include "cuda/collectives.cuh"
#include "cuda/instructions.cuh"
#include "cuda/pack.cuh"

namespace fastrl::gpu {
namespace {

// 16-byte loads that a thread issues before it uses any. With 1,024 threads on an SM that is 64 KB in
// flight, about three times an H100's bandwidth-latency product.
constexpr int kLoadsInFlight = 4;

// The 16 bytes that start `skew` bytes into `low` and run on into `high`.
template <class T>
__device__ __forceinline__ Pack<T> straddle(const Pack<T>& low, const Pack<T>& high, int skew) {
  // Selects, because an array indexed at run time would leave the registers.
  std::uint32_t word[8];
#pragma unroll
  for (int i = 0; i < 4; ++i) word[i] = low.word[i], word[4 + i] = high.word[i];
#pragma unroll
  for (int i = 0; i < 6; ++i) word[i] = skew & 8 ? word[i + 2] : word[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) word[i] = skew & 4 ? word[i + 1] : word[i];
  Pack<T> pack;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    pack.word[i] = sizeof(T) == 4 ? word[i] : __byte_perm(word[i], word[i + 1], skew & 2 ? 0x5432 : 0x3210);
  return pack;
}

// A row, cut into packs by column and not by address, so that where it lies changes no bit of a sum.
// Columns outside it read as -inf.
template <class T>
struct Row {
  static constexpr int kPack = Pack<T>::kSize;

  const T* data;
  Index stride;
  int size;
  int lead = 0;  // columns of pack 0 that lie before the row

  // Cuts where `other`, a row to be written, has its aligned packs.
  template <class U>
  __device__ __forceinline__ void align_with(const U* other) {
    lead = phase(other);
  }

  __device__ __forceinline__ int packs() const { return ceil_div(lead + size, kPack); }
  __device__ __forceinline__ int column(int pack) const { return pack * kPack - lead; }
  template <class Integer>
  __device__ __forceinline__ bool holds(Integer column) const {
    return column >= 0 && column < size;
  }
  __device__ __forceinline__ bool holds_pack(int column) const {
    return column >= 0 && column + kPack <= size;
  }
  __device__ __forceinline__ float operator[](Index column) const { return widen(data[column * stride]); }

  __device__ __forceinline__ void gather(int column, float (&x)[kPack]) const {
    Index at = column * stride;
#pragma unroll
    for (int i = 0; i < kPack; ++i, at += stride) x[i] = holds(column + i) ? widen(data[at]) : -INFINITY;
  }

  // Calls visit(first column, values) on packs first, first + step, ... below `end`.
  template <class Visit>
  __device__ __forceinline__ void for_packs(int first, int end, int step, Visit visit) const {
    // A pack that is `skew` elements past a boundary comes from two aligned loads. The second is the next
    // thread's first, so it is found in L1. Packs [inner, outer) can be read so without leaving the row.
    const int skew = (phase(data) + kPack - lead) % kPack;
    const int inner = ceil_div(lead + skew, kPack);
    const int outer = stride == 1 ? min(end, (size + lead + skew) / kPack - (skew != 0)) : 0;
    const auto aligned = [&](int pack) { return Pack<T>::load(data + column(pack) - skew); };
    const auto finish = [&](int pack, const Pack<T>& loaded, float (&x)[kPack]) {
      (skew ? straddle(loaded, aligned(pack + 1), skew * sizeof(T)) : loaded).unpack(x);
    };

    float x[kPack];
#pragma unroll 1
    while (first < end) {
      if (first >= inner && first + (kLoadsInFlight - 1) * step < outer) {
        Pack<T> loaded[kLoadsInFlight];
#pragma unroll
        for (int k = 0; k < kLoadsInFlight; ++k) loaded[k] = aligned(first + k * step);
#pragma unroll
        for (int k = 0; k < kLoadsInFlight; ++k, first += step) {
          finish(first, loaded[k], x);
          visit(column(first), x);
        }
      } else {
        if (first >= inner && first < outer)
          finish(first, aligned(first), x);
        else
          gather(column(first), x);
        visit(column(first), x);
        first += step;
      }
    }
  }

  // The block shares out the whole row.
  template <class Visit>
  __device__ __forceinline__ void for_packs(Visit visit) const {
    for_packs(threadIdx.x, packs(), blockDim.x, visit);
  }

 private:
  template <class U>
  __device__ __forceinline__ static int phase(const U* pointer) {
    return reinterpret_cast<std::uintptr_t>(pointer) / sizeof(U) % kPack;
  }
};

// Logits [A, B, V] with any strides, as A * B rows.
template <class T>
struct Logits {
  const T* data;
  Index inner, outer_stride, inner_stride, column_stride;
  int vocab;

  // From a view of rank 3, or of rank 2 as [B, V].
  Logits(const View& view, int rank) : data(view.as<T>()) {
    if (view.size[rank - 1] > 1 << 30)
      throw std::invalid_argument("CUDA kernels take at most 2^30 logits a row");
    inner = view.size[rank - 2], vocab = static_cast<int>(view.size[rank - 1]);
    outer_stride = view.stride[0], inner_stride = view.stride[rank - 2],
    column_stride = view.stride[rank - 1];
  }

  __device__ __forceinline__ Row<T> operator[](Index row) const {
    return {data + row / inner * outer_stride + row % inner * inner_stride, column_stride, vocab};
  }

  // From the vocabulary alone, so that a row's result does not depend on the size of its batch.
  int threads(int most) const { return threads_for(vocab / (Pack<T>::kSize * kLoadsInFlight), most); }
};

template <int N>
__device__ __forceinline__ float largest(const float (&x)[N]) {
  float top = x[0];
#pragma unroll
  for (int i = 1; i < N; ++i) top = fmaxf(top, x[i]);
  return top;
}

// Exponents are held above this where they multiply their own power, which is then 0: -inf * 0 is NaN.
constexpr float kLowestExponent = -200;

// With d = (x - max) * sharpness, the running sums of 2^d and of d * 2^d.
// `sum` ends as NaN if an x is NaN or +inf, and as 0 if all are -inf.
struct Softmax {
  float sharpness;       // scale * log2(e)
  float max = -FLT_MAX;  // finite, since -inf - -inf is NaN
  float sum = 0;
  float moment = 0;

  __device__ __forceinline__ float exponent(float x) const { return (x - max) * sharpness; }

  template <int N>
  __device__ __forceinline__ void add(const float (&x)[N]) {
    if (const float top = largest(x); top > max) raise_max(top);
    float powers = 0, moments = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float d = exponent(x[i]), power = fast_exp2(d);
      powers += power;
      moments += fmaxf(d, kLowestExponent) * power;
    }
    sum += powers, moment += moments;
  }

  // Leaves the block's totals in every thread.
  __device__ __forceinline__ void merge_block() {
    raise_max(block_reduce(max, Max{}));
    sum = block_reduce(sum, Sum{});
    moment = block_reduce(moment, Sum{});
  }

  __device__ __forceinline__ bool valid() const { return sum > 0; }
  __device__ __forceinline__ float log_sum() const { return valid() ? logf(sum) : NAN; }
  __device__ __forceinline__ float entropy() const { return log_sum() - moment / sum * kLn2; }

 private:
  __device__ __forceinline__ void raise_max(float top) {
    const float shift = fmaxf((max - top) * sharpness, kLowestExponent), factor = fast_exp2(shift);
    moment = (moment + shift * sum) * factor;
    sum *= factor;
    max = top;
  }
};

}  // namespace
}  // namespace fastrl::gpu
