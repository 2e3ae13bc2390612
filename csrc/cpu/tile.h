// The register tile at the heart of every matrix product, and the serial products built on it.
//
// An element of the result is summed in order of depth whatever the tile's shape, so a row's result does not
// depend on the rows beside it.
#pragma once

#include "cpu/memory.h"

namespace fastrl::FASTRL_ISA {

// Three vectors of B and a broadcast of A leave 24 (or 12) registers for sums.
constexpr int kTileVectors = 3, kTileRows = kRegisters / 4;
constexpr int kPanelWidth = kTileVectors * kLanes;

// The side of a product that is read one number at a time, so any strides do.
struct Strided {
  const float* data;
  Index row_stride, depth_stride;

  FASTRL_INLINE Strided from(Index row, Index depth) const {
    return {data + row * row_stride + depth * depth_stride, row_stride, depth_stride};
  }
};

struct Rows {
  float* data;  // may be null where rows are optional
  Index stride;

  FASTRL_INLINE float* operator[](Index row) const { return data + row * stride; }
  FASTRL_INLINE Rows from(Index row, Index column) const {
    return {data ? (*this)[row] + column : data, stride};
  }
};

// Memory to pull towards the cache during a tile: `step` more bytes of it for each unit of depth.
struct Lookahead {
  const void* data = nullptr;
  Index step = 0;
  Index rows = 0, row_bytes = 0;  // for a strip of a matrix, each of whose rows is asked for at that rate
};

// c = a * b + addend. The addend may be absent, c itself, or one row with stride 0.
struct Product {
  Index depth;
  Strided a;
  Rows b, addend, c;
  Lookahead ahead = {};
};

// For `columns` a multiple of kLanes, and operands small enough to stay in the cache.
// Meanwhile as much memory as b takes is pulled towards the cache from `next`, if that is given.
void multiply(Index rows, Index columns, const Product& product, const float* next = nullptr);

// The same where each word of a and b holds two bfloat16 values. The CPU must have the instruction.
void multiply_pairs(Index rows, Index columns, const Product& product);

// One tile of rows <= kTileRows and columns <= kPanelWidth, where b is a whole panel.
void multiply_panel(Index rows, Index columns, const Product& product);

// to[column][row] = from[row][column], with zeros for the rows from `rows` up to `padded_rows`.
void transpose(Rows from, Index rows, Index columns, Index padded_rows, Rows to);

}  // namespace fastrl::FASTRL_ISA
