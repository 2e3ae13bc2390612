#include "cpu/shared_experts.h"

#include "cpu/matmul.h"
#include "cpu/parallel.h"

namespace fastrl::FASTRL_ISA {
namespace {

// A tile has a vector of partial sums for each of its rows and outputs.
constexpr int kOutputs = 4, kMostRows = kRegisters == 32 ? 6 : 3;

// x * matrix^T, where the matrix has at most kOutputs dense rows.
struct Term {
  View matrix;
  Rows x;
};

template <int kRows, class T>
FASTRL_INLINE void add_term(const T* matrix, const Term& term, Lookahead ahead,
                            Vec (&sums)[kRows][kOutputs]) {
  constexpr int kLines = ceil_div(kOutputs * kLanes * sizeof(T), kCacheLine);  // that a step reads
  const T* rows[kOutputs];
  for (int j = 0; j < kOutputs; ++j)
    rows[j] = matrix + min<Index>(j, term.matrix.size[0] - 1) * term.matrix.stride[0];
  const auto step = [&](Index k, Index count) __attribute__((always_inline)) {
    Vec weights[kOutputs];
    FASTRL_UNROLL
    for (int j = 0; j < kOutputs; ++j) weights[j] = load(rows[j] + k, count);
    FASTRL_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const Vec inputs = load(term.x[i] + k, count);
      FASTRL_UNROLL
      for (int j = 0; j < kOutputs; ++j) sums[i][j] += inputs * weights[j];
    }
  };
  const Index depth = term.matrix.size[1], whole = depth / kLanes * kLanes;
  for (Index k = 0, asked = 0; k < whole; k += kLanes) {
    FASTRL_UNROLL
    for (int line = 0; line < kLines; ++line) prefetch(ahead.data, asked += ahead.step);
    step(k, kLanes);
  }
  if (whole < depth) step(whole, depth - whole);
}

template <int N, int kFlip>
struct Interleaved {
  static constexpr int from(int i) { return (i ^ kFlip) + (i & N ? kLanes : 0); }
};

// Adds lanes that are N apart. Those whose index has the bit N take b's sums, and the others a's.
template <int N>
FASTRL_INLINE Vec fold(Vec a, Vec b) {
  return shuffle<Interleaved<N, 0>>(a, b, Lanes{}) + shuffle<Interleaved<N, N>>(a, b, Lanes{});
}

// The sum of each vector's lanes, in the first four lanes.
FASTRL_INLINE Vec totals(const Vec (&sums)[kOutputs]) {
  Vec all = fold<2>(fold<1>(sums[0], sums[1]), fold<1>(sums[2], sums[3]));
  if constexpr (kLanes > 4) all = fold<4 % kLanes>(all, all);
  if constexpr (kLanes > 8) all = fold<8 % kLanes>(all, all);
  return all;
}

template <int kRows = kMostRows>
void multiply_tile(Index rows, const Term& main, const Term& adapter, Lookahead ahead, Rows y) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return multiply_tile<kRows - 1>(rows, main, adapter, ahead, y);
  }
  Vec sums[kRows][kOutputs] = {};
  for (const Term* term = adapter.matrix ? &adapter : &main; term; term = term == &main ? nullptr : &main)
    with_elements(term->matrix, [&](const auto* data) __attribute__((always_inline)) {
      add_term(data, *term, term == &main ? ahead : Lookahead{data}, sums);
    });
  FASTRL_UNROLL
  for (int i = 0; i < kRows; ++i) {
    const Vec result = totals(sums[i]);
    if (main.matrix.size[0] == kOutputs) {
      __builtin_memcpy(y[i], &result, kOutputs * 4);
    } else {
      store(y[i], result, main.matrix.size[0]);
    }
  }
}

// y = x * weight^T + low * b^T, for a weight with dense rows. Each few of them fetch the next from memory.
void multiply_dense(In weight, Rows x, In b, Rows low, Index rows, Rows y) {
  const Index strips = ceil_div(rows, kMostRows), element = weight.dtype == DType::kFloat32 ? 4 : 2;
  const Index bytes = kOutputs * weight.stride[0] * element;
  const Index step = ceil_div(min<Index>(kCacheLine, kOutputs * kLanes * element), strips);
  for (Index first = 0; first < weight.size[0]; first += kOutputs) {
    const Index count = min<Index>(kOutputs, weight.size[0] - first);
    Term main{row_range(weight, first, count), {}}, adapter{b ? row_range(b, first, count) : View{}, {}};
    for (Index strip = 0, row = 0; strip < strips; ++strip) {
      const Index height = rows / strips + (strip < rows % strips);
      main.x = x.from(row, 0), adapter.x = low.from(row, 0);
      const Lookahead ahead{main.matrix.as<char>() + bytes + strip * (bytes / strips), step};
      multiply_tile(height, main, adapter, ahead, y.from(row, first));
      row += height;
    }
  }
}

Index largest_rank(const Layer& layer) {
  return max(layer.experts.experts_gate_up.a.size[1], layer.experts.experts_down.a.size[1]);
}

// Some models store each expert as [inputs, outputs].
bool is_transposed(In stack) { return stack && stack.stride[2] != 1; }

Index scratch_size(const Layer& layer) {
  const Experts& experts = layer.experts;
  return kMatmulScratch *
         (is_transposed(experts.experts_gate_up.weight) || is_transposed(experts.experts_down.weight));
}

}  // namespace

SharedExperts::SharedExperts(const Decoder& model, Index pairs, int threads)
    : low_(pairs, model.layers.largest(largest_rank)),
      scratch_(model.layers.largest(scratch_size), threads) {}

void SharedExperts::project(const PackedLinear& linear, Groups groups, Rows x, Rows y) const {
  if (linear.a) {
    PackedLinear down;
    down.weight = linear.a;
    multiply(down, groups, x, low_);
  }
  multiply(linear, groups, x, y);
}

void SharedExperts::multiply(const PackedLinear& linear, Groups groups, Rows x, Rows y) const {
  const Index outputs = linear.weight.size[1], panels = ceil_div(outputs, kPanelWidth);
  const Index runs = min(panels, ceil_div(16 * team_size(), groups.count));
  share_uneven(groups.count * runs, [&](Index task) {
    const Group& group = groups.data[task / runs];
    const Index expert = group.matrix, row = group.first, rows = group.rows;
    const Index first = panels * (task % runs) / runs * kPanelWidth,
                size = min(outputs, panels * (task % runs + 1) / runs * kPanelWidth) - first;
    const View weight = row_range(matrix_of(linear.weight, expert), first, size),
               b = linear.b ? row_range(matrix_of(linear.b, expert), first, size) : View{};
    const Rows inputs = x.from(row, 0), low = low_.from(row, 0), results = y.from(row, first);
    if (is_transposed(linear.weight)) {
      float* scratch = scratch_[team_member()];
      serial_matmul(as_matrix(inputs, rows, weight.size[1]), transposed(weight), {}, results, scratch);
      if (b) serial_matmul(as_matrix(low, rows, b.size[1]), transposed(b), results, results, scratch);
    } else {
      multiply_dense(weight, inputs, b, low, rows, results);
    }
    if (!linear.bias) return;
    with_elements(row_range(linear.bias, expert, 1), [&](const auto* bias) {
      for (Index r = 0; r < rows; ++r)
        for (Index i = 0, left = size; left > 0; i += kLanes, left -= kLanes)
          store(results[r] + i, load(results[r] + i, left) + load(bias + first + i, left), left);
    });
  });
}

}  // namespace fastrl::FASTRL_ISA
