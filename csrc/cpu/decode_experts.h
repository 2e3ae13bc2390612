// A mixture of experts in the engine: routing, and one product for all the rows that chose an expert.
#pragma once

#include "cpu/activations.h"
#include "cpu/packed_linear.h"
#include "cpu/shared_experts.h"

namespace fastrl::FASTRL_ISA {

// The memory for one step, used by every layer.
class ExpertMixture {
 public:
  ExpertMixture(const Decoder& model, const Step& step, int threads);

  // Where `run` expects the results of the router, and of a shared expert's gate.
  Rows router_logits() const { return logits_; }
  Rows gate_logits() const { return logits_.from(0, count_); }

  // Inside with_team, for all of the step's rows. With a shared expert, `y` comes holding its result.
  // `record` is the layer's place in the step's routing.
  void run(const Layer& layer, Index record, Rows x, Rows y) const;

 private:
  std::int32_t* chosen(Index row, Index record) const;
  void sort(const Experts& experts, Index record) const;
  void multiply(const PackedLinear& linear, Rows x, Index pairs, Rows y, Index outputs) const;
  void keep(const Experts& experts, Index record) const;

  const Decoder& model_;
  const Step& step_;
  Index rows_, pairs_, count_, inner_;
  // Rows of the last four are pairs of a token and an expert, in order of the experts.
  Activations logits_, hidden_, gate_up_, gated_, words_;
  Scratch weights_, places_, ends_, groups_;
  SharedExperts shared_;
};

}  // namespace fastrl::FASTRL_ISA
