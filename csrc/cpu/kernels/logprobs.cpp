// Log-probabilities and entropy: each logit is read from memory once in each direction.
#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/softmax.h"

namespace fastrl::FASTRL_ISA {

static Index row_offset(In logits, Index row) {
  return row / logits.size[1] * logits.stride[0] + row % logits.size[1] * logits.stride[1];
}

void logprobs_forward(int threads, In logits, In tokens, Out logp, Out entropy, Out stats, float scale,
                      float softcap, bool with_entropy) {
  const Index rows = logits.size[0] * logits.size[1], vocab = logits.size[2];
  const Tempering tempering{scale, softcap};
  with_elements(logits, [&](const auto* data) {
    for_each_row(threads, rows, vocab, [&](Index row) {
      const Index token = tokens.as<Index>()[row];
      RunningSoftmax softmax;
      if (token == kIgnoredToken) {
        softmax = {1, 0, 0, 0};
      } else if (with_entropy) {
        softmax.add<true>(data + row_offset(logits, row), logits.stride[2], vocab, token, tempering);
      } else {
        softmax.add<false>(data + row_offset(logits, row), logits.stride[2], vocab, token, tempering);
      }
      softmax.write(tempering, with_entropy, logp.floats() + row, entropy.floats() + row,
                    stats.floats() + 2 * row);
    });
  });
}

void logprobs_backward(int threads, In logits, In tokens, In entropy, In stats, In grad_logp, In grad_entropy,
                       Out grad, float scale, float softcap) {
  const Index rows = logits.size[0] * logits.size[1], vocab = logits.size[2];
  with_elements(logits, [&](auto* data) {
    const auto out = static_cast<decltype(data)>(grad.data);
    expect_to_fill(out, rows * vocab * sizeof *out);
    for_each_row(threads, rows, vocab, [&](Index row) {
      const SoftmaxGradient gradient(row, tokens, entropy, stats, grad_logp, grad_entropy);
      if (gradient.is_zero()) return fill_zero(out + row * vocab, vocab * sizeof *out);
      gradient.write(data + row_offset(logits, row), logits.stride[2], 0, vocab, {scale, softcap},
                     out + row * vocab);
    });
  });
}

}  // namespace fastrl::FASTRL_ISA
