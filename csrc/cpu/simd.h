// A thin vector type. Kernels are written once over it and compiled for each instruction set.
//
// All that such a file defines must lie in namespace fastrl::FASTRL_ISA, and it must use no inline function
// from the standard library: the linker keeps one copy of each, and might keep the AVX-512 one.
#pragma once

#include <cstdint>
#include <utility>

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "view.h"

#define FASTRL_INLINE inline __attribute__((always_inline))
#define FASTRL_UNROLL _Pragma("GCC unroll 16")

namespace fastrl::FASTRL_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));  // a comparison gives -1 or 0 per lane
using Bits = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using Lanes = std::make_integer_sequence<int, kLanes>;

constexpr float kInfinity = __builtin_inff(), kNaN = __builtin_nanf(""), kLowest = -__FLT_MAX__;
constexpr float kLog2E = 1.4426950408889634f, kLn2 = 0.6931471805599453f;
constexpr int kCacheLine = 64;

template <class T>
constexpr T min(T a, T b) {
  return a < b ? a : b;
}
template <class T>
constexpr T max(T a, T b) {
  return a > b ? a : b;
}  // b if either is NaN
#if defined(__AVX512F__)
FASTRL_INLINE Vec max(Vec a, Vec b) { return _mm512_maskz_max_ps(0xffff, a, b); }
#elif defined(__AVX2__)
FASTRL_INLINE Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
#elif defined(__SSE2__)
FASTRL_INLINE Vec max(Vec a, Vec b) { return _mm_max_ps(a, b); }
#endif

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

FASTRL_INLINE Vec splat(float x) { return x - Vec{}; }
FASTRL_INLINE Vec clamp(Vec x, Vec low, Vec high) { return min(high, max(low, x)); }  // keeps NaN

template <int... I>
FASTRL_INLINE Ints lane_index(std::integer_sequence<int, I...>) {
  return Ints{I...};
}
FASTRL_INLINE Ints lane_index() { return lane_index(Lanes{}); }

template <class V = Vec, class T>
FASTRL_INLINE V load_bytes(const T* from) {
  V v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}
FASTRL_INLINE Vec load(const float* from) { return load_bytes(from); }
FASTRL_INLINE void store(float* to, Vec v) { __builtin_memcpy(to, &v, sizeof v); }

// Lane i of the result is lane Pick::from(i) of a followed by b.
template <class Pick, class V, int... I>
FASTRL_INLINE V shuffle(V a, V b, std::integer_sequence<int, I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick::from(I)...);
#else
  return __builtin_shuffle(a, b, Ints{Pick::from(I)...});
#endif
}

template <int N>
struct Later {
  static constexpr int from(int i) { return i + N; }
};
template <int N>
struct Swapped {
  static constexpr int from(int i) { return i ^ N; }
};
template <int Half>
struct Zipped {
  static constexpr int from(int i) { return Half * kLanes / 2 + i / 2 + i % 2 * kLanes; }
};
template <int kFirst>
struct EverySecond {
  static constexpr int from(int i) { return 2 * i + kFirst; }
};
struct First {
  static constexpr int from(int) { return 0; }
};

// Each lane takes the value N lanes later; those past the end come from `beyond`.
template <int N, class V>
FASTRL_INLINE V later(V v, V beyond) {
  return shuffle<Later<N>>(v, beyond, Lanes{});
}
FASTRL_INLINE Vec splat_first(Vec v) { return shuffle<First>(v, v, Lanes{}); }

template <int N = kLanes / 2>
FASTRL_INLINE float sum_lanes(Vec v) {
  if constexpr (N == 0)
    return v[0];
  else
    return sum_lanes<N / 2>(v + shuffle<Swapped<N>>(v, v, Lanes{}));
}
template <int N = kLanes / 2>
FASTRL_INLINE float max_lanes(Vec v) {
  if constexpr (N == 0)
    return v[0];
  else
    return max_lanes<N / 2>(max(v, shuffle<Swapped<N>>(v, v, Lanes{})));
}

FASTRL_INLINE void transpose(Vec (&rows)[kLanes]) {
  FASTRL_UNROLL
  for (int round = 1; round < kLanes; round *= 2) {
    Vec zipped[kLanes];
    FASTRL_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) {
      zipped[2 * i] = shuffle<Zipped<0>>(rows[i], rows[i + kLanes / 2], Lanes{});
      zipped[2 * i + 1] = shuffle<Zipped<1>>(rows[i], rows[i + kLanes / 2], Lanes{});
    }
    FASTRL_UNROLL
    for (int i = 0; i < kLanes; ++i) rows[i] = zipped[i];
  }
}

// 2^t for t < 127, to 2e-7. Results under 2^-100 are 0, which keeps slow denormals out of later products.
FASTRL_INLINE Vec exp2(Vec t) {
#ifdef __AVX512F__
  const Vec f = _mm512_maskz_reduce_ps(0xffff, t, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);  // t - floor(t)
  const Vec power =
      1.0f +
      f * (0.6931513f + f * (0.24016444f + f * (0.055799913f + f * (0.009017029f + f * 0.0018671305f))));
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(t, splat(-100.0f), _CMP_NLT_UQ), power, t);
#else
  constexpr float kRounder = 12582912.0f;  // 1.5 * 2^23: adding it leaves the nearest integer in the low bits
  const Vec shifted = t + kRounder, f = t - (shifted - kRounder);
  const Vec power =
      1.0f +
      f * (0.6931470f + f * (0.24022242f + f * (0.055507336f + f * (0.009671513f + f * 0.0013264727f))));
  return t < -100.0f ? Vec{} : power * (Vec)(((Bits)shifted + 127) << 23);
#endif
}

FASTRL_INLINE Vec exp(Vec x) { return exp2(x * kLog2E); }
FASTRL_INLINE Vec sigmoid(Vec x) { return 1.0f / (1.0f + exp(min(splat(60.0f), -x))); }

// exp(x) - 1 - x, without the cancellation near 0.
FASTRL_INLINE Vec exp_remainder(Vec x) {
  const Vec series =
      x * x * (0.5f + x * (1 / 6.f + x * (1 / 24.f + x * (1 / 120.f + x * (1 / 720.f + x * (1 / 5040.f))))));
  return x * x < 0.16f ? series : exp(x) - 1.0f - x;
}

FASTRL_INLINE Vec tanh(Vec x) {
  const Vec y = clamp(x + x, splat(-40.0f), splat(40.0f)), grown = y + exp_remainder(y);
  return y * y > 400.0f ? (y > 0.0f ? splat(1.0f) : splat(-1.0f)) : grown / (grown + 2.0f);
}

}  // namespace fastrl::FASTRL_ISA
