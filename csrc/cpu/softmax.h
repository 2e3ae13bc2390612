// Softmax statistics and gradients of a row of logits, one cache-sized block at a time.
#pragma once

#include "cpu/memory.h"

namespace fastrl::FASTRL_ISA {

constexpr Index kBlock = 2048;
constexpr Index kStep = 4 * kLanes;  // blocks are padded to this, so that loops need no remainder

// Softmax is taken of x * scale, with x the logit after soft-capping.
struct Tempering {
  float scale, softcap;

  FASTRL_INLINE Vec cap(Vec logits) const { return softcap / scale * tanh(logits * (scale / softcap)); }
  FASTRL_INLINE float to_log2() const { return min(scale * kLog2E, __FLT_MAX__); }
};

// Copies count <= kBlock logits to `block` as capped floats, padded with -inf. Returns the largest.
template <class T>
float read_block(const T* logits, Index stride, Index count, Tempering tempering, float* block) {
  T gathered[kBlock];
  if (stride != 1) {
    for (Index i = 0; i < count; ++i) gathered[i] = logits[i * stride];
    logits = gathered;
  }
  Vec top[4] = {splat(kLowest), splat(kLowest), splat(kLowest), splat(kLowest)};
  Index i = 0;
  for (; i + kStep <= count && !tempering.softcap; i += kStep) {
    FASTRL_UNROLL
    for (int j = 0; j < 4; ++j) {
      const Vec x = load(logits + i + j * kLanes);
      store(block + i + j * kLanes, x);
      top[j] = max(x, top[j]);
    }
  }
  for (; i < round_up(count, kStep); i += kLanes) {
    Vec x = i < count ? load(logits + i, count - i) : Vec{};
    if (tempering.softcap) x = tempering.cap(x);
    x = lane_index() < int(count - i) ? x : splat(-kInfinity);
    store(block + i, x);
    top[0] = max(x, top[0]);
  }
  return max_lanes(max(max(top[0], top[1]), max(top[2], top[3])));
}

// What is known of a row so far. With t = (x - top) * scale in log2 units: sum = Σ 2^t, weighted = Σ t 2^t.
struct RunningSoftmax {
  double sum = 0, weighted = 0;
  float top = kLowest, picked = kNaN;

  void raise_top(float x, Tempering tempering) {
    if (x <= top) return;
    if (sum != 0) {
      const double drop = (double(top) - x) * tempering.to_log2(), shrink = __builtin_exp2(drop);
      weighted = (weighted + sum * drop) * shrink;
      sum *= shrink;
    }
    top = x;
  }

  // Takes in `count` more logits; `token` indexes them, and may lie elsewhere.
  template <bool kEntropy, class T>
  void add(const T* logits, Index stride, Index count, Index token, Tempering tempering) {
    alignas(kCacheLine) float block[kBlock];
    for (Index start = 0; start < count; start += kBlock) {
      const Index size = min(kBlock, count - start);
      const T* source = logits + start * stride;
      raise_top(read_block(source, stride, size, tempering, block), tempering);
      if (token >= start && token < start + size) picked = block[token - start];
      const Vec shift = splat(top), to_log2 = splat(tempering.to_log2());
      Vec sums[2] = {}, weights[2] = {};
      for (Index i = 0; i < size; i += kStep) {
        // The next block comes in from memory while this one is exponentiated.
        for (Index line = 0; line < kStep * Index(sizeof(T)); line += kCacheLine)
          prefetch(source, (kBlock + i) * sizeof(T) + line);
        FASTRL_UNROLL
        for (int j = 0; j < 4; ++j) {
          const Vec t = (load(block + i + j * kLanes) - shift) * to_log2, e = exp2(t);
          sums[j % 2] += e;
          if (kEntropy) weights[j % 2] += e * max(t, splat(kLowest));
        }
      }
      sum += sum_lanes(sums[0] + sums[1]);
      if (kEntropy) weighted += sum_lanes(weights[0] + weights[1]);
    }
  }

  void merge(RunningSoftmax other, Tempering tempering) {
    raise_top(other.top, tempering);
    other.raise_top(top, tempering);
    sum += other.sum;
    weighted += other.weighted;
    if (picked != picked) picked = other.picked;
  }

  void write(Tempering tempering, bool with_entropy, float* logp, float* entropy, float* stats) const {
    const double log_sum = sum > 0 ? __builtin_log(sum) : kNaN;
    *logp = (double(picked) - top) * tempering.scale - log_sum;
    *entropy = with_entropy ? log_sum - weighted / sum * kLn2 : 0;
    stats[0] = top;
    stats[1] = log_sum;
  }
};

// The gradient of one row, given its saved statistics and the upstream gradients.
struct SoftmaxGradient {
  Index token;
  float top, log_sum, entropy, of_logp, of_entropy;

  SoftmaxGradient(Index row, const View& tokens, const View& entropies, const View& stats,
                  const View& grad_logp, const View& grad_entropy)
      : token(tokens.as<Index>()[row]),
        top(stats.floats()[2 * row]),
        log_sum(stats.floats()[2 * row + 1]),
        entropy(entropies.floats()[row]),
        of_logp(grad_logp.floats()[row]),
        of_entropy(grad_entropy ? grad_entropy.floats()[row] : 0) {}

  bool is_zero() const { return token == kIgnoredToken || (of_logp == 0 && of_entropy == 0); }

  // Columns [first, first + count), whose logits begin at `logits`. `grad` may be the same memory.
  template <class T>
  void write(const T* logits, Index stride, Index first, Index count, Tempering tempering, T* grad) const {
    if (stride != 1) {
      for (Index i = 0; i < count; ++i) grad[i] = logits[i * stride];
      logits = grad;
    }
    // grad = scale * (of_logp * onehot - p * (of_logp + of_entropy * (log p + entropy)))
    const float scale = tempering.scale, to_log2 = tempering.to_log2(), log2_sum = log_sum * kLog2E;
    const float flat = -scale * (of_logp + of_entropy * entropy), slope = -scale * of_entropy * kLn2;
    const float shift = top, onehot = scale * of_logp;
    const auto gradient = [=](Vec x, Vec extra) __attribute__((always_inline)) {
      if (tempering.softcap) x = tempering.cap(x);
      const Vec t = max(splat(-200.0f), (x - shift) * to_log2 - log2_sum);
      const Vec g = exp2(t) * (flat + slope * t) + extra;
      if (!tempering.softcap) return g;
      const Vec saturation = x * (scale / tempering.softcap);
      return g * (1.0f - saturation * saturation);
    };
    const Index at = token - first;
    const bool has_token = at >= 0 && at < count;
    const Vec at_token = has_token ? gradient(load(logits + at, 1), splat(onehot)) : Vec{};
    for (Index i = 0; i < count; i += kLanes) {
      prefetch(logits + i, kBlock * sizeof(T));
      store(grad + i, gradient(load(logits + i, count - i), Vec{}), count - i);
    }
    if (has_token) store(grad + at, at_token, 1);
  }
};

}  // namespace fastrl::FASTRL_ISA
