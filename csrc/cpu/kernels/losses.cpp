// PPO's losses: value, gradient and metrics in one pass over each row.
#include "cpu/kernels.h"
#include "cpu/memory.h"
#include "cpu/parallel.h"

namespace fastrl::FASTRL_ISA {

constexpr float kMaxLogRatio = 20.0f;

static FASTRL_INLINE Vec bounded(Vec log_ratio) {
  return clamp(log_ratio, splat(-kMaxLogRatio), splat(kMaxLogRatio));
}
static FASTRL_INLINE Vec ones_where(Ints set) { return set ? splat(1.0f) : Vec{}; }

// Reads a [B, T] or [B, 1] tensor, with 0 at masked tokens: every term of the losses is then 0 there too.
struct Tokens {
  Index row, t, count;
  Ints acts;

  FASTRL_INLINE Tokens(In mask, Index row, Index t, Index steps)
      : row(row), t(t), count(steps - t), acts(load_flags(mask, row * steps + t, count, true)) {}

  FASTRL_INLINE Vec operator()(In tensor) const {
    const float* data = tensor.floats() + row * tensor.size[1];
    return acts ? (tensor.size[1] == 1 ? splat(*data) : load(data + t, count)) : Vec{};
  }
};

struct Divergence {
  Vec value, slope;
};

static FASTRL_INLINE Divergence divergence(Vec gap, int estimator) {
  if (estimator == 1) return {gap, splat(1.0f)};
  if (estimator == 2) return {0.5f * gap * gap, gap};
  const Vec held = bounded(gap), value = exp_remainder(-held);
  return {value, held == gap ? held - value : Vec{}};
}

static float mean_log_ratio(In logp, In old_logp, In mask, Index row) {
  Vec sum = {}, tokens = {};
  for (Index t = 0; t < logp.size[1]; t += kLanes) {
    const Tokens read(mask, row, t, logp.size[1]);
    sum += read(logp) - read(old_logp);
    tokens += ones_where(read.acts);
  }
  return sum_lanes(sum) / max(sum_lanes(tokens), 1.0f);
}

void policy_loss(int threads, In logp, In old_logp, In advantages, In ref_logp, In weights, In mask, Out loss,
                 Out counts, Out grad, float clip_low, float clip_high, float dual_clip, float kl_coef,
                 int kl_estimator, bool sequence_ratio) {
  const Index steps = logp.size[1];
  for_each_row(threads, logp.size[0], steps, [=](Index row) {
    const Vec low = splat(1 - clip_low), high = splat(1 + clip_high),
              cap = splat(dual_clip ? dual_clip : kInfinity);
    const Vec shared_log_ratio = splat(sequence_ratio ? mean_log_ratio(logp, old_logp, mask, row) : 0.0f);
    Vec total = {}, sums[5] = {};
    for (Index t = 0; t < steps; t += kLanes) {
      const Tokens read(mask, row, t, steps);
      const Vec current = read(logp), drift = current - read(old_logp), advantage = read(advantages);
      const Vec log_ratio = sequence_ratio ? shared_log_ratio : drift, ratio = exp(bounded(log_ratio));
      const Vec plain = -advantage * ratio, limited = -advantage * clamp(ratio, low, high);
      const Ints clipped = limited > plain, dual_clipped = (advantage < 0.0f) & (ratio > cap);
      const Ints flat = clipped | dual_clipped | (log_ratio * log_ratio > kMaxLogRatio * kMaxLogRatio);
      Vec value = dual_clipped ? -advantage * cap : max(limited, plain), slope = flat ? Vec{} : plain;
      if (weights) {
        value *= read(weights);
        slope *= read(weights);
      }
      if (ref_logp) {
        const Divergence kl = divergence(current - read(ref_logp), kl_estimator);
        sums[4] += kl.value;
        if (kl_coef) {
          value += kl_coef * kl.value;
          slope += kl_coef * kl.slope;
        }
      }
      store(grad.floats() + row * steps + t, read.acts ? slope : Vec{}, read.count);
      total += value;
      sums[0] += ones_where(read.acts);
      sums[1] += ones_where(clipped);
      sums[2] += ones_where(dual_clipped);
      sums[3] -= drift;
    }
    loss.floats()[row] = sum_lanes(total);
    for (int i = 0; i < 5; ++i) counts.floats()[5 * row + i] = sum_lanes(sums[i]);
  });
}

void value_loss(int threads, In values, In old_values, In returns, In mask, Out loss, Out counts, Out grad,
                float clip) {
  const Index steps = values.size[1];
  for_each_row(threads, values.size[0], steps, [=](Index row) {
    Vec total = {}, tokens = {}, clips = {};
    for (Index t = 0; t < steps; t += kLanes) {
      const Tokens read(mask, row, t, steps);
      const Vec value = read(values), old = read(old_values), target = read(returns);
      const Vec error = value - target, limited = clamp(value, old - clip, old + clip) - target;
      const Ints clipped = limited * limited > error * error;
      store(grad.floats() + row * steps + t, clipped ? Vec{} : error, read.count);
      total += max(limited * limited, error * error);
      tokens += ones_where(read.acts);
      clips += ones_where(clipped);
    }
    loss.floats()[row] = 0.5f * sum_lanes(total);
    counts.floats()[2 * row] = sum_lanes(tokens);
    counts.floats()[2 * row + 1] = sum_lanes(clips);
  });
}

}  // namespace fastrl::FASTRL_ISA
