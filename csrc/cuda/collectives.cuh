// Reductions and scans over a warp or a block, always in the same order. Every thread must make the call.
#pragma once

#include <cstring>

#include "cuda/launch.cuh"

namespace fastrl::gpu {
namespace {

constexpr unsigned kAllLanes = 0xffffffffu;

struct Sum {
  template <class T>
  __device__ __forceinline__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  __device__ __forceinline__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

__device__ __forceinline__ int lane_id() { return threadIdx.x % kWarp; }
__device__ __forceinline__ int warp_id() { return threadIdx.x / kWarp; }
__device__ __forceinline__ int warp_count() { return blockDim.x / kWarp; }

// The `value` of lane `source` modulo 32, for any type made of whole words.
template <class T>
__device__ __forceinline__ T from_lane(T value, int source) {
  unsigned words[sizeof(T) / 4];
  memcpy(words, &value, sizeof(T));
#pragma unroll
  for (unsigned& word : words) word = __shfl_sync(kAllLanes, word, source);
  memcpy(&value, words, sizeof(T));
  return value;
}

// Every lane gets the result for its run of `width` lanes. `combine` must commute exactly.
template <class T, class Combine>
__device__ __forceinline__ T warp_reduce(T value, Combine combine, int width = kWarp) {
#pragma unroll
  for (int step = 1; step < width; step *= 2) value = combine(value, from_lane(value, lane_id() ^ step));
  return value;
}

// Every thread gets the result. The block's warps are a power of two.
template <class T, class Combine>
__device__ __forceinline__ T block_reduce(T value, Combine combine) {
  __shared__ T of_warp[kWarp];
  value = warp_reduce(value, combine);
  if (warp_count() == 1) return value;
  if (lane_id() == 0) of_warp[warp_id()] = value;
  __syncthreads();
  value = of_warp[lane_id() & (warp_count() - 1)];
  __syncthreads();  // the next call overwrites `of_warp`
  return warp_reduce(value, combine, warp_count());
}

// Inclusive, and complete in the first `width` lanes.
template <class T, class Combine>
__device__ __forceinline__ T warp_scan(T value, Combine combine, int width = kWarp) {
#pragma unroll
  for (int step = 1; step < width; step *= 2) {
    const T earlier = from_lane(value, lane_id() - step + kWarp);
    if (lane_id() >= step) value = combine(earlier, value);
  }
  return value;
}

template <class T>
struct Scan {
  T before;  // of the threads below this one
  T total;
};

// `combine(earlier, later)` need not commute.
template <class T, class Combine>
__device__ __forceinline__ Scan<T> block_scan(T value, T identity, Combine combine) {
  __shared__ T of_warp[kWarp];
  value = warp_scan(value, combine);
  const T previous = from_lane(value, lane_id() - 1 + kWarp);
  const T within = lane_id() ? previous : identity;
  if (warp_count() == 1) return {within, from_lane(value, kWarp - 1)};
  if (lane_id() == kWarp - 1) of_warp[warp_id()] = value;
  __syncthreads();
  value = lane_id() < warp_count() ? of_warp[lane_id()] : identity;
  __syncthreads();  // the next call overwrites `of_warp`
  value = warp_scan(value, combine, warp_count());
  const T earlier = from_lane(value, warp_id() - 1 + kWarp);
  return {warp_id() ? combine(earlier, within) : within, from_lane(value, warp_count() - 1)};
}

}  // namespace
}  // namespace fastrl::gpu
