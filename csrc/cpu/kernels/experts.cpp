// Grouped products for training. Pairs of a token and an expert are sorted by expert, so each has one run.
#include "cpu/kernels.h"
#include "cpu/matmul.h"
#include "cpu/parallel.h"
#include "cpu/rows.h"

namespace fastrl::FASTRL_ISA {
namespace {

constexpr Index kRunRows = 768;  // of a run at a time, which bounds what a thread gathers

// A matrix with a row for each pair; or, given an order, with a row for each token.
struct PairRows {
  In matrix;
  const std::int32_t* order;
  Index width, fan;

  PairRows(In matrix, In order)
      : matrix(matrix),
        order(order.as<std::int32_t>()),
        width(matrix.size[1]),
        fan(order ? order.size[0] / matrix.size[0] : 1) {}

  Index at(Index pair) const { return (order ? order[pair] / fan : pair) * matrix.stride[0]; }
  Index scratch_size() const { return order ? kRunRows * spread(width) : 0; }

  View run(Index first, Index count, float* scratch) const {
    if (!order) return row_range(matrix, first, count);
    const Rows to{scratch, spread(width)};
    for (Index i = 0; i < count; ++i) read_row(matrix, at(first + i), width, to[i]);
    return as_matrix(to, count, width);
  }
};

// Calls body(first, count) on even parts of an expert's run.
template <class Body>
void for_each_part(In starts, Index expert, Body body) {
  const Index first = starts.as<std::int32_t>()[expert],
              count = starts.as<std::int32_t>()[expert + 1] - first;
  for (Index part = 0, parts = ceil_div(count, kRunRows); part < parts; ++part)
    body(first + count * part / parts, count * (part + 1) / parts - count * part / parts);
}

}  // namespace

void grouped_product(int threads, In x, In x_order, In weight, In starts, Out y, In y_order,
                     bool accumulate) {
  const Index experts = weight.size[0], outputs = weight.size[1];
  if (!x || !y) return;
  const PairRows source(x, x_order), target(y, y_order);
  const MatmulOptions options{x.dtype == DType::kBFloat16 && weight.dtype == DType::kBFloat16};
  const bool direct = !y_order && y.dtype == DType::kFloat32;
  // Experts add to the same tokens. So that their order is fixed, a task then owns columns, of all experts.
  const Index panels = ceil_div(outputs, kPanelWidth), groups = y_order ? 1 : experts;
  const Index width = ceil_div(panels, ceil_div(threads, groups)) * kPanelWidth,
              across = ceil_div(outputs, width);
  threads = min<Index>(threads, groups * across);
  const Scratch gathered(source.scratch_size(), threads), packed(kMatmulScratch, threads),
      results(direct ? 0 : kRunRows * spread(kColumnBlock), threads);
  with_team(threads, [&](int thread) {
    share_uneven(groups * across, [&](Index task) {
      const Index left = task % across * width, right = min(outputs, left + width), group = task / across;
      const Index step =
          direct ? width : ceil_div(width / kPanelWidth, ceil_div(width, kColumnBlock)) * kPanelWidth;
      for (Index expert = group; expert < (y_order ? experts : group + 1); ++expert) {
        for_each_part(starts, expert, [&](Index first, Index count) {
          const View rows = source.run(first, count, gathered[thread]);
          for (Index column = left; column < right; column += step) {
            const Index columns = min(step, right - column);
            const Rows sums = direct ? Rows{y.floats(), y.stride[0]}.from(first, column)
                                     : Rows{results[thread], spread(columns)};
            serial_matmul(rows, transposed(row_range(matrix_of(weight, expert), column, columns)),
                          direct && accumulate ? sums : Rows{}, sums, packed[thread], options);
            for (Index i = 0; i < count && !direct; ++i)
              write_row(sums[i], columns, y, target.at(first + i) + column, accumulate || y_order);
          }
        });
      }
    });
  });
}

void grouped_gradient(int threads, In a, In a_order, In b, In b_order, In starts, Out out, bool accumulate) {
  if (!a || !out) return;
  const PairRows left(a, a_order), right(b, b_order);
  const MatmulOptions options{a.dtype == DType::kBFloat16 && b.dtype == DType::kBFloat16};
  threads = min<Index>(threads, out.size[0]);
  const Scratch of_a(left.scratch_size(), threads), of_b(right.scratch_size(), threads),
      packed(kMatmulScratch, threads);
  with_team(threads, [&](int thread) {
    share_uneven(out.size[0], [&](Index expert) {
      const Rows sums{matrix_of(out, expert).floats(), out.stride[1]};
      bool begun = accumulate;
      for_each_part(starts, expert, [&](Index first, Index count) {
        serial_matmul(transposed(left.run(first, count, of_a[thread])), right.run(first, count, of_b[thread]),
                      begun ? sums : Rows{}, sums, packed[thread], options);
        begun = true;
      });
      for (Index row = 0; row < out.size[1] && !begun; ++row) fill_zero(sums[row], out.size[2] * 4);
    });
  });
}

}  // namespace fastrl::FASTRL_ISA
