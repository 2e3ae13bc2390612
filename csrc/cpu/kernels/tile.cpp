#include "cpu/tile.h"

namespace fastrl::FASTRL_ISA {
namespace {

enum class Words { kFloat32, kBFloat16Pairs };

template <int kRows, int kVectors, Words kWords, bool kPanel>
__attribute__((noinline)) void tile(const Product& p, Index columns) {
  Vec sums[kRows][kVectors] = {};
  const float *a = p.a.data, *b = p.b.data;
  const Index row_stride = p.a.row_stride, depth_stride = p.a.depth_stride;
  const Index b_stride = kPanel ? kPanelWidth : p.b.stride;
  Index ahead = 0;
  if (kPanel) {
    for (int r = 0; r < kRows; ++r)
      for (int line = 0; line < kPanelWidth * 4; line += kCacheLine) prefetch(p.c[r], line);
  }
  for (Index k = p.depth; k > 0; --k, b += b_stride) {
    if (kPanel) {
      // With few rows the product is bound by memory, and has the time to ask for every line.
      FASTRL_UNROLL
      for (int line = 0; line < kPanelWidth * 4; line += kCacheLine) prefetch(p.ahead.data, ahead + line);
      ahead += p.ahead.step;
    }
    FASTRL_UNROLL
    for (int half = 0; half < (kWords == Words::kFloat32 ? 1 : 2); ++half, a += depth_stride) {
      Vec row[kVectors];
      FASTRL_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Bits word = load_bytes<Bits>(b + v * kLanes);
        row[v] = (Vec)(kWords == Words::kFloat32 ? word : half == 0 ? word << 16 : word & 0xffff0000);
      }
      FASTRL_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Vec x = splat(a[r * row_stride]);
        FASTRL_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[r][v] += x * row[v];
      }
    }
  }

  const bool whole = !kPanel || columns == kPanelWidth;
  alignas(kCacheLine) float ragged[kRows * kPanelWidth];
  const Rows c = whole ? p.c : Rows{ragged, kPanelWidth}, addend = whole ? p.addend : Rows{};
  FASTRL_UNROLL
  for (int r = 0; r < kRows; ++r) {
    FASTRL_UNROLL
    for (int v = 0; v < kVectors; ++v)
      store(c[r] + v * kLanes, addend.data ? sums[r][v] + load(addend[r] + v * kLanes) : sums[r][v]);
  }
  for (Index r = 0; r < kRows && !whole; ++r)
    for (Index i = 0; i < columns; ++i) p.c[r][i] = c[r][i] + (p.addend.data ? p.addend[r][i] : 0.0f);
}

template <int kVectors, Words kWords, bool kPanel, int... R>
FASTRL_INLINE void tile_of(Index rows, Index columns, const Product& p, std::integer_sequence<int, R...>) {
  static constexpr void (*kTiles[])(const Product&, Index) = {tile<R + 1, kVectors, kWords, kPanel>...};
  kTiles[rows - 1](p, columns);
}

template <int kVectors>
void column_of_tiles(Index rows, Index column, const Product& p) {
  constexpr int kRows = min(8, kRegisters * 3 / 4 / kVectors);
  for (Index row = 0; row < rows; row += kRows) {
    const Product part{p.depth, p.a.from(row, 0), p.b.from(0, column), p.addend.from(row, column),
                       p.c.from(row, column)};
    tile_of<kVectors, Words::kFloat32, false>(min<Index>(kRows, rows - row), 0, part,
                                              std::make_integer_sequence<int, kRows>{});
  }
}

using TileRows = std::make_integer_sequence<int, kTileRows>;

}  // namespace

void multiply(Index rows, Index columns, const Product& product) {
  constexpr int kWidest = kRegisters / 8;
  Index column = 0;
  for (; column + kWidest * kLanes <= columns; column += kWidest * kLanes)
    column_of_tiles<kWidest>(rows, column, product);
  for (; column + 2 * kLanes <= columns; column += 2 * kLanes) column_of_tiles<2>(rows, column, product);
  if (column < columns) column_of_tiles<1>(rows, column, product);
}

void multiply_panel(Index rows, Index columns, const Product& product) {
  tile_of<kTileVectors, Words::kFloat32, true>(rows, columns, product, TileRows{});
}

void multiply_bfloat16_panel(Index rows, Index columns, const Product& product) {
  tile_of<kTileVectors, Words::kBFloat16Pairs, true>(rows, columns, product, TileRows{});
}

void transpose(Rows from, Index rows, Index columns, Index padded_rows, Rows to) {
  for (Index row = 0; row < padded_rows; row += kLanes) {
    for (Index column = 0; column < columns; column += kLanes) {
      Vec block[kLanes];
      if (row + kLanes <= rows && column + kLanes <= columns) {
        FASTRL_UNROLL
        for (int i = 0; i < kLanes; ++i) block[i] = load(from[row + i] + column);
        transpose(block);
        FASTRL_UNROLL
        for (int i = 0; i < kLanes; ++i) store(to[column + i] + row, block[i]);
        continue;
      }
      for (int i = 0; i < kLanes; ++i)
        block[i] = row + i < rows ? load(from[row + i] + column, columns - column) : Vec{};
      transpose(block);
      for (int i = 0; i < min<Index>(kLanes, columns - column); ++i)
        store(to[column + i] + row, block[i], padded_rows - row);
    }
  }
}

}  // namespace fastrl::FASTRL_ISA
