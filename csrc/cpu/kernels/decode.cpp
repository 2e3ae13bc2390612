// One engine step, from token ids to sampled token ids. Prompt tokens and new tokens are rows alike.
#include "cpu/activations.h"
#include "cpu/decode_delta_net.h"
#include "cpu/decode_experts.h"
#include "cpu/layers.h"
#include "cpu/narrow.h"
#include "cpu/packed_linear.h"
#include "cpu/paged_attention.h"
#include "cpu/parallel.h"
#include "cpu/shared_linear.h"

namespace fastrl::FASTRL_ISA {
namespace {

// All but its constructor runs inside with_team.
class Pass {
 public:
  Pass(const Decoder& model, const Step& step, int threads)
      : model_(model),
        step_(step),
        rows_(step.tokens.size[0]),
        draws_(step.draw_rows.size[0]),
        most_(max(rows_, draws_)),
        hidden_(model.hidden),
        width_(model.layers.largest([](const Layer& layer) { return layer.mixed_width; })),
        inner_(model.layers.largest([](const Layer& layer) { return layer.inner; })),
        x_(rows_, hidden_),
        normed_(most_, hidden_),
        branch_(most_, hidden_),
        qkv_(rows_, model.layers.largest([](const Layer& layer) { return layer.qkv_width; })),
        convolved_(rows_, model.layers.largest(
                              [](const Layer& layer) { return convolved_channels(layer.delta_net); })),
        mixed_(rows_, width_),
        gate_up_(most_, 2 * inner_),
        gated_(most_, inner_),
        drawn_x_(draws_, hidden_),
        drawn_mixed_(draws_, width_),
        words_(most_, narrowed_words(max(hidden_, max(inner_, width_)))),
        shared_(model, most_, threads),
        attention_(model, step, threads),
        experts_(model, step, threads) {}

  void run(int thread, Rows logits) const {
    share(rows_, [&](Index row) {
      const Index token = step_.tokens.as<std::int32_t>()[row];
      if (model_.embedding.weight) {
        SharedLinear::read_row(model_.embedding, token, x_[row]);
      } else {
        unpack_row(model_.embedding, token, hidden_, x_[row]);
      }
      if (model_.embedding_scale != 1) scale_row(x_[row], model_.embedding_scale);
    });
    // Once the last mixer has filled the cache, only the rows that are drawn from need go on. With experts
    // they all do, since their routing is recorded, and so do those that are kept.
    const Layer* last = model_.layers.data + model_.layers.count - 1;
    const bool drawn_only = !last->experts.count && !step_.slots;
    Index record = 0;
    for (const Layer* layer = model_.layers.data; layer <= last; ++layer) {
      mix(thread, *layer);
      if (layer < last || !drawn_only) finish_layer(*layer, record, mixed_, x_, rows_);
      record += layer->experts.count > 0;
    }
    share(draws_, [&](Index draw) {
      const Index row = step_.draw_rows.as<std::int32_t>()[draw];
      __builtin_memcpy(drawn_x_[draw], x_[row], hidden_ * 4);
      __builtin_memcpy(drawn_mixed_[draw], mixed_[row], (last->mixed_width + 3) * 4);
    });
    if (drawn_only) finish_layer(*last, record, drawn_mixed_, drawn_x_, draws_);
    write_logits(logits);
  }

 private:
  // Only packed matrices can `add`.
  void multiply(const PackedLinear& linear, Rows x, Index count, Rows y, Index outputs, bool add) const {
    if (!linear.weight) return project(linear, x, words_, count, y, outputs, add);
    shared_.project(linear, x, count, y);
    keep(linear.kept, y);
  }

  void keep(Out kept, Rows results) const {
    if (!kept || !step_.slots) return;
    with_elements(kept, [&](auto* data) {
      share(rows_, [&](Index row) {
        const Index slot = step_.slots.as<std::int32_t>()[row], size = kept.size[1];
        for (Index i = 0; slot >= 0 && i < size; i += kLanes)
          store(data + slot * kept.stride[0] + i, load(results[row] + i, size - i), size - i);
      });
    });
  }

  void scale_row(float* row, float scale) const {
    for (Index i = 0; i < hidden_; i += kLanes)
      store(row + i, load(row + i, hidden_ - i) * scale, hidden_ - i);
  }

