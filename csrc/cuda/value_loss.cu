// The clipped value loss, its gradient and its metrics in one pass, a block to a row.
#include "cuda/collectives.cuh"
#include "cuda/pack.cuh"

namespace fastrl::gpu {
namespace {

constexpr int kThreads = 1024;

struct ValueLoss {
  const float *values, *old_values, *returns;
  Flags mask;
  float *loss, *counts, *grad;
  Index length;
  float clip;
};

struct Totals {
  float loss, tokens, clipped;

  __device__ __forceinline__ Totals operator+(Totals other) const {
    return {loss + other.loss, tokens + other.tokens, clipped + other.clipped};
  }
};

__global__ void __launch_bounds__(kThreads) value_loss_kernel(Index first_block, ValueLoss a) {
  const Index row = first_block + blockIdx.x;
  Totals totals{};
  for (Index step = threadIdx.x; step < a.length; step += blockDim.x) {
    const Index at = row * a.length + step;
    const float value = a.values[at], old_value = a.old_values[at], target = a.returns[at];
    const bool acts = a.mask[at];
    const float plain = value - target,
                bounded = clamp(value, old_value - a.clip, old_value + a.clip) - target;
    const bool clipped = fabsf(bounded) > fabsf(plain);
    const float error = clipped ? bounded : plain;
    a.grad[at] = acts && !clipped ? plain : 0;
    if (acts) totals = totals + Totals{error * error / 2, 1, float(clipped)};
  }
  totals = block_reduce(totals, Sum{});
  if (threadIdx.x != 0) return;
  a.loss[row] = totals.loss;
  a.counts[2 * row] = totals.tokens, a.counts[2 * row + 1] = totals.clipped;
}

}  // namespace

void value_loss(Stream stream, const View& values, const View& old_values, const View& returns,
                const View& mask, const View& loss, const View& counts, const View& grad, double clip) {
  const ValueLoss args{values.floats(), old_values.floats(), returns.floats(), {mask, true}, loss.floats(),
                       counts.floats(), grad.floats(),       values.size[1],   float(clip)};
  launch("value_loss", value_loss_kernel, values.size[0], threads_for(args.length / 2, kThreads), stream,
         args);
}

}  // namespace fastrl::gpu
