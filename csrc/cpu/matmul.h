// Large matrix products, blocked for the caches.
#pragma once

#include "cpu/tile.h"

namespace fastrl::FASTRL_ISA {

// A block of B (kDepthBlock x kColumnBlock) stays in L2 while a strip of A passes along it in L1.
constexpr Index kDepthBlock = 384, kColumnBlock = kLanes == 16 ? 384 : 192, kRowBlock = 48;
constexpr Index kMatmulScratch = kDepthBlock * (kColumnBlock + kRowBlock);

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

inline View as_matrix(Rows data, Index rows, Index columns) {
  return {data.data, DType::kFloat32, {rows, columns}, {data.stride, 1}};
}

// c = a * b + addend on this thread. a and b have any strides and float dtypes.
void serial_matmul(const View& a, const View& b, Rows addend, Rows c, float* scratch);

}  // namespace fastrl::FASTRL_ISA
