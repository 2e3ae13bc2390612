// The training pass's matrix product. Each thread packs and owns a rectangle of the result.
#include "cpu/matmul.h"

#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/strips.h"

namespace fastrl::FASTRL_ISA {
namespace {

constexpr Index kRoundedRows = 768;

// Lays a [depth, columns] matrix out as float32 panels [depth][kWidth], the last padded with zeros.
template <int kWidth, class T>
void pack(const T* data, const View& m, float* panels) {
  const Index depth = m.size[0], columns = m.size[1];
  if (m.stride[1] == 1) {
    for (Index k = 0; k < depth; ++k) {
      const T* row = data + k * m.stride[0];
      prefetch_below(row, m);
      for (Index first = 0; first < columns; first += kWidth) {
        FASTRL_UNROLL
        for (Index i = 0; i < kWidth; i += kLanes)
          store(panels + first * depth + k * kWidth + i, load(row + first + i, columns - first - i));
      }
    }
    return;
  }
  for (Index first = 0; first < columns; first += kWidth) {
    for (Index i = 0; i < kWidth; i += kLanes) {
      const Index count = max<Index>(0, min<Index>(kLanes, columns - first - i));
      const Rows to{panels + first * depth + i, kWidth};
      const T* from = data + (count ? first + i : 0) * m.stride[1];
      if (sizeof(T) == sizeof(float) && m.stride[0] == 1) {
        transpose({(float*)from, m.stride[1]}, count, depth, kLanes, to);
        continue;
      }
      alignas(kCacheLine) float widened[kLanes * kDepthBlock];
      for (Index j = 0; j < count; ++j) {
        const T* column = from + j * m.stride[1];
        if (m.stride[0] == 1) {
          for (Index k = 0; k < depth; k += kLanes)
            store(widened + j * kDepthBlock + k, load(column + k, depth - k));
        } else {
          for (Index k = 0; k < depth; ++k) widened[j * kDepthBlock + k] = load_one(column + k * m.stride[0]);
        }
      }
      transpose({widened, kDepthBlock}, count, depth, kLanes, to);
    }
  }
}

template <int kWidth>
void pack(const View& m, float* panels) {
  with_elements(m, [&](const auto* data) { pack<kWidth>(data, m, panels); });
}

// The size of equal blocks, at most `limit` and a multiple of `unit`, that cover `size`.
Index even_block(Index size, Index limit, Index unit) {
  return max(unit, round_up(ceil_div(size, max<Index>(1, ceil_div(size, limit))), unit));
}

// Copies a few dense rows as float32.
void widen_rows(const View& m, Rows to) {
  with_elements(m, [&](const auto* data) {
    for (Index row = 0; row < m.size[0]; ++row)
      for (Index k = 0; k < m.size[1]; k += kLanes)
        store(to[row] + k, load(data + row * m.stride[0] + k, m.size[1] - k));
  });
}

struct Floats : MultiplyAdd {
  static constexpr DType kDType = DType::kFloat32;
  static constexpr Index kValues = 1;

