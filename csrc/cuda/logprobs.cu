// Log-probabilities and entropy. Forward, a block reads a row once; backward is elementwise.
#include "cuda/logits.cuh"

namespace fastrl::gpu {
namespace {

constexpr int kForwardThreads = 512;
constexpr int kBackwardThreads = 256;

struct Tempering {
  float scale;
  float cap, inverse_cap;  // in the units of the logits; 0 for no cap

  Tempering(double scale, double softcap)
      : scale(scale), cap(softcap / scale), inverse_cap(softcap ? scale / softcap : 0) {}

  // Never fused with the subtraction of the maximum, which must cancel exactly.
  __device__ __forceinline__ float capped(float x) const { return __fmul_rn(cap, tanhf(x * inverse_cap)); }
};

template <class T>
struct Forward {
  Logits<T> logits;
  const Index* tokens;
  float *logp, *entropy, *stats;
  Tempering tempering;
  bool with_entropy;
};

// The entropy is always summed: it adds two instructions an element to a loop that waits on memory.
template <class T>
__global__ void __launch_bounds__(kForwardThreads, 2)
    logprobs_forward_kernel(Index first_block, Forward<T> a) {
  const Index index = first_block + blockIdx.x, token = a.tokens[index];
  if (token == kIgnoredToken) {
    if (threadIdx.x == 0) a.logp[index] = a.entropy[index] = a.stats[2 * index] = a.stats[2 * index + 1] = 0;
    return;
  }
  const Row<T> row = a.logits[index];
  const Tempering tempering = a.tempering;
  float chosen = row.holds(token) ? row[token] : NAN;

  Softmax softmax{tempering.scale * kLog2E};
  if (tempering.cap) {
    chosen = tempering.capped(chosen);
    row.for_packs([&](int column, auto& x) {
#pragma unroll
      for (int i = 0; i < Row<T>::kPack; ++i)
        x[i] = row.holds(column + i) ? tempering.capped(x[i]) : -INFINITY;
      softmax.add(x);
    });
  } else {
    row.for_packs([&](int, auto& x) { softmax.add(x); });
  }
  softmax.merge_block();

  if (threadIdx.x != 0) return;
  a.logp[index] = (chosen - softmax.max) * tempering.scale - softmax.log_sum();
  a.entropy[index] = a.with_entropy ? softmax.entropy() : 0;
  a.stats[2 * index] = softmax.max;
  a.stats[2 * index + 1] = softmax.log_sum();
}

template <class T, class Grad>
struct Backward {
  Logits<T> logits;
  const Index* tokens;
  const float *entropy, *stats, *grad_logp, *grad_entropy;
  Grad* grad;
  Tempering tempering;
  Index first_token, vocab;
  int blocks_per_row;
};

// A thread writes only the elements that it has read, so `grad` may be the logits.
template <class T, class Grad>
__global__ void __launch_bounds__(kBackwardThreads, 4)
    logprobs_backward_kernel(Index first_block, Backward<T, Grad> a) {
  constexpr int kPack = Row<T>::kPack;
  const Index block = first_block + blockIdx.x, index = block / a.blocks_per_row, token = a.tokens[index];
  Row<T> row = a.logits[index];
  Grad* const grad = a.grad + index * row.size;
  row.align_with(grad);
  const int share = blockDim.x * kLoadsInFlight, start = static_cast<int>(block % a.blocks_per_row) * share;
  const int first = start + threadIdx.x, end = min(start + share, row.packs());

  const auto store = [&](int column, const float (&x)[kPack]) {
    if (row.holds_pack(column)) return Pack<Grad, kPack>::of(x).store(grad + column);
#pragma unroll
    for (int i = 0; i < kPack; ++i)
      if (row.holds(column + i)) grad[column + i] = narrow<Grad>(x[i]);
  };

  const Tempering tempering = a.tempering;
  const float max = a.stats[2 * index], log_sum = a.stats[2 * index + 1];
  const float of_logp = token >= 0 && token < a.vocab ? a.grad_logp[index] * tempering.scale : 0;
  const float of_entropy = a.grad_entropy ? a.grad_entropy[index] * tempering.scale : 0;
  if (token == kIgnoredToken || (of_logp == 0 && of_entropy == 0) || log_sum != log_sum) {
    for (int pack = first; pack < end; pack += blockDim.x) store(row.column(pack), {});
    return;
  }

  // grad = of_logp * (is the token - p) - of_entropy * p * (log p + entropy), with p = 2^d.
  const float offset = -of_logp - (a.grad_entropy ? of_entropy * a.entropy[index] : 0);
  const float slope = -of_entropy * kLn2, sharpness = tempering.scale * kLog2E, log2_sum = log_sum * kLog2E;
  const int chosen = row.holds(token - a.first_token) ? static_cast<int>(token - a.first_token) : -kPack;
  const auto gradient = [&](int column, float x) {
    const float d = fmaxf((x - max) * sharpness - log2_sum, kLowestExponent);
    return fast_exp2(d) * (offset + slope * d) + (column == chosen ? of_logp : 0);
  };
  row.for_packs(first, end, blockDim.x, [&](int column, auto& x) {
    if (tempering.cap) {
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        const float squashed = tanhf(x[i] * tempering.inverse_cap);
        x[i] = gradient(column + i, __fmul_rn(tempering.cap, squashed)) * (1 - squashed * squashed);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kPack; ++i) x[i] = gradient(column + i, x[i]);
    }
    store(column, x);
  });
}

}  // namespace

void logprobs_forward(Stream stream, const View& logits, const View& tokens, const View& logp,
                      const View& entropy, const View& stats, double scale, double softcap,
                      bool with_entropy) {
  with_float_type(logits.dtype, [&](auto element) {
    using T = decltype(element);
    const Forward<T> args{{logits, 3},    tokens.as<Index>(), logp.floats(), entropy.floats(),
                          stats.floats(), {scale, softcap},   with_entropy};
    launch("logprobs_forward", logprobs_forward_kernel<T>, logits.size[0] * logits.size[1],
           args.logits.threads(kForwardThreads), stream, args);
  });
}

void logprobs_backward(Stream stream, const View& logits, const View& tokens, const View& entropy,
                       const View& stats, const View& grad_logp, const View& grad_entropy, const View& grad,
                       double scale, double softcap, Index first_token, Index vocab) {
  const auto run = [&](auto element, auto grad_element) {
    using T = decltype(element);
    using Grad = decltype(grad_element);
    const Logits<T> rows(logits, 3);
    const int threads = rows.threads(kBackwardThreads), pack = Row<T>::kPack;
    const int blocks_per_row = ceil_div(rows.vocab + pack - 1, threads * kLoadsInFlight * pack);
    const Backward<T, Grad> args{rows,
                                 tokens.as<Index>(),
                                 entropy.floats(),
                                 stats.floats(),
                                 grad_logp.floats(),
                                 grad_entropy.floats(),
                                 grad.as<Grad>(),
                                 {scale, softcap},
                                 first_token,
                                 vocab,
                                 blocks_per_row};
    launch("logprobs_backward", logprobs_backward_kernel<T, Grad>,
           logits.size[0] * logits.size[1] * blocks_per_row, threads, stream, args);
  };
  with_float_type(grad.dtype, [&](auto grad_element) {
    if (logits.dtype == grad.dtype) return run(grad_element, grad_element);
    if (logits.dtype == DType::kFloat32) return run(float{}, grad_element);
    throw std::invalid_argument("the gradient of 16-bit logits must have their dtype");
  });
}

}  // namespace fastrl::gpu
