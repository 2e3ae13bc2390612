// Log-probabilities from hidden states. Logits exist one cache-sized tile at a time, and again in backward.
#include "cpu/kernels.h"
#include "cpu/matmul.h"
#include "cpu/parallel.h"
#include "cpu/softmax.h"

namespace fastrl::FASTRL_ISA {
namespace {

constexpr Index kTileTokens = 2304, kTileClasses = 384;

// Every thread holds a tile and its own sum of the hidden states' gradient: with many, tiles are shorter.
Index tokens_within_budget(Index threads, Index width) {
  constexpr Index kBudget = 32 << 20, kFewest = 128;  // floats; tokens
  return max(kFewest, min(kTileTokens, kBudget / (threads * (kTileClasses + width))));
}

// Fills `logits` for some tokens (the rows of `hidden`) and the classes from `first`.
void compute_tile(In hidden, In weight, In bias, Index first, Index classes, Rows logits, float* scratch,
                  bool in_bfloat16) {
  float offsets[kTileClasses];
  if (bias) {
    with_elements(bias, [&](const auto* data) {
      for (Index i = 0; i < classes; ++i) offsets[i] = load_one(data + (first + i) * bias.stride[0]);
    });
  }
  serial_matmul(hidden, transposed(row_range(weight, first, classes)), {bias ? offsets : nullptr, 0}, logits,
                scratch, {in_bfloat16 && weight.dtype == DType::kBFloat16});
}

// Copies to `live` the hidden states of the next tokens from *next that are `wanted`, and notes which they
// are.
template <class Wanted>
Index gather(In hidden, Index most, Index* next, Wanted wanted, Index* tokens, Rows live) {
  Index count = 0;
  for (; *next < hidden.size[0] && count < most; ++*next)
    if (wanted(*next)) tokens[count++] = *next;
  with_elements(hidden, [&](const auto* data) {
    const Index width = hidden.size[1], stride = hidden.stride[1];
    for (Index i = 0; i < count; ++i) {
      const auto* row = data + tokens[i] * hidden.stride[0];
      for (Index j = 0; j < width && stride == 1; j += kLanes)
        store(live[i] + j, load(row + j, width - j), width - j);
      for (Index j = 0; j < width && stride != 1; ++j) live[i][j] = load_one(row + j * stride);
    }
  });
  return count;
}

// Each thread takes one run of classes. It alone writes their gradients, and sums are merged in a fixed
// order.
struct Split {
  Index vocab, tiles, most_tokens;
  int threads;

  Split(int threads, In hidden, In weight)
      : vocab(weight.size[0]),
        tiles(ceil_div(vocab, kTileClasses)),
        most_tokens(min(hidden.size[0], tokens_within_budget(min<Index>(threads, tiles), hidden.size[1]))),
        threads(min<Index>(threads, tiles)) {}

