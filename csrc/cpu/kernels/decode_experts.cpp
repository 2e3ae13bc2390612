#include "cpu/decode_experts.h"

#include "cpu/narrow.h"
#include "cpu/parallel.h"

namespace fastrl::FASTRL_ISA {
namespace {

std::int32_t* integers(const Scratch& memory) { return reinterpret_cast<std::int32_t*>(memory[0]); }

// The likeliest experts, first to last, and their weights. It overwrites the logits.
void route(const Experts& experts, float* logits, std::int32_t* chosen, float* weights) {
  const Index count = experts.count;
  Vec zero_if_finite = {};  // a broken logit must spoil the weights, and not just lose
  for (Index i = 0; i < count; i += kLanes) zero_if_finite += load(logits + i, count - i) * 0.0f;
  float first = 0, total = sum_lanes(zero_if_finite);
  for (Index rank = 0; rank < experts.top_k; ++rank) {
    Vec best = splat(-kInfinity);
    Ints where = {};
    for (Index i = 0; i < count; i += kLanes) {
      const Vec logit = load(logits + i, count - i, -kInfinity);
      where = logit > best ? lane_index() + int(i) : where;
      best = max(logit, best);
    }
    const float top = max_lanes(best);
    const Vec index = __builtin_convertvector(where, Vec);
    chosen[rank] = -max_lanes(best == top ? -index : splat(-kInfinity));  // the lowest of equals
    if (rank == 0) first = top;
    total += weights[rank] = exp(splat(logits[chosen[rank]] - first))[0];
    logits[chosen[rank]] = -kInfinity;
  }
  Vec others = {};
  for (Index i = 0; !experts.renormalized && i < count; i += kLanes)
    others += exp(load(logits + i, count - i, -kInfinity) - first);
  total += sum_lanes(others);
  for (Index rank = 0; rank < experts.top_k; ++rank) weights[rank] /= total;
}

}  // namespace

ExpertMixture::ExpertMixture(const Decoder& model, const Step& step, int threads)
    : model_(model),
      step_(step),
      rows_(step.routing.size[0]),
      pairs_(rows_ * step.routing.size[2]),
      count_(model.layers.largest([](const Layer& layer) { return layer.experts.count; })),
      inner_(model.layers.largest([](const Layer& layer) { return layer.experts.inner; })),
      logits_(rows_, count_ + 1),
      hidden_(pairs_, model.hidden),
      gate_up_(pairs_, 2 * inner_),
      gated_(pairs_, inner_),
      words_(pairs_, narrowed_words(max(model.hidden, inner_))),
      weights_(pairs_),
      places_(pairs_),
      ends_(count_ + 1),
      groups_((count_ + pairs_ / kGroupRows) * sizeof(Group) / 4),
      shared_(model, pairs_, threads) {}

std::int32_t* ExpertMixture::chosen(Index row, Index record) const {
  const View& routing = step_.routing;
  return routing.as<std::int32_t>() + row * routing.stride[0] + record * routing.stride[1];
}

// Gives each pair its place, and cuts each expert's pairs into groups. The last of `ends_` counts those.
void ExpertMixture::sort(const Experts& experts, Index record) const {
  std::int32_t *ends = integers(ends_), *places = integers(places_), &made = ends[count_];
  Group* groups = reinterpret_cast<Group*>(groups_[0]);
  fill_zero(ends, (count_ + 1) * 4);
  for (Index row = 0; row < rows_; ++row)
    for (Index rank = 0; rank < experts.top_k; ++rank) ++ends[chosen(row, record)[rank]];
  for (Index expert = 0, first = 0; expert < experts.count; ++expert) {
    const Index pairs = ends[expert], blocks = ceil_div(pairs, kGroupRows);
    for (Index block = 0; block < blocks; ++block) groups[made++] = block_of(expert, first, pairs, block);
    ends[expert] = first;
    first += pairs;
  }
  for (Index row = 0; row < rows_; ++row)
    for (Index rank = 0; rank < experts.top_k; ++rank) *places++ = ends[chosen(row, record)[rank]]++;
}

void ExpertMixture::multiply(const PackedLinear& linear, Rows x, Index pairs, Rows y, Index outputs) const {
  const Groups groups{reinterpret_cast<Group*>(groups_[0]), integers(ends_)[count_]};
  if (linear.weight) return shared_.project(linear, groups, x, y);
  project_groups(linear, groups, x, words_, pairs, y, outputs);
}

// A token's slot takes its choices, and in their order each chosen expert's gates and partners.
void ExpertMixture::keep(const Experts& experts, Index record) const {
  const View& kept = experts.experts_gate_up.kept;
  const Index top_k = experts.top_k, size = 2 * experts.inner;
  with_elements(kept, [&](auto* data) {
    share(rows_ * top_k, [&](Index pair) {
      const Index slot = step_.slots.as<std::int32_t>()[pair / top_k], rank = pair % top_k;
      if (slot < 0) return;
      experts.chosen.as<std::int32_t>()[slot * experts.chosen.stride[0] + rank] =
          chosen(pair / top_k, record)[rank];
      const float* from = gate_up_[integers(places_)[pair]];
      for (Index i = 0; i < size; i += kLanes)
        store(data + slot * kept.stride[0] + rank * size + i, load(from + i, size - i), size - i);
    });
  });
}

void ExpertMixture::run(const Layer& layer, Index record, Rows x, Rows y) const {
  const Experts& experts = layer.experts;
  const Index hidden = model_.hidden, top_k = experts.top_k, pairs = rows_ * top_k;
  const std::int32_t* places = integers(places_);
  share(rows_,
        [&](Index row) { route(experts, logits_[row], chosen(row, record), weights_[0] + row * top_k); });
  share(1, [&](Index) { sort(experts, record); });
  share(pairs, [&](Index pair) { __builtin_memcpy(hidden_[places[pair]], x[pair / top_k], hidden * 4); });

  multiply(experts.experts_gate_up, hidden_, pairs, gate_up_, 2 * experts.inner);
  if (step_.slots && experts.chosen) keep(experts, record);
  share(pairs,
        [&](Index pair) { activate_row(layer.activation, gate_up_[pair], experts.inner, gated_[pair]); });
  multiply(experts.experts_down, gated_, pairs, hidden_, hidden);

  share(rows_, [&](Index row) {
    const Vec gate = layer.inner ? sigmoid(splat(logits_[row][count_])) : Vec{};
    for (Index i = 0; i < hidden; i += kLanes) {
      Vec sum = layer.inner ? gate * load(y[row] + i, hidden - i) : Vec{};
      for (Index pair = row * top_k; pair < (row + 1) * top_k; ++pair)
        sum += weights_[0][pair] * load(hidden_[places[pair]] + i, hidden - i);
      store(y[row] + i, sum, hidden - i);
    }
  });
}

}  // namespace fastrl::FASTRL_ISA
