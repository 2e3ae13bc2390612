// As much of CUDA as csrc/cuda uses, for a host compiler. threads.cpp runs the threads.
#pragma once

#include <math.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <functional>

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static  // blocks run one after another
#define CUDART_VERSION 0

struct dim3 {
  unsigned x;
  explicit dim3(unsigned x = 1) : x(x) {}
};
extern dim3 threadIdx, blockIdx, blockDim;

namespace shim {

using Offer = std::array<std::uint32_t, 6>;

void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& kernel);
void barrier(int line);
// Waits for the whole warp, and returns what its 32 lanes offered.
const Offer* exchange(const Offer& offer, int line);
[[noreturn]] void fail(const char* why);

template <class To, class From>
To bits(From from) {
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

}  // namespace shim

inline void __syncthreads(int line = __builtin_LINE()) { shim::barrier(line); }

inline unsigned __shfl_sync(unsigned mask, unsigned value, int source, int line = __builtin_LINE()) {
  if (mask != 0xffffffffu) shim::fail("only whole warps can shuffle here");
  return shim::exchange({value}, line)[source & 31][0];
}

inline unsigned atomicAdd(unsigned* sum, unsigned term) { return (*sum += term) - term; }

struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

template <class Vector>
void __stwb(Vector* to, Vector value) {
  if (reinterpret_cast<std::uintptr_t>(to) % sizeof(Vector)) shim::fail("a vector store is misaligned");
  memcpy(to, &value, sizeof(Vector));
}

using std::max;
using std::min;
inline float __uint_as_float(unsigned x) { return shim::bits<float>(x); }
inline unsigned __float_as_uint(float x) { return shim::bits<unsigned>(x); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline int __clz(unsigned x) { return x ? __builtin_clz(x) : 32; }
inline std::uint64_t __umul64hi(std::uint64_t a, std::uint64_t b) { return __uint128_t{a} * b >> 64; }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
  const std::uint64_t bytes = std::uint64_t{high} << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selectors >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
using cudaStream_t = void*;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

template <class... Args>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Args...), Args... args) {
  const unsigned blocks = config->gridDim.x, threads = config->blockDim.x;
  if (blocks < 1 || blocks > INT32_MAX || threads < 1 || threads > 1024) return cudaErrorInvalidConfiguration;
  shim::run_grid(blocks, threads, [&] { kernel(args...); });
  return cudaSuccess;
}

inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration argument"; }

enum cudaDeviceAttr { cudaDevAttrComputeCapabilityMajor, cudaDevAttrComputeCapabilityMinor };
struct cudaFuncAttributes {};
inline cudaError_t cudaGetDevice(int*) { return cudaSuccess; }
inline cudaError_t cudaDeviceGetAttribute(int*, cudaDeviceAttr, int) { return cudaSuccess; }
inline cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, void (*)()) { return cudaSuccess; }
