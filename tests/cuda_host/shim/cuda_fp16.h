#pragma once

#include "cuda_runtime.h"

struct __half {
  std::uint16_t bits;
};
struct __half2_raw {
  std::uint16_t x, y;
};

inline __half __ushort_as_half(std::uint16_t bits) { return {bits}; }
inline float __half2float(__half x) { return shim::bits<_Float16>(x); }
inline __half __float2half(float x) { return shim::bits<__half>(static_cast<_Float16>(x)); }
inline __half2_raw __floats2half2_rn(float x, float y) {
  return {__float2half(x).bits, __float2half(y).bits};
}
