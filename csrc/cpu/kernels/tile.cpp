#include "cpu/tile_parts.h"

namespace fastrl::FASTRL_ISA {
namespace {

template <class Combine, int kVectors>
struct SmallTile {
  template <int kRows>
  static void run(const Product& p) {
    Vec sums[kRows][kVectors] = {};
    const float *a = p.a.data, *b = p.b.data;
    for (Index k = 0; k < p.depth; ++k, a += p.a.depth_stride, b += p.b.stride) {
      if (p.ahead.data)
        for (int line = 0; line < kVectors * kLanes * 4; line += kCacheLine)
          prefetch(p.ahead.data, k * p.ahead.step + line);
      update(
          sums, [&](int r) { return Bits{} + load_bytes<std::uint32_t>(a + r * p.a.row_stride); },
          [&](int v) { return load_bytes<Bits>(b + v * kLanes); }, Combine{});
    }
    write_tile(sums, p, kVectors * kLanes);
  }
};

struct PanelTile {
  template <int kRows>
  static void run(const Product& p, Index columns) {
    Vec sums[kRows][kTileVectors] = {};
    PanelReader b(p, kRows);
    const float* a = p.a.data;
    for (Index k = p.depth; k > 0; --k, a += p.a.depth_stride, b.next())
      update(
          sums, [&](int r) { return splat(a[r * p.a.row_stride]); }, [&](int v) { return (Vec)b[v]; },
          MultiplyAdd{});
    write_tile(sums, p, columns);
  }
};

template <class Combine, int kVectors>
void column_of_tiles(Index rows, Index column, const Product& p, const float* next) {
  constexpr int kRows = min(8, kRegisters * 3 / 4 / kVectors);
  for (Index row = 0; row < rows; row += kRows) {
    Product part{p.depth, p.a.from(row, 0), p.b.from(0, column), p.addend.from(row, column),
                 p.c.from(row, column)};
    if (row == 0 && next) part.ahead = {next + column * p.depth, kVectors * kLanes * 4};
    run_tile<SmallTile<Combine, kVectors>>(std::make_integer_sequence<int, kRows>{},
                                           min<Index>(kRows, rows - row), part);
  }
}

template <class Combine>
void multiply_by(Index rows, Index columns, const Product& product, const float* next) {
  constexpr int kWidest = kRegisters / 8;
  Index column = 0;
  for (; column + kWidest * kLanes <= columns; column += kWidest * kLanes)
    column_of_tiles<Combine, kWidest>(rows, column, product, next);
  for (; column + 2 * kLanes <= columns; column += 2 * kLanes)
    column_of_tiles<Combine, 2>(rows, column, product, next);
  if (column < columns) column_of_tiles<Combine, 1>(rows, column, product, next);
}

}  // namespace

void multiply(Index rows, Index columns, const Product& product, const float* next) {
  multiply_by<MultiplyAdd>(rows, columns, product, next);
}

void multiply_pairs(Index rows, Index columns, const Product& product) {
  multiply_by<DotAdd>(rows, columns, product, nullptr);
}

void multiply_panel(Index rows, Index columns, const Product& product) {
  run_tile<PanelTile>(TileRows{}, rows, product, columns);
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
