// Moving vectors to and from memory: half precision, flags, and the ragged ends of rows.
#pragma once

#include "cpu/simd.h"

namespace fastrl::FASTRL_ISA {

struct BFloat16 {
  std::uint16_t bits;
};
struct Float16 {
  std::uint16_t bits;
};
using Halves = std::uint16_t __attribute__((vector_size(2 * kLanes)));

// Compilers split a generic widening conversion into halves, hence the intrinsics.
FASTRL_INLINE Bits widen(Halves h) {
#if defined(__AVX512F__)
  return (Bits)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)h);
#elif defined(__AVX2__)
  return (Bits)_mm256_cvtepu16_epi32((__m128i)h);
#else
  return __builtin_convertvector(h, Bits);
#endif
}

FASTRL_INLINE Vec load(const BFloat16* from) { return (Vec)(widen(load_bytes<Halves>(from)) << 16); }

FASTRL_INLINE Bits round_to_bfloat16(Vec v) {
  const Bits bits = (Bits)v;
  return v != v ? Bits{} + 0x7fc0 : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

FASTRL_INLINE void store(BFloat16* to, Vec v) {
  const Halves h = __builtin_convertvector(round_to_bfloat16(v), Halves);
  __builtin_memcpy(to, &h, sizeof h);
}

FASTRL_INLINE Vec load(const Float16* from) {
  const Halves h = load_bytes<Halves>(from);
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, (__m256i)h);
#elif defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)h);
#elif defined(__aarch64__)
  return (Vec)vcvt_f32_f16((float16x4_t)h);
#else
  const Bits bits = widen(h), magnitude = (bits & 0x7fff) << 13;
  const Bits rebased = (Bits)((Vec)magnitude * 0x1p112f);
  return (Vec)((magnitude >= 0x0f800000 ? magnitude | 0x7f800000 : rebased) | (bits & 0x8000) << 16);
#endif
}

FASTRL_INLINE void store(Float16* to, Vec v) {
#if defined(__AVX512F__)
  const Halves h = (Halves)_mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  const Halves h = (Halves)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__aarch64__)
  const Halves h = (Halves)vcvt_f16_f32((float32x4_t)v);
#else
  const Bits magnitude = (Bits)v & 0x7fffffff;
  const Bits normal = (magnitude - 0x38000000 + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  const Bits subnormal = (Bits)((Vec)magnitude + 0.5f) - 0x3f000000;
  const Bits finite = magnitude < 0x38800000 ? subnormal : min(normal, Bits{} + 0x7c00);
  const Halves h =
      __builtin_convertvector((v != v ? Bits{} + 0x7e00 : finite) | ((Bits)v >> 16 & 0x8000), Halves);
#endif
  __builtin_memcpy(to, &h, sizeof h);
}

// The first `count` lanes from memory (all of them, if there are more), and `rest` in the others.
template <class T>
FASTRL_INLINE Vec load(const T* from, Index count, float rest = 0.0f) {
  if (__builtin_expect(count >= kLanes, 1)) return load(from);
  T part[kLanes] = {};
  for (Index i = 0; i < count; ++i) part[i] = from[i];
  return lane_index() < int(count) ? load(part) : splat(rest);
}

template <class T>
FASTRL_INLINE void store(T* to, Vec v, Index count) {
  if (__builtin_expect(count >= kLanes, 1)) return store(to, v);
  T part[kLanes];
  store(part, v);
  for (Index i = 0; i < count; ++i) to[i] = part[i];
}

template <class T>
FASTRL_INLINE float load_one(const T* from) {
  return load(from, 1)[0];
}

// Which of `count` flags from index `at` are set. An absent tensor counts as all `otherwise`.
FASTRL_INLINE Ints load_flags(const View& flags, Index at, Index count, bool otherwise) {
  if (!flags) return lane_index() < int(otherwise ? min<Index>(count, kLanes) : 0);
  if (flags.dtype == DType::kFloat32) return load(flags.floats() + at, count) != 0.0f;
  if (count < kLanes) {
    Ints set = {};
    for (int i = 0; i < count; ++i)
      set[i] =
          -(flags.dtype == DType::kBool ? flags.as<char>()[at + i] != 0 : flags.as<Index>()[at + i] != 0);
    return set;
  }
  if (flags.dtype == DType::kBool) {
    using Bytes = char __attribute__((vector_size(kLanes)));
    const Bytes bytes = load_bytes<Bytes>(flags.as<char>() + at);
#if defined(__AVX512F__)
    return (Ints)_mm512_maskz_cvtepu8_epi32(0xffff, (__m128i)bytes) != 0;
#elif defined(__AVX2__)
    return (Ints)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((long long)bytes)) != 0;
#else
    return __builtin_convertvector(bytes, Ints) != 0;
#endif
  }
  struct Even {
    static constexpr int from(int i) { return 2 * i; }
  };
  struct Odd {
    static constexpr int from(int i) { return 2 * i + 1; }
  };
  const Index* longs = flags.as<Index>() + at;
  const Ints a = load_bytes<Ints>(longs), b = load_bytes<Ints>(longs + kLanes / 2);
  return (shuffle<Even>(a, b, Lanes{}) | shuffle<Odd>(a, b, Lanes{})) != 0;
}

// Calls `body` with the tensor's data as float*, BFloat16* or Float16*.
template <class Body>
FASTRL_INLINE void with_elements(const View& tensor, Body body) {
  if (tensor.dtype == DType::kBFloat16) return body(tensor.as<BFloat16>());
  if (tensor.dtype == DType::kFloat16) return body(tensor.as<Float16>());
  body(tensor.floats());
}

FASTRL_INLINE void prefetch(const void* base, Index bytes) {
  // Integer arithmetic, because the address may lie past the end of the array.
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(base) + bytes), 0, 2);
}

FASTRL_INLINE void fill_zero(void* to, Index bytes) {
  if (bytes > 0) __builtin_memset(to, 0, bytes);
}

}  // namespace fastrl::FASTRL_ISA
