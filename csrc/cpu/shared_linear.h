// The engine's linear layers on a learner's own matrices, which are read where they lie.
#pragma once

#include "cpu/activations.h"
#include "cpu/kernels.h"

namespace fastrl::FASTRL_ISA {

// The matrix is the side that a tile reads one number at a time, so it needs no packing. The few rows of a
// step lie along the vector lanes instead.
class SharedLinear {
 public:
  SharedLinear(const Decoder& model, Index rows, int threads);

  // Inside with_team: y = x * weight^T + (x * a^T) * b^T + bias.
  void project(const PackedLinear& linear, Rows x, Index rows, Rows y) const;
  // Copies out one row of the weight: an embedding.
  static void read_row(const PackedLinear& linear, Index index, float* row);

 private:
  void multiply(const PackedLinear& linear, Rows x, Index rows, Rows y) const;

  bool in_bfloat16_;
  Activations low_;
  Scratch scratch_, sums_;
};

}  // namespace fastrl::FASTRL_ISA
