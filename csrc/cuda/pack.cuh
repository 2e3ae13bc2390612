// Elements in registers and in memory: conversions, vectors and flags.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>
#include <type_traits>

#include "cuda/launch.cuh"

namespace fastrl::gpu {

constexpr float kLog2E = 1.4426950408889634f;
constexpr float kLn2 = 0.6931471805599453f;

__device__ __forceinline__ float widen(float x) { return x; }
__device__ __forceinline__ float widen(__nv_bfloat16 x) { return __bfloat162float(x); }
__device__ __forceinline__ float widen(__half x) { return __half2float(x); }

template <class T>
__device__ __forceinline__ T narrow(float x) {
  if constexpr (std::is_same_v<T, __nv_bfloat16>)
    return __float2bfloat16(x);
  else if constexpr (std::is_same_v<T, __half>)
    return __float2half(x);
  else
    return x;
}

// Unlike fminf and fmaxf, and like torch, it lets NaN through.
__device__ __forceinline__ float clamp(float x, float low, float high) {
  return x < low ? low : x > high ? high : x;
}

__host__ __device__ inline bool is_aligned(const void* pointer, int bytes) {
  return reinterpret_cast<std::uintptr_t>(pointer) % bytes == 0;
}

// N elements that move in vector loads and stores. Kept as words, so that 16-bit pairs share a register.
template <class T, int N = 16 / sizeof(T)>
struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Pack {
  static constexpr int kSize = N;
  std::uint32_t word[N * sizeof(T) / 4];

  __device__ __forceinline__ static Pack load(const T* from) { return *reinterpret_cast<const Pack*>(from); }

  // The intrinsic is an ordinary store. An assignment would be split into one store for each word.
  __device__ __forceinline__ void store(T* to) const {
    constexpr int kWords = N * sizeof(T) / 4;
    if constexpr (kWords % 4 == 0) {
#pragma unroll
      for (int i = 0; i < kWords; i += 4)
        __stwb(reinterpret_cast<uint4*>(to) + i / 4, uint4{word[i], word[i + 1], word[i + 2], word[i + 3]});
    } else if constexpr (kWords == 2) {
      __stwb(reinterpret_cast<uint2*>(to), uint2{word[0], word[1]});
    } else {
      *reinterpret_cast<Pack*>(to) = *this;
    }
  }

  __device__ __forceinline__ static Pack of(const float (&x)[N]) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < N * int{sizeof(T)} / 4; ++i) {
      if constexpr (std::is_same_v<T, __nv_bfloat16>) {
        const __nv_bfloat162_raw pair = __floats2bfloat162_rn(x[2 * i], x[2 * i + 1]);
        pack.word[i] = pair.x | std::uint32_t{pair.y} << 16;
      } else if constexpr (std::is_same_v<T, __half>) {
        const __half2_raw pair = __floats2half2_rn(x[2 * i], x[2 * i + 1]);
        pack.word[i] = pair.x | std::uint32_t{pair.y} << 16;
      } else {
        pack.word[i] = __float_as_uint(x[i]);
      }
    }
    return pack;
  }

  __device__ __forceinline__ void unpack(float (&x)[N]) const {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if constexpr (std::is_same_v<T, __nv_bfloat16>)
        x[i] = __uint_as_float(i % 2 ? word[i / 2] & 0xffff0000u : word[i / 2] << 16);
      else if constexpr (std::is_same_v<T, __half>)
        x[i] = __half2float(__ushort_as_half(static_cast<unsigned short>(word[i / 2] >> i % 2 * 16)));
      else
        x[i] = __uint_as_float(word[i]);
    }
  }
};

// A mask in any of the dtypes that kernels take, or none.
class Flags {
 public:
  Flags(const View& view, bool otherwise) : data_(view.data), dtype_(view.dtype), otherwise_(otherwise) {}

  __device__ __forceinline__ bool operator[](Index i) const {
    if (!data_) return otherwise_;
    if (dtype_ == DType::kFloat32) return static_cast<const float*>(data_)[i] != 0;
    if (dtype_ == DType::kInt64) return static_cast<const Index*>(data_)[i] != 0;
    return static_cast<const std::uint8_t*>(data_)[i] != 0;
  }

 private:
  const void* data_;
  DType dtype_;
  bool otherwise_;
};

}  // namespace fastrl::gpu
