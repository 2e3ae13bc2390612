// The engine's products by a learner's own stacks of experts, which are read where they lie.
#pragma once

#include "cpu/activations.h"
#include "cpu/packed_linear.h"

namespace fastrl::FASTRL_ISA {

// An expert gets too few of a step's rows to fill the vector lanes, so its inputs lie along them instead.
class SharedExperts {
 public:
  SharedExperts(const Decoder& model, Index pairs, int threads);

  // Inside with_team: y = x * weight^T + (x * a^T) * b^T + bias, with a matrix for each group of rows.
  void project(const PackedLinear& linear, Groups groups, Rows x, Rows y) const;

 private:
  void multiply(const PackedLinear& linear, Groups groups, Rows x, Rows y) const;

  Activations low_;
  Scratch scratch_;
};

}  // namespace fastrl::FASTRL_ISA
