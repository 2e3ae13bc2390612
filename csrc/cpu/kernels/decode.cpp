// One engine step, from token ids to sampled token ids. Prompt tokens and new tokens are rows alike.
#include "cpu/layers.h"
#include "cpu/narrow.h"
#include "cpu/packed_linear.h"
#include "cpu/paged_attention.h"
#include "cpu/parallel.h"

namespace fastrl::FASTRL_ISA {
namespace {

// Rows with zeros after the last column, for packed words that reach past it.
struct Activations : Rows {
  Scratch memory;

  // An odd number of cache lines a row, so that a tile's rows fall in different cache sets.
  static Index stride_for(Index columns) { return (ceil_div(columns + 3, 16) | 1) * 16; }

  Activations(Index rows, Index columns) : memory(rows * stride_for(columns)) {
    data = memory[0];
    stride = stride_for(columns);
    for (Index row = 0; row < rows; ++row) fill_zero((*this)[row] + columns, 3 * 4);
  }
};

}  // namespace

void decode(int threads, const Decoder& model, const Step& step, Out logits, Out tokens, Out logp) {
  const Index rows = step.tokens.size[0], draws = step.draw_rows.size[0], layers = model.windows.size[0];
  const Index hidden = model.hidden, inner = model.intermediate;
  const Index qkv_size = (model.heads + 2 * model.kv_heads) * model.head_size;
  const Activations x(rows, hidden), normed(max(rows, draws), hidden), qkv(rows, qkv_size),
      attended(rows, model.heads * model.head_size), gate_up(rows, 2 * inner), gated(rows, inner);
  const Activations words(max(rows, draws),
                          narrowed_words(max(hidden, max(inner, model.heads * model.head_size))));
  const PagedAttention attention(model, step, threads);

  with_team(threads, [&](int thread) {
    const auto normalise = [&](In weights, Index layer) {
      share(rows, [&](Index row) {
        rms_norm_row(x[row], weights.floats() + layer * hidden, hidden, model.eps, normed[row]);
      });
    };
    share(rows, [&](Index row) {
      unpack_row(model.embedding, step.tokens.as<std::int32_t>()[row], hidden, x[row]);
    });
    for (Index layer = 0; layer < layers; ++layer) {
      normalise(model.attention_norm, layer);
      project(model.qkv, layer, normed, words, rows, qkv, qkv_size, false);
      share(rows, [&](Index row) { attention.append(layer, row, qkv[row]); });
      attention.attend(thread, layer, qkv, attended);
      project(model.output, layer, attended, words, rows, x, hidden, true);

      normalise(model.mlp_norm, layer);
      project(model.gate_up, layer, normed, words, rows, gate_up, 2 * inner, false);
      share(rows, [&](Index row) { swiglu_row(gate_up[row], inner, gated[row]); });
      project(model.down, layer, gated, words, rows, x, hidden, true);
    }
    share(draws, [&](Index draw) {
      rms_norm_row(x[step.draw_rows.as<std::int32_t>()[draw]], model.final_norm.floats(), hidden, model.eps,
                   normed[draw]);
    });
    project(model.head, 0, normed, words, draws, {logits.floats(), logits.stride[0]}, model.vocab, false);
  });
  sample(threads, logits, step.settings, step.seeds, step.counters, tokens, logp);
}

}  // namespace fastrl::FASTRL_ISA
