// The training pass's matrix product. Each thread packs and owns a rectangle of the result.
#include "cpu/matmul.h"

#include "cpu/kernels.h"
#include "cpu/parallel.h"

namespace fastrl::FASTRL_ISA {
namespace {

// Lays a [depth, columns] matrix out as float32 panels [depth][kWidth], the last padded with zeros.
template <int kWidth, class T>
void pack(const T* data, const View& m, float* panels) {
  const Index depth = m.size[0], columns = m.size[1];
  if (m.stride[1] == 1) {
    for (Index k = 0; k < depth; ++k) {
      const T* row = data + k * m.stride[0];
      for (Index line = 0; line < columns * Index(sizeof(T)); line += kCacheLine)
        prefetch(row, 8 * m.stride[0] * sizeof(T) + line);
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

void multiply_block(const View& a, float* panels, Index columns, Rows addend, Rows c, float* packed_a) {
  const Index rows = a.size[0], depth = a.size[1];
  const bool in_place = a.dtype == DType::kFloat32 && a.stride[1] == 1;
  for (Index row = 0; row < rows; row += kTileRows) {
    if (!in_place && row % kRowBlock == 0)
      pack<kRowBlock>(transposed(row_range(a, row, min(kRowBlock, rows - row))), packed_a);
    const Strided strip = in_place ? Strided{a.floats() + row * a.stride[0], a.stride[0], 1}
                                   : Strided{packed_a + row % kRowBlock, 1, kRowBlock};
    const Index height = min<Index>(kTileRows, rows - row);
    for (Index column = 0; column < columns; column += kPanelWidth) {
      // Each tile asks for one row of the next strip.
      const Index next = min(rows - 1, row + kTileRows + column / kPanelWidth % kTileRows);
      const Lookahead ahead = in_place ? Lookahead{a.floats() + next * a.stride[0], 4} : Lookahead{panels, 0};
      multiply_panel(height, min<Index>(kPanelWidth, columns - column),
                     {depth,
                      strip,
                      {panels + column * depth, kPanelWidth},
                      addend.from(row, column),
                      c.from(row, column),
                      ahead});
    }
  }
}

}  // namespace

void serial_matmul(const View& a, const View& b, Rows addend, Rows c, float* scratch) {
  const Index depth = a.size[1], columns = b.size[1];
  const Index depth_block = even_block(depth, kDepthBlock, kLanes),
              column_block = even_block(columns, kColumnBlock, kPanelWidth);
  for (Index column = 0; column < columns; column += column_block) {
    const Index width = min(column_block, columns - column);
    for (Index k = 0; k == 0 || k < depth; k += depth_block) {
      const Index size = min(depth_block, depth - k);
      pack<kPanelWidth>(column_range(row_range(b, k, size), column, width), scratch);
      multiply_block(column_range(a, k, size), scratch, width, (k ? c : addend).from(0, column),
                     c.from(0, column), scratch + kDepthBlock * kColumnBlock);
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
  const Scratch scratch(kMatmulScratch, threads);
  with_team(threads, [&](int thread) {
    share(down * across, [&](Index task) {
      const Index row = task / across * height, column = task % across * width;
      if (row >= rows || column >= columns) return;
      serial_matmul(row_range(a, row, min(height, rows - row)),
                    column_range(b, column, min(width, columns - column)),
                    Rows{addend.floats(), addend.stride[0]}.from(row, column),
                    Rows{c.floats(), c.stride[0]}.from(row, column), scratch[thread]);
    });
  });
}

}  // namespace fastrl::FASTRL_ISA
