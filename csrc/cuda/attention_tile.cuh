// One warp's attention of 16 queries to a run of pages, on the tensor cores.
//
// A product may take its terms, and give its columns, in any order. So each lane loads 8 neighbouring
// elements straight from the cache into the registers that `mma` reads, with no staging in shared memory.
// Lane 4 * quad + member serves queries `quad` and `quad + 8`.
#pragma once

#include "cuda/collectives.cuh"
#include "cuda/instructions.cuh"
#include "cuda/pack.cuh"
#include "cuda/paged.cuh"

namespace fastrl::gpu {
namespace {

constexpr int kTileQueries = 16;

template <class T>
using Terms = Pack<T, 4>;

// c[16, 8] += a[16, 16] b[16, 8]. A quad holds the 16 terms of rows `quad` and `quad + 8` of a and of column
// `quad` of b. A lane gets columns 2 * member and 2 * member + 1 of the first row, then of the second.
template <class T>
__device__ __forceinline__ void multiply(float (&c)[4], Terms<T> upper, Terms<T> lower, Terms<T> column) {
  if constexpr (sizeof(T) == 2) {
    mma(T{}, c, {upper.word[0], lower.word[0], upper.word[1], lower.word[1]}, column.word);
  } else {
    // float32 is split into two TF32 parts. Tensor cores round sums towards 0, so `c` is added outside them.
    const auto big = [](std::uint32_t x) { return (x + 0x1000u) & 0xffffe000u; };
    const auto small = [&](std::uint32_t x) {
      return __float_as_uint(__uint_as_float(x) - __uint_as_float(big(x)));
    };
    float sum[4] = {};
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const auto product = [&](auto left, auto right) {
        mma(T{}, sum,
            {left(upper.word[i]), left(lower.word[i]), left(upper.word[i + 1]), left(lower.word[i + 1])},
            {right(column.word[i]), right(column.word[i + 1])});
      };
      product(small, big), product(big, small), product(big, big);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) c[i] += sum[i];
  }
}

// Elements 4 * half to 4 * half + 3.
template <class T>
__device__ __forceinline__ Terms<T> half_of(const Pack<T, 8>& pack, int half) {
  Terms<T> terms;
#pragma unroll
  for (int i = 0; i < int{sizeof(T)}; ++i) terms.word[i] = pack.word[half * sizeof(T) + i];
  return terms;
}

// Element i of each pack.
template <class T>
__device__ __forceinline__ Terms<T> across(const Pack<T, 8> (&packs)[4], int i) {
  if constexpr (sizeof(T) == 2) {
    const unsigned bytes = i % 2 ? 0x7632 : 0x5410;
    return {{__byte_perm(packs[0].word[i / 2], packs[1].word[i / 2], bytes),
             __byte_perm(packs[2].word[i / 2], packs[3].word[i / 2], bytes)}};
  } else {
    return {{packs[0].word[i], packs[1].word[i], packs[2].word[i], packs[3].word[i]}};
  }
}

// Sums kWidth elements of the output, from `first_element` on. kAligned: every vector starts on 16 bytes
// and is whole packs of 8.
template <class T, int kWidth, bool kAligned>
struct AttentionTile {
  const T* queries[2];  // null where the tile has no query
  int begin[2];         // each query sees positions [begin, end)
  int earliest, end;    // `earliest` is the least `begin` in the tile
  int head_size, first_element;
  float sharpness;  // log2(e) / sqrt(head size)

  float max[2] = {-FLT_MAX, -FLT_MAX};
  float sum[2] = {};  // this lane's share
  float out[kWidth / 64][8][4] = {};

