// Large matrix products, blocked for the caches.
#pragma once

#include "cpu/tile.h"

namespace fastrl::FASTRL_ISA {

// A block of B (kDepthBlock x kColumnBlock) stays in L2 while a strip of A passes along it in L1.
constexpr Index kDepthBlock = 384, kColumnBlock = kLanes == 16 ? 384 : 192, kRowBlock = 48;
// As many words hold a block of bfloat16 that is deeper and wider.
constexpr Index kHalvedDepthBlock = kDepthBlock * 4 / 3, kWideBlock = kColumnBlock * 3 / 2;
// With few columns, blocks are deep instead, so that A is read from memory in long runs.
constexpr Index kDeepBlock = 4 * kDepthBlock, kFewColumns = kColumnBlock / 4;
constexpr Index kBlockWords = kDepthBlock * kColumnBlock, kMatmulScratch = kBlockWords + 48 * kDeepBlock;

// A stride of an odd number of cache lines, so that the rows of a strip fall in different cache sets.
constexpr Index spread(Index words) { return (ceil_div(words, 16) | 1) * 16; }

inline View transposed(View matrix) {
  return {matrix.data, matrix.dtype, {matrix.size[1], matrix.size[0]}, {matrix.stride[1], matrix.stride[0]}};
}

inline View row_range(View matrix, Index first, Index count) {
  matrix.data = matrix.as<char>() + first * matrix.stride[0] * (matrix.dtype == DType::kFloat32 ? 4 : 2);
  matrix.size[0] = count;
  return matrix;
}

inline View column_range(View matrix, Index first, Index count) {
  return transposed(row_range(transposed(matrix), first, count));
}

inline View matrix_of(const View& stack, Index expert) {
  const View first = row_range(stack, expert, 1);
  return {first.data, stack.dtype, {stack.size[1], stack.size[2]}, {stack.stride[1], stack.stride[2]}};
}

inline View as_matrix(Rows data, Index rows, Index columns) {
  return {data.data, DType::kFloat32, {rows, columns}, {data.stride, 1}};
}

struct MatmulOptions {
  bool in_bfloat16 = false;  // both sides may be rounded to it, if the CPU has instructions for that
  // For an `a` with dense rows and at most kFewColumns float32 columns, which `c` pads to whole vectors.
  bool deep = false;
};

// c = a * b + addend on this thread. a and b have any strides and float dtypes.
void serial_matmul(const View& a, const View& b, Rows addend, Rows c, float* scratch, MatmulOptions = {});

// One block of it, where bfloat16_instructions() names any. `columns` may pad b's to whole vectors.
void multiply_block_in_bfloat16(const View& a, const View& b, Index columns, Rows addend, Rows c,
                                float* scratch);

}  // namespace fastrl::FASTRL_ISA
