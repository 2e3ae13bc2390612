// The instructions that multiply bfloat16 and sum in float32. A 32-bit word holds two values of successive
// depth. They are in assembly, so that one build serves CPUs with and without them.
#pragma once

#include "cpu/simd.h"

#if defined(__AVX512F__) && defined(__linux__) && (__GNUC__ >= 11 || __clang_major__ >= 12)
#define FASTRL_AMX(...) asm volatile(__VA_ARGS__ : "memory")
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__) && defined(__linux__)
#define FASTRL_BFDOT
#include <sys/auxv.h>
#endif

namespace fastrl::FASTRL_ISA {

// AVX-512 BF16, or Arm's BF16.
inline bool has_dot() {
#if defined(__AVX512F__)
  return __builtin_cpu_supports("avx512bf16");
#elif defined(FASTRL_BFDOT)
  return getauxval(AT_HWCAP2) >> 14 & 1;
#else
  return false;
#endif
}

// Whether a product of few rows is faster by that than in float32.
inline bool dot_is_faster() {
#ifdef __AVX512F__
  return has_dot() && __builtin_cpu_is("amd");  // only its cores have been measured
#else
  return has_dot();
#endif
}

// Adds to each lane the two products of its words.
FASTRL_INLINE Vec dot(Vec sum, [[maybe_unused]] Bits a, [[maybe_unused]] Bits b) {
#if defined(__AVX512F__)
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif defined(FASTRL_BFDOT)
  asm(".arch armv8.6-a\n bfdot %0.4s, %1.8h, %2.8h" : "+w"(sum) : "w"(a), "w"(b));
#endif
  return sum;
}

// AMX: eight tiles, each of 16 rows of 16 words.
#ifdef FASTRL_AMX
inline bool has_tiles() {
  static const bool granted = [] {
    constexpr unsigned kTileAndBFloat16 = 1 << 24 | 1 << 22;
    constexpr long kRequestPermission = 0x1023, kTileData = 18;  // Linux saves the tiles only when asked
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & kTileAndBFloat16) == kTileAndBFloat16 &&
           syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  }();
  return granted;
}

// Each thread sets its tiles up before it uses them, and lets go of them afterwards.
FASTRL_INLINE void claim_tiles() {
  struct alignas(kCacheLine) Shapes {
    std::uint8_t palette, reserved[15];
    std::uint16_t row_bytes[16];
    std::uint8_t rows[16];
  };
  static const Shapes shapes = {1, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
  FASTRL_AMX("ldtilecfg %0" : : "m"(shapes));
}
FASTRL_INLINE void release_tiles() { FASTRL_AMX("tilerelease" : :); }

template <int kTile>
FASTRL_INLINE void load_tile(const float* from, Index stride) {
  FASTRL_AMX("tileloadd (%0,%1,4), %%tmm%c2" : : "r"(from), "r"(stride), "i"(kTile));
}
// The same for memory that is read once, and so should leave the first cache to the rest.
template <int kTile>
FASTRL_INLINE void stream_tile(const float* from, Index stride) {
  FASTRL_AMX("tileloaddt1 (%0,%1,4), %%tmm%c2" : : "r"(from), "r"(stride), "i"(kTile));
}
template <int kTile>
FASTRL_INLINE void clear_tile() {
  FASTRL_AMX("tilezero %%tmm%c0" : : "i"(kTile));
}
template <int kTile>
FASTRL_INLINE void store_tile(float* to, Index stride) {
  FASTRL_AMX("tilestored %%tmm%c2, (%0,%1,4)" : : "r"(to), "r"(stride), "i"(kTile));
}
// Tile kSum += tile kA * tile kB.
template <int kSum, int kA, int kB>
FASTRL_INLINE void multiply_tiles() {
  FASTRL_AMX("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSum), "i"(kA), "i"(kB));
}
#else
inline bool has_tiles() { return false; }
inline void claim_tiles() {}
inline void release_tiles() {}
template <int kTile>
void load_tile(const float*, Index) {}
template <int kTile>
void stream_tile(const float*, Index) {}
template <int kTile>
void clear_tile() {}
template <int kTile>
void store_tile(float*, Index) {}
template <int kSum, int kA, int kB>
void multiply_tiles() {}
#endif

}  // namespace fastrl::FASTRL_ISA