  // `keys` and `values` are one head's page, whose first slot is at `position`.
  __device__ __forceinline__ void attend(const T* keys, const T* values, int position) {
    // Values are asked for first and used last, so the whole page is in flight at once.
    // Those that no query sees stay 0: a weight of 0 would not stop their NaN.
    Pack<T, 8> v[kWidth / 64][4];
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const bool seen = position + slot(k) >= earliest && position + slot(k) < end;
#pragma unroll
      for (int c = 0; c < kWidth / 64; ++c)
        v[c][k] = load(values + slot(k) * head_size, first_element + 64 * c + 8 * quad(), seen);
    }
    float scores[2][4] = {};
    score(keys, scores);
    const Terms<T> upper = weigh(scores, 0, position), lower = weigh(scores, 1, position);
#pragma unroll
    for (int c = 0; c < kWidth / 64; ++c)
#pragma unroll
      for (int i = 0; i < 8; ++i) multiply(out[c][i], upper, lower, across(v[c], i));
  }

  // Writes this lane's part of a query's unnormalised output. `to` is padded to whole packs of 8.
  __device__ __forceinline__ void store(int query, float* to) const {
#pragma unroll
    for (int c = 0; c < kWidth / 64; ++c)
#pragma unroll
      for (int column = 0; column < 2; ++column) {
        float x[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) x[i] = out[c][i][2 * query + column];
        const int element = first_element + 64 * c + 8 * (2 * member() + column);
        if (element < head_size) Pack<float, 8>::of(x).store(to + element);
      }
  }

  __device__ __forceinline__ static int quad() { return lane_id() / 4; }
  __device__ __forceinline__ static int member() { return lane_id() % 4; }

 private:
  // The four slots of a page whose scores this lane gets.
  __device__ __forceinline__ static int slot(int k) { return k / 2 * 8 + 2 * member() + k % 2; }

  __device__ __forceinline__ Pack<T, 8> load(const T* vector, int element, bool wanted) const {
    if constexpr (kAligned) {
      return wanted && element < head_size ? Pack<T, 8>::load(vector + element) : Pack<T, 8>{};
    } else {
      float x[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) x[i] = wanted && element + i < head_size ? widen(vector[element + i]) : 0;
      return Pack<T, 8>::of(x);
    }
  }

  // scores[j] is for slots 8 * j to 8 * j + 7. Queries come from L1 each time, to leave registers for the
  // page.
  __device__ __forceinline__ void score(const T* keys, float (&scores)[2][4]) const {
#pragma unroll 1
    for (int start = 0; start < head_size; start += kWidth) {
      Pack<T, 8> k[kWidth / 32][2];
#pragma unroll
      for (int c = 0; c < kWidth / 32; ++c)
#pragma unroll
        for (int j = 0; j < 2; ++j)
          k[c][j] = load(keys + (8 * j + quad()) * head_size, start + 32 * c + 8 * member(), true);
#pragma unroll
      for (int c = 0; c < kWidth / 32; ++c) {
        const int element = start + 32 * c + 8 * member();
        const Pack<T, 8> upper = load(queries[0], element, queries[0]),
                         lower = load(queries[1], element, queries[1]);
#pragma unroll
        for (int half = 0; half < 2; ++half)
#pragma unroll
          for (int j = 0; j < 2; ++j)
            multiply(scores[j], half_of(upper, half), half_of(lower, half), half_of(k[c][j], half));
      }
    }
  }

  // One step of a query's online softmax: rescales what it has summed, and returns the page's weights.
  __device__ __forceinline__ Terms<T> weigh(const float (&scores)[2][4], int query, int position) {
    float x[4], top = max[query];
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const bool seen = position + slot(k) >= begin[query] && position + slot(k) < end;
      x[k] = seen ? scores[k / 2][2 * query + k % 2] * sharpness : -INFINITY;
      top = fmaxf(top, x[k]);
    }
    top = warp_reduce(top, Max{}, 4);
    const float factor = fast_exp2(max[query] - top);
    max[query] = top;
    sum[query] *= factor;
#pragma unroll
    for (float& weight : x) sum[query] += weight = fast_exp2(weight - top);
#pragma unroll
    for (int c = 0; c < kWidth / 64; ++c)
#pragma unroll
      for (int i = 0; i < 8; ++i) out[c][i][2 * query] *= factor, out[c][i][2 * query + 1] *= factor;
    return Terms<T>::of(x);
  }
};

}  // namespace
}  // namespace fastrl::gpu
