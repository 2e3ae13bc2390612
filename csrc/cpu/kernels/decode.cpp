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
  const Index most = max(rows, draws), width = model.heads * model.head_size;
  const Activations x(rows, hidden), normed(most, hidden), qkv(rows, qkv_size), attended(rows, width),
      gate_up(most, 2 * inner), gated(most, inner), drawn_x(draws, hidden), drawn_attended(draws, width);
  const Activations words(most, narrowed_words(max(hidden, max(inner, width))));
  const PagedAttention attention(model, step, threads);

  with_team(threads, [&](int thread) {
    const auto normalise = [&](In weights, Index layer, Rows from, Index count) {
      share(count, [&](Index row) {
        rms_norm_row(from[row], weights.floats() + layer * hidden, hidden, model.eps, normed[row]);
      });
    };
    const auto finish_layer = [&](Index layer, Rows heads, Rows stream, Index count) {
      project(model.output, layer, heads, words, count, stream, hidden, true);
      normalise(model.mlp_norm, layer, stream, count);
      project(model.gate_up, layer, normed, words, count, gate_up, 2 * inner, false);
      share(count, [&](Index row) { swiglu_row(gate_up[row], inner, gated[row]); });
      project(model.down, layer, gated, words, count, stream, hidden, true);
    };
    share(rows, [&](Index row) {
      unpack_row(model.embedding, step.tokens.as<std::int32_t>()[row], hidden, x[row]);
    });
    for (Index layer = 0; layer < layers; ++layer) {
      normalise(model.attention_norm, layer, x, rows);
      project(model.qkv, layer, normed, words, rows, qkv, qkv_size, false);
      share(rows, [&](Index row) { attention.append(layer, row, qkv[row]); });
      attention.attend(thread, layer, qkv, attended);
      if (layer + 1 < layers) finish_layer(layer, attended, x, rows);
    }
    // Every key and value is now in the cache, so only the rows that are drawn from go on.
    share(draws, [&](Index draw) {
      const Index row = step.draw_rows.as<std::int32_t>()[draw];
      __builtin_memcpy(drawn_x[draw], x[row], hidden * 4);
      __builtin_memcpy(drawn_attended[draw], attended[row], width * 4);
    });
    finish_layer(layers - 1, drawn_attended, drawn_x, draws);
    normalise(model.final_norm, 0, drawn_x, draws);
    project(model.head, 0, normed, words, draws, {logits.floats(), logits.stride[0]}, model.vocab, false);
  });
  sample(threads, logits, step.settings, step.seeds, step.counters, tokens, logp);
}

}  // namespace fastrl::FASTRL_ISA
