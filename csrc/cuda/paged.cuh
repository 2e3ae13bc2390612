// The limits of the paged cache, as in fastrl.reference.paged.
#pragma once

#include "cuda/launch.cuh"

namespace fastrl::gpu {

constexpr int kPageSize = 16;
constexpr int kMaxGroupRows = 16;
constexpr int kMaxHeadSize = 256;

// q is [T, heads, D] and keys are [pages, kv_heads, kPageSize, D].
inline void check_heads(const View& q, const View& keys) {
  if (q.size[2] < 2 || q.size[2] % 2 || q.size[2] > kMaxHeadSize)
    throw std::invalid_argument("the head size must be even and at most 256, not " +
                                std::to_string(q.size[2]));
  if (keys.size[1] < 1 || q.size[1] < 1 || q.size[1] % keys.size[1])
    throw std::invalid_argument("the query heads must be a multiple of the key heads");
  if (keys.size[2] != kPageSize || keys.size[3] != q.size[2] || keys.dtype != q.dtype)
    throw std::invalid_argument(
        "the cache must have pages of 16 slots, and the queries' head size and dtype");
}

}  // namespace fastrl::gpu
