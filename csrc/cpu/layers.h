// The engine's element-wise steps on one token.
#pragma once

#include "cpu/memory.h"

namespace fastrl::FASTRL_ISA {

inline float inverse_rms(const float* x, Index size, float eps) {
  Vec squares = {};
  for (Index i = 0; i < size; i += kLanes) squares += load(x + i, size - i) * load(x + i, size - i);
  return 1 / __builtin_sqrtf(sum_lanes(squares) / size + eps);
}

inline void rms_norm_row(const float* x, const float* weight, Index size, float eps, float* y) {
  const float scale = inverse_rms(x, size, eps);
  for (Index i = 0; i < size; i += kLanes)
    store(y + i, load(x + i, size - i) * scale * load(weight + i, size - i), size - i);
}

// `rotation` holds the cosines, then the sines.
inline void rope_head(const float* x, const float* rotation, Index size, float* y) {
  const Index half = size / 2;
  for (Index i = 0; i < half; i += kLanes) {
    const Vec cos = load(rotation + i, half - i), sin = load(rotation + half + i, half - i);
    const Vec low = load(x + i, half - i), high = load(x + half + i, half - i);
    store(y + i, low * cos - high * sin, half - i);
    store(y + half + i, high * cos + low * sin, half - i);
  }
}

}  // namespace fastrl::FASTRL_ISA
