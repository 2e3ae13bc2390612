// Generalised advantage estimation as a scan of affine maps, a block to a row.
//
// All that a step needs from its future is carry = next value + lam * next advantage, and each step is an
// affine map of that. Maps compose in double: in float, the slope's error grows with the horizon.
#include "cuda/collectives.cuh"
#include "cuda/pack.cuh"

namespace fastrl::gpu {
namespace {

constexpr int kThreads = 512;
constexpr int kSteps = Pack<float>::kSize;  // of one thread in one sweep

struct Affine {
  double slope, offset;

  // A slope of 0 is the end of an episode, which not even NaN crosses.
  __device__ __forceinline__ double operator()(double x) const {
    return slope == 0 ? offset : slope * x + offset;
  }
};

struct Then {
  __device__ __forceinline__ Affine operator()(Affine first, Affine second) const {
    return {first.slope * second.slope, second(first.offset)};
  }
};

struct Gae {
  const float *rewards, *values;
  Flags mask, dones;
  const float* bootstrap;
  float *advantages, *returns;
  Index length;
  double gamma, lam;
};

__device__ __forceinline__ void load(const float* from, int count, float (&x)[kSteps]) {
  if (count == kSteps && is_aligned(from, 16)) return Pack<float>::load(from).unpack(x);
#pragma unroll
  for (int i = 0; i < kSteps; ++i) x[i] = i < count ? from[i] : 0;
}

__device__ __forceinline__ void store(float* to, int count, const float (&x)[kSteps]) {
  if (count == kSteps && is_aligned(to, 16)) return Pack<float>::of(x).store(to);
#pragma unroll
  for (int i = 0; i < kSteps; ++i)
    if (i < count) to[i] = x[i];
}

__global__ void __launch_bounds__(kThreads, 2) gae_kernel(Index first_block, Gae a) {
  const Index row = first_block + blockIdx.x;
  double sweep_carry = a.bootstrap ? a.bootstrap[row] : 0;
  // Sweeps start at the end of the row, and thread 0 has the latest steps of each.
  for (Index end = ceil_div<Index>(a.length, kSteps) * kSteps; end > 0; end -= blockDim.x * kSteps) {
    const Index step = end - (threadIdx.x + 1) * kSteps, at = row * a.length + step;
    const int count = step < 0 ? 0 : step + kSteps <= a.length ? kSteps : static_cast<int>(a.length - step);
    float rewards[kSteps], values[kSteps] = {};
    bool acts[kSteps], ends[kSteps];
    load(a.rewards + at, count, rewards);
    if (a.values) load(a.values + at, count, values);
#pragma unroll
    for (int i = 0; i < kSteps; ++i)
      acts[i] = i < count && a.mask[at + i], ends[i] = i < count && a.dones[at + i];

    Affine own{1, 0};
#pragma unroll
    for (int i = kSteps - 1; i >= 0; --i) {
      const double reward = rewards[i], value = values[i];
      if (acts[i]) own = Then{}(own, {ends[i] ? 0 : a.gamma * a.lam, value + a.lam * (reward - value)});
    }
    const Scan<Affine> scan = block_scan(own, Affine{1, 0}, Then{});
    double carry = scan.before(sweep_carry);
    sweep_carry = scan.total(sweep_carry);

    float advantages[kSteps] = {}, returns[kSteps] = {};
#pragma unroll
    for (int i = kSteps - 1; i >= 0; --i) {
      if (!acts[i]) continue;
      const double target = rewards[i] + (ends[i] ? 0 : a.gamma * carry), advantage = target - values[i];
      advantages[i] = static_cast<float>(advantage), returns[i] = static_cast<float>(advantage + values[i]);
      carry = values[i] + a.lam * advantage;
    }
    store(a.advantages + at, count, advantages);
    store(a.returns + at, count, returns);
  }
}

}  // namespace

void gae(Stream stream, const View& rewards, const View& values, const View& mask, const View& dones,
         const View& bootstrap, const View& advantages, const View& returns, double gamma, double lam) {
  const Index length = rewards.size[1];
  const Gae args{rewards.floats(),    values.floats(),  {mask, true}, {dones, false}, bootstrap.floats(),
                 advantages.floats(), returns.floats(), length,       gamma,          lam};
  launch("gae", gae_kernel, rewards.size[0], threads_for(ceil_div<Index>(length, kSteps), kThreads), stream,
         args);
}

}  // namespace fastrl::gpu