  template <class Body>
  void run(Body body) const {
    with_team(threads, [&](int) {
      share(threads, [&](Index part) {
        for (Index tile = tiles * part / threads; tile < tiles * (part + 1) / threads; ++tile)
          body(part, tile * kTileClasses, min(kTileClasses, vocab - tile * kTileClasses));
      });
    });
  }
};

}  // namespace

void linear_logprobs_forward(int threads, In hidden, In weight, In bias, In tokens, Out logp, Out entropy,
                             Out stats, float scale, float softcap, bool with_entropy) {
  const Tempering tempering{scale, softcap};
  const Split split(threads, hidden, weight);
  const Index width = hidden.size[1], *ids = tokens.as<Index>();
  const Scratch states(split.most_tokens * width), scratch(kMatmulScratch, split.threads),
      tiles(split.most_tokens * kTileClasses, split.threads),
      running(split.most_tokens * sizeof(RunningSoftmax) / 4, split.threads);
  const auto softmax = [&](Index part) { return reinterpret_cast<RunningSoftmax*>(running[part]); };
  fill_zero(logp.data, hidden.size[0] * 4);
  fill_zero(entropy.data, hidden.size[0] * 4);
  fill_zero(stats.data, hidden.size[0] * 8);

  Index rows[kTileTokens], next = 0;
  const auto scored = [&](Index row) { return ids[row] != kIgnoredToken; };
  while (const Index count = gather(hidden, split.most_tokens, &next, scored, rows, {states[0], width})) {
    for (Index part = 0; part < split.threads; ++part)
      for (Index i = 0; i < count; ++i) softmax(part)[i] = {};
    split.run([&](Index part, Index first, Index classes) {
      const Rows logits{tiles[part], kTileClasses};
      compute_tile(as_matrix({states[0], width}, count, width), weight, bias, first, classes, logits,
                   scratch[part], hidden.dtype == DType::kBFloat16);
      RunningSoftmax* sums = softmax(part);
      for (Index i = 0; i < count; ++i) {
        if (with_entropy) {
          sums[i].add<true>(logits[i], 1, classes, ids[rows[i]] - first, tempering);
        } else {
          sums[i].add<false>(logits[i], 1, classes, ids[rows[i]] - first, tempering);
        }
      }
    });
    for (Index i = 0; i < count; ++i) {
      for (Index part = 1; part < split.threads; ++part) softmax(0)[i].merge(softmax(part)[i], tempering);
      softmax(0)[i].write(tempering, with_entropy, logp.floats() + rows[i], entropy.floats() + rows[i],
                          stats.floats() + 2 * rows[i]);
    }
  }
}

void linear_logprobs_backward(int threads, In hidden, In weight, In bias, In tokens, In entropy, In stats,
                              In grad_logp, In grad_entropy, Out grad_hidden, Out grad_weight, Out grad_bias,
                              float scale, float softcap) {
  const Split split(threads, hidden, weight);
  const Index width = hidden.size[1];
  const Scratch states(split.most_tokens * width), scratch(kMatmulScratch, split.threads),
      tiles(split.most_tokens * kTileClasses, split.threads),
      partial(grad_hidden ? split.most_tokens * width : 0, split.threads);
  const auto gradient = [&](Index row) {
    return SoftmaxGradient(row, tokens, entropy, stats, grad_logp, grad_entropy);
  };
  if (grad_hidden) fill_zero(grad_hidden.data, hidden.size[0] * width * 4);
  if (grad_bias) fill_zero(grad_bias.data, split.vocab * 4);
  if (grad_weight) expect_to_fill(grad_weight.data, split.vocab * width * 4);

  Index rows[kTileTokens], next = 0;
  bool begun = false;
  const auto matters = [&](Index row) { return !gradient(row).is_zero(); };
  for (; const Index count = gather(hidden, split.most_tokens, &next, matters, rows, {states[0], width});
       begun = true) {
    const View live = as_matrix({states[0], width}, count, width);
    for (Index part = 0; part < split.threads && grad_hidden; ++part)
      fill_zero(partial[part], count * width * 4);
    split.run([&](Index part, Index first, Index classes) {
      const Rows tile{tiles[part], kTileClasses};
      compute_tile(live, weight, bias, first, classes, tile, scratch[part], hidden.dtype == DType::kBFloat16);
      for (Index i = 0; i < count; ++i) {
        gradient(rows[i]).write(tile[i], 1, first, classes, {scale, softcap}, tile[i]);
        for (Index j = 0; j < classes && grad_bias; ++j) grad_bias.floats()[first + j] += tile[i][j];
      }
      const View grad = as_matrix(tile, count, classes);
      if (grad_hidden) {
        const Rows sum{partial[part], width};
        serial_matmul(grad, row_range(weight, first, classes), sum, sum, scratch[part]);
      }
      if (grad_weight) {
        const Rows sum{grad_weight.floats() + first * width, width};
        serial_matmul(transposed(grad), live, begun ? sum : Rows{}, sum, scratch[part]);
      }
    });
    for_each_row(threads, grad_hidden ? count : 0, width, [&](Index i) {
      for (Index part = 0; part < split.threads; ++part) {
        const float* from = partial[part] + i * width;
        for (Index j = 0; j < width; ++j) grad_hidden.floats()[rows[i] * width + j] += from[j];
      }
    });
  }
  if (grad_weight && !begun) fill_zero(grad_weight.data, split.vocab * width * 4);
}

}  // namespace fastrl::FASTRL_ISA
