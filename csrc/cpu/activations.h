// The rows that the parts of an engine step hand to each other.
#pragma once

#include "cpu/decoder.h"
#include "cpu/scratch.h"
#include "cpu/tile.h"

namespace fastrl::FASTRL_ISA {

// A product may read up to three columns past the last, which must then be zeros.
FASTRL_INLINE void end_row(float* row, Index columns) { fill_zero(row + columns, 3 * 4); }

struct Activations : Rows {
  Scratch memory;

  // An odd number of cache lines a row, so that a tile's rows fall in different cache sets.
  static Index stride_for(Index columns) { return (ceil_div(columns + 3, 16) | 1) * 16; }

  Activations(Index rows, Index columns) : memory(columns ? rows * stride_for(columns) : 0) {
    data = memory[0];
    stride = stride_for(columns);
    for (Index row = 0; columns && row < rows; ++row) end_row((*this)[row], columns);
  }
};

inline void activate_row(const Activation& how, const float* gate_up, Index size, float* y) {
  for (Index i = 0; i < size; i += kLanes) {
    Vec gate, up;
    if (how.interleaved) {
      const Index left = 2 * (size - i);
      const Vec a = load(gate_up + 2 * i, left), b = load(gate_up + 2 * i + kLanes, left - kLanes);
      gate = shuffle<EverySecond<0>>(a, b, Lanes{}), up = shuffle<EverySecond<1>>(a, b, Lanes{});
    } else {
      gate = load(gate_up + i, size - i), up = load(gate_up + size + i, size - i);
    }
    if (how.limit) gate = min(splat(how.limit), gate), up = clamp(up, splat(-how.limit), splat(how.limit));
    store(y + i, gate * sigmoid(gate * (how.slope + how.cubic * gate * gate)) * (up + how.shift), size - i);
  }
  end_row(y, size);
}

}  // namespace fastrl::FASTRL_ISA
