#include "cpu/shared_linear.h"

#include "cpu/matmul.h"
#include "cpu/parallel.h"

namespace fastrl::FASTRL_ISA {
namespace {

constexpr Index kMostOutputs = 768;  // of one task

Index largest_rank(const Layer& layer) {
  const PackedLinear* const all[] = {&layer.qkv,  &layer.output,         &layer.gate_up,
                                     &layer.down, &layer.experts.router, &layer.experts.shared_gate};
  Index most = 0;
  for (const PackedLinear* linear : all) most = max(most, linear->a.size[0]);
  return most;
}

// y[row][output] = sums[output][row] + bias[output].
void write_turned(Rows sums, Index rows, Index outputs, const float* bias, Rows y) {
  for (Index row = 0; row < rows; row += kLanes) {
    for (Index first = 0; first < outputs; first += kLanes) {
      const Index left = outputs - first;
      Vec block[kLanes];
      FASTRL_UNROLL
      for (int i = 0; i < kLanes; ++i) block[i] = i < left ? load(sums[first + i] + row) : Vec{};
      transpose(block);
      const Vec offset = bias ? load(bias + first, left) : Vec{};
      for (Index i = 0; i < min<Index>(kLanes, rows - row); ++i) {
        float* to = y[row + i] + first;
        store(to, block[i] + offset, left);
      }
    }
  }
}

}  // namespace

SharedLinear::SharedLinear(const Decoder& model, Index rows, int threads)
    : in_bfloat16_(model.in_bfloat16),
      low_(rows, model.layers.largest(largest_rank)),
      scratch_(model.head.weight ? kMatmulScratch : 0, threads),
      sums_(model.head.weight ? kMostOutputs * kFewColumns : 0, threads) {}

void SharedLinear::project(const PackedLinear& linear, Rows x, Index rows, Rows y) const {
  if (!rows) return;
  if (linear.a) {
    PackedLinear down;
    down.weight = linear.a;
    multiply(down, x, rows, low_);
  }
  multiply(linear, x, rows, y);
}

void SharedLinear::multiply(const PackedLinear& linear, Rows x, Index rows, Rows y) const {
  const Index outputs = linear.weight.size[0], threads = team_size(), thread = team_member();
  const Index height = round_up(ceil_div(rows, ceil_div(rows, kFewColumns)), kLanes);
  const Index blocks = ceil_div(rows, height),
              wanted = round_up(blocks * ceil_div(outputs, kMostOutputs), threads);
  const Index width = round_up(ceil_div(outputs, ceil_div(wanted, blocks)), 8);
  const MatmulOptions options{in_bfloat16_, true};
  const Rows sums{sums_[thread], height};
  share(blocks * ceil_div(outputs, width), [&](Index task) {
    const Index row = task % blocks * height, count = min(height, rows - row);
    const Index first = task / blocks * width, size = min(width, outputs - first);
    const auto add_product = [&](In matrix, Rows input, Rows addend) {
      serial_matmul(row_range(matrix, first, size),
                    transposed(as_matrix(input.from(row, 0), count, matrix.size[1])), addend, sums,
                    scratch_[thread], options);
    };
    add_product(linear.weight, x, {});
    if (linear.b) add_product(linear.b, low_, sums);
    alignas(kCacheLine) float bias[kMostOutputs];
    if (linear.bias) {
      with_elements(linear.bias, [&](const auto* data) {
        for (Index i = 0; i < size; i += kLanes) store(bias + i, load(data + first + i, size - i));
      });
    }
    write_turned(sums, count, size, linear.bias ? bias : nullptr, y.from(row, first));
  });
}

void SharedLinear::read_row(const PackedLinear& linear, Index index, float* row) {
  const Index size = linear.weight.size[1];
  with_elements(row_range(linear.weight, index, 1), [&](const auto* data) {
    for (Index i = 0; i < size; i += kLanes) store(row + i, load(data + i, size - i), size - i);
  });
}

}  // namespace fastrl::FASTRL_ISA
