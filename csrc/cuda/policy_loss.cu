// The clipped policy loss, its gradient and its metrics in one pass, a block to a row.
#include "cuda/collectives.cuh"
#include "cuda/pack.cuh"

namespace fastrl::gpu {
namespace {

constexpr int kThreads = 1024;
constexpr float kMaxLogRatio = 20;

// [B, T] or [B, 1].
struct PerTokenOrRow {
  const float* data;
  Index row_stride, step_stride;

  PerTokenOrRow(const View& view)
      : data(view.floats()), row_stride(view.size[1]), step_stride(view.size[1] != 1) {}

  __device__ __forceinline__ float operator()(Index row, Index step) const {
    return data ? data[row * row_stride + step * step_stride] : 1;
  }
};

struct PolicyLoss {
  const float *logp, *old_logp, *ref_logp;
  PerTokenOrRow advantages, weights;
  Flags mask;
  float *loss, *counts, *grad;
  Index length;
  float lowest_ratio, highest_ratio, dual_clip, kl_coef;
  int kl_estimator;
  bool sequence_ratio;
};

struct Totals {
  float loss, tokens, clipped, dual_clipped, drift, kl;

  __device__ __forceinline__ Totals operator+(Totals other) const {
    return {loss + other.loss,       tokens + other.tokens,
            clipped + other.clipped, dual_clipped + other.dual_clipped,
            drift + other.drift,     kl + other.kl};
  }
};

struct WithSlope {
  float value, slope;
};

__device__ __forceinline__ WithSlope kl_divergence(float gap, int estimator) {
  if (estimator == 1) return {gap, 1};
  if (estimator == 2) return {gap * gap / 2, gap};
  const float held = clamp(gap, -kMaxLogRatio, kMaxLogRatio), excess = expm1f(-held);
  return {excess + held, fabsf(gap) > kMaxLogRatio ? 0 : -excess};
}

__device__ __forceinline__ float mean_drift(const PolicyLoss& a, Index row) {
  float drift = 0, tokens = 0;
  for (Index step = threadIdx.x; step < a.length; step += blockDim.x) {
    const Index at = row * a.length + step;
    const float difference = a.logp[at] - a.old_logp[at];
    if (a.mask[at]) drift += difference, tokens += 1;
  }
  drift = block_reduce(drift, Sum{});
  return drift / fmaxf(block_reduce(tokens, Sum{}), 1);
}

__global__ void __launch_bounds__(kThreads) policy_loss_kernel(Index first_block, PolicyLoss a) {
  const Index row = first_block + blockIdx.x;
  const float row_drift = a.sequence_ratio ? mean_drift(a, row) : 0;
  Totals totals{};
  for (Index step = threadIdx.x; step < a.length; step += blockDim.x) {
    // Loaded whatever the mask says, so that no load waits for another.
    const Index at = row * a.length + step;
    const float logp = a.logp[at], old_logp = a.old_logp[at], ref_logp = a.ref_logp ? a.ref_logp[at] : 0;
    const float advantage = a.advantages(row, step), weight = a.weights(row, step);
    const bool acts = a.mask[at];

    const float drift = logp - old_logp, log_ratio = a.sequence_ratio ? row_drift : drift;
    const float ratio = expf(clamp(log_ratio, -kMaxLogRatio, kMaxLogRatio));
    const float plain = -advantage * ratio,
                bounded = -advantage * clamp(ratio, a.lowest_ratio, a.highest_ratio);
    const bool clipped = bounded > plain, dual_clipped = a.dual_clip && advantage < 0 && ratio > a.dual_clip;
    float loss = weight * (dual_clipped ? -advantage * a.dual_clip : clipped ? bounded : plain);
    float grad = clipped || dual_clipped || fabsf(log_ratio) > kMaxLogRatio ? 0 : weight * plain;

    const WithSlope kl = a.ref_logp ? kl_divergence(logp - ref_logp, a.kl_estimator) : WithSlope{};
    if (a.kl_coef) loss += a.kl_coef * kl.value, grad += a.kl_coef * kl.slope;
    a.grad[at] = acts ? grad : 0;
    if (acts) totals = totals + Totals{loss, 1, float(clipped), float(dual_clipped), -drift, kl.value};
  }
  totals = block_reduce(totals, Sum{});
  if (threadIdx.x != 0) return;
  a.loss[row] = totals.loss;
  float* const counts = a.counts + 5 * row;
  counts[0] = totals.tokens, counts[1] = totals.clipped, counts[2] = totals.dual_clipped;
  counts[3] = totals.drift, counts[4] = totals.kl;
}

}  // namespace

void policy_loss(Stream stream, const View& logp, const View& old_logp, const View& advantages,
                 const View& ref_logp, const View& weights, const View& mask, const View& loss,
                 const View& counts, const View& grad, double clip_low, double clip_high, double dual_clip,
                 double kl_coef, int kl_estimator, bool sequence_ratio) {
  const PolicyLoss args{logp.floats(),    old_logp.floats(), ref_logp.floats(),   advantages,
                        weights,          {mask, true},      loss.floats(),       counts.floats(),
                        grad.floats(),    logp.size[1],      float(1 - clip_low), float(1 + clip_high),
                        float(dual_clip), float(kl_coef),    kl_estimator,        sequence_ratio};
  launch("policy_loss", policy_loss_kernel, logp.size[0], threads_for(args.length / 2, kThreads), stream,
         args);
}

}  // namespace fastrl::gpu