  void normalise(In weight, Rows from, Index count) const {
    share(count,
          [&](Index row) { rms_norm_row(from[row], weight.floats(), hidden_, model_.eps, normed_[row]); });
  }

  void mix(int thread, const Layer& layer) const {
    normalise(layer.attention_norm, x_, rows_);
    multiply(layer.qkv, normed_, rows_, qkv_, layer.qkv_width, false);
    if (layer.attention.heads) {
      share(rows_, [&](Index row) { attention_.append(layer.attention, row, qkv_[row]); });
      attention_.attend(thread, layer.attention, qkv_, mixed_);
      keep(layer.attention.attended, mixed_);
    } else {
      run_delta_net(layer.delta_net, step_, model_.eps, qkv_, convolved_, mixed_);
    }
    if (layer.mixed_width < width_) share(rows_, [&](Index row) { end_row(mixed_[row], layer.mixed_width); });
  }

  void finish_layer(const Layer& layer, Index record, Rows mixed, Rows stream, Index count) const {
    add_product(layer.output, mixed, layer.attention_out_norm, stream, count);
    normalise(layer.mlp_norm, stream, count);
    if (layer.inner) {
      multiply(layer.gate_up, normed_, count, gate_up_, 2 * layer.inner, false);
      share(count,
            [&](Index row) { activate_row(layer.activation, gate_up_[row], layer.inner, gated_[row]); });
    }
    if (!layer.experts.count) return add_product(layer.down, gated_, layer.mlp_out_norm, stream, count);
    if (layer.inner) {
      multiply(layer.down, gated_, count, branch_, hidden_, false);
      multiply(layer.experts.shared_gate, normed_, count, experts_.gate_logits(), 1, false);
    }
    multiply(layer.experts.router, normed_, count, experts_.router_logits(), layer.experts.count, false);
    experts_.run(layer, record, normed_, branch_);
    keep(layer.experts.mixture, branch_);
    add_branch(layer.mlp_out_norm, stream, count);
  }

  void add_product(const PackedLinear& linear, Rows x, In norm, Rows stream, Index count) const {
    const bool direct = !norm && model_.residual_scale == 1 && !linear.weight;
    multiply(linear, x, count, direct ? stream : branch_.from(0, 0), hidden_, direct);
    if (!direct) add_branch(norm, stream, count);
  }

  void add_branch(In norm, Rows stream, Index count) const {
    share(count, [&](Index row) {
      float *from = branch_[row], *to = stream[row];
      if (norm) rms_norm_row(from, norm.floats(), hidden_, model_.eps, from);
      for (Index i = 0, left = hidden_; left > 0; i += kLanes, left -= kLanes)
        store(to + i, load(to + i, left) + model_.residual_scale * load(from + i, left), left);
    });
  }

  void write_logits(Rows logits) const {
    const Index vocab = model_.vocab;
    const float cap = model_.logit_cap;
    share(draws_, [&](Index row) {
      rms_norm_row(drawn_x_[row], model_.final_norm.floats(), hidden_, model_.eps, normed_[row]);
      if (model_.logit_scale != 1) scale_row(normed_[row], model_.logit_scale);
    });
    multiply(model_.head, normed_, draws_, logits, vocab, false);
    if (!cap) return;
    share(draws_, [&](Index row) {
      for (Index i = 0; i < vocab; i += kLanes)
        store(logits[row] + i, cap * tanh(load(logits[row] + i, vocab - i) / cap), vocab - i);
    });
  }

  const Decoder& model_;
  const Step& step_;
  Index rows_, draws_, most_, hidden_, width_, inner_;
  Activations x_, normed_, branch_, qkv_, convolved_, mixed_, gate_up_, gated_, drawn_x_, drawn_mixed_,
      words_;
  SharedLinear shared_;
  PagedAttention attention_;
  ExpertMixture experts_;
};

}  // namespace

void decode(int threads, const Decoder& model, const Step& step, Out logits, Out tokens, Out logp) {
  const Pass pass(model, step, threads);
  with_team(threads, [&](int thread) { pass.run(thread, {logits.floats(), logits.stride[0]}); });
  sample(threads, logits, step.settings, step.seeds, step.counters, tokens, logp);
}

}  // namespace fastrl::FASTRL_ISA