  static void rows(const View& m, Rows to) { widen_rows(m, to); }
  static void panel(const View& m, float* to) { pack<kRowBlock>(m, to); }
};

void multiply_block(const View& a, const View& b, Index columns, Rows addend, Rows c, float* scratch) {
  pack<kPanelWidth>(b, scratch);
  multiply_strips<Floats>(a, scratch, columns, addend, c, scratch + kBlockWords);
}

// The same for a result in half precision, which is rounded once, after the whole sum.
void serial_matmul_rounded(In a, In b, In addend, Out c, float* scratch, float* sums, MatmulOptions options) {
  const Index height = even_block(c.size[0], kRoundedRows, 32), width = even_block(c.size[1], kWideBlock, 96);
  for (Index row = 0; row < c.size[0]; row += height) {
    for (Index column = 0; column < c.size[1]; column += width) {
      const Index rows = min(height, c.size[0] - row), columns = min(width, c.size[1] - column);
      const Rows wide{sums, round_up(columns, kLanes)};
      if (addend) widen_rows(column_range(row_range(addend, row, rows), column, columns), wide);
      serial_matmul(row_range(a, row, rows), column_range(b, column, columns), addend ? wide : Rows{}, wide,
                    scratch, options);
      with_elements(column_range(row_range(c, row, rows), column, columns), [&](auto* data) {
        for (Index r = 0; r < rows; ++r)
          for (Index i = 0; i < columns; i += kLanes)
            store(data + r * c.stride[0] + i, load(wide[r] + i, columns - i), columns - i);
      });
    }
  }
}

}  // namespace

void serial_matmul(const View& a, const View& b, Rows addend, Rows c, float* scratch, MatmulOptions options) {
  const bool halved = options.in_bfloat16 && *bfloat16_instructions();
  const Index depth = a.size[1], columns = b.size[1];
  const Index deepest = options.deep ? kDeepBlock : halved ? kHalvedDepthBlock : kDepthBlock;
  const Index depth_block = even_block(depth, deepest, halved ? 32 : kLanes),
              column_block = halved ? even_block(columns, kWideBlock, 96)
                                    : even_block(columns, kColumnBlock, kPanelWidth);
  for (Index column = 0; column < columns; column += column_block) {
    const Index width = min(column_block, columns - column);
    for (Index k = 0; k == 0 || k < depth; k += depth_block) {
      const Index size = min(depth_block, depth - k);
      const View left = column_range(a, k, size), right = column_range(row_range(b, k, size), column, width);
      (halved ? multiply_block_in_bfloat16 : multiply_block)(
          left, right, round_up(width, options.deep ? kLanes : 1), (k ? c : addend).from(0, column),
          c.from(0, column), scratch);
    }
  }
}

void matmul(int threads, In a, In b, In addend, Out c) {
  const Index rows = c.size[0], columns = c.size[1];
  if (rows == 0 || columns == 0) return;
  const Index strips = ceil_div(rows, kTileRows), panels = ceil_div(columns, kPanelWidth);
  threads = threads_for(threads, strips * panels, a.size[1] * kTileRows);

  // The grid with the least work for its busiest thread, counting packing as a few more rows and columns.
  Index down = 1, across = 1, least = -1;
  for (Index tried = 1; tried <= threads; ++tried) {
    const Index cost =
        (ceil_div(strips, tried) * kTileRows + 32) * (ceil_div(panels, threads / tried) * kPanelWidth + 16);
    if (least < 0 || cost < least) least = cost, down = tried, across = threads / tried;
  }
  const Index height = ceil_div(strips, down) * kTileRows, width = ceil_div(panels, across) * kPanelWidth;
  const bool rounded = c.dtype != DType::kFloat32;
  const MatmulOptions options{a.dtype == DType::kBFloat16 && b.dtype == DType::kBFloat16};
  const Scratch scratch(kMatmulScratch, threads), sums(rounded ? kRoundedRows * kWideBlock : 0, threads);
  with_team(threads, [&](int thread) {
    share(down * across, [&](Index task) {
      const Index row = task / across * height, column = task % across * width;
      if (row >= rows || column >= columns) return;
      const auto down_of = [&](In m) { return row_range(m, row, min(height, rows - row)); };
      const auto across_of = [&](In m) { return column_range(m, column, min(width, columns - column)); };
      const View added = addend ? across_of(down_of(addend)) : View{}, own = across_of(down_of(c));
      if (rounded) {
        serial_matmul_rounded(down_of(a), across_of(b), added, own, scratch[thread], sums[thread], options);
      } else {
        serial_matmul(down_of(a), across_of(b), {added.floats(), added.stride[0]},
                      {own.floats(), own.stride[0]}, scratch[thread], options);
      }
    });
  });
}

}  // namespace fastrl::FASTRL_ISA
