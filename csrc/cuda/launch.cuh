// The host's side of a kernel: choosing its element type and block size, and launching it.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "cuda/kernels.h"

namespace fastrl::gpu {

constexpr int kWarp = 32;

template <class T>
__host__ __device__ constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

// Whole warps, a power of two of them, enough for `work` items if `most` threads allow.
inline int threads_for(Index work, int most) {
  int threads = kWarp;
  while (threads < work && threads < most) threads *= 2;
  return threads;
}

// Calls `body` with a value of the C++ type behind `dtype`.
template <class Body>
void with_float_type(DType dtype, Body body) {
  if (dtype == DType::kFloat32) return body(float{});
  if (dtype == DType::kBFloat16) return body(__nv_bfloat16{});
  if (dtype == DType::kFloat16) return body(__half{});
  throw std::invalid_argument("CUDA kernels take float32, bfloat16 or float16");
}

// Runs any number of blocks, none included: a block's number is its kernel's first argument plus blockIdx.x.
template <class Args>
void launch(const char* name, void (*kernel)(Index, Args), Index blocks, int threads, Stream stream,
            const Args& args) {
  constexpr Index kMaxGrid = 1 << 16;  // fills any GPU many times over, and is small enough to test
  for (Index first = 0; first < blocks; first += kMaxGrid) {
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3(static_cast<unsigned>(std::min(blocks - first, kMaxGrid)));
    config.blockDim = dim3(threads);
    config.stream = reinterpret_cast<cudaStream_t>(stream);
    const cudaError_t error = cudaLaunchKernelEx(&config, kernel, first, args);
    if (error != cudaSuccess)
      throw std::runtime_error(std::string("CUDA could not launch ") + name + ": " +
                               cudaGetErrorString(error));
  }
}

}  // namespace fastrl::gpu
