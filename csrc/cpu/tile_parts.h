// What the tiles of every number format have in common.
#pragma once

#include "cpu/bfloat16_instructions.h"
#include "cpu/tile.h"

namespace fastrl::FASTRL_ISA {

constexpr Index kTileSide = 16;  // of an AMX tile, in rows and in words

using TileRows = std::make_integer_sequence<int, kTileRows>;

// Calls Tile::run<rows>: a tile's sums stay in registers only if their number is known when compiling.
template <class Tile, class... Args, int... R>
FASTRL_INLINE void run_tile(std::integer_sequence<int, R...>, Index rows, const Product& product,
                            Args... args) {
  static constexpr void (*kTiles[])(const Product&, Args...) = {Tile::template run<R + 1>...};
  kTiles[rows - 1](product, args...);
}

// Walks down a panel, asking for the memory ahead on the way.
struct PanelReader {
  const float* words;
  Lookahead ahead;
  Index asked = 0;

  FASTRL_INLINE PanelReader(const Product& p, int rows) : words(p.b.data), ahead(p.ahead) {
    for (int r = 0; r < rows; ++r)
      for (int line = 0; line < kPanelWidth * 4; line += kCacheLine) prefetch(p.c[r], line);
  }

  FASTRL_INLINE Bits operator[](int vector) const { return load_bytes<Bits>(words + vector * kLanes); }

  FASTRL_INLINE void next() {
    // With few rows the product is bound by memory, and has the time to ask for every line.
    FASTRL_UNROLL
    for (int line = 0; line < kPanelWidth * 4; line += kCacheLine) prefetch(ahead.data, asked + line);
    asked += ahead.step;
    words += kPanelWidth;
  }
};

// sums[r][v] = combine(sums[r][v], a(r), b(v)) over a whole tile.
template <class Sum, int kRows, int kVectors, class A, class B, class Combine>
FASTRL_INLINE void update(Sum (&sums)[kRows][kVectors], A a, B b, Combine combine) {
  decltype(b(0)) row[kVectors];
  FASTRL_UNROLL
  for (int v = 0; v < kVectors; ++v) row[v] = b(v);
  FASTRL_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const auto x = a(r);
    FASTRL_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[r][v] = combine(sums[r][v], x, row[v]);
  }
}

struct MultiplyAdd {
  FASTRL_INLINE Vec operator()(Vec sum, Vec a, Vec b) const { return sum + a * b; }
  FASTRL_INLINE Vec operator()(Vec sum, Bits a, Bits b) const { return sum + (Vec)a * (Vec)b; }
};

struct DotAdd {
  FASTRL_INLINE Vec operator()(Vec sum, Bits a, Bits b) const { return dot(sum, a, b); }
};

FASTRL_INLINE void copy_rows(Rows from, Index rows, Index columns, Rows to) {
  for (Index r = 0; r < rows; ++r)
    for (Index i = 0; i < columns; i += kLanes) store(to[r] + i, load(from[r] + i, columns - i), columns - i);
}

template <int kRows, int kVectors>
FASTRL_INLINE void write_tile(const Vec (&sums)[kRows][kVectors], const Product& p, Index columns) {
  const bool whole = columns == kVectors * kLanes;
  alignas(kCacheLine) float ragged[kRows * kVectors * kLanes];
  const Rows c = whole ? p.c : Rows{ragged, kVectors * kLanes}, addend = whole ? p.addend : Rows{};
  FASTRL_UNROLL
  for (int r = 0; r < kRows; ++r) {
    FASTRL_UNROLL
    for (int v = 0; v < kVectors; ++v)
      store(c[r] + v * kLanes, addend.data ? sums[r][v] + load(addend[r] + v * kLanes) : sums[r][v]);
  }
  for (Index r = 0; r < kRows && !whole; ++r)
    for (Index i = 0; i < columns; ++i) p.c[r][i] = c[r][i] + (p.addend.data ? p.addend[r][i] : 0.0f);
}

// A strip of A by the first kVectors of a panel that is in the cache. Combine takes the words as they are.
template <class Combine, int kVectors>
struct StripTile {
  template <int kRows>
  static void run(const Product& p, Index columns) {
    constexpr Index kRun = 16;
    Vec sums[kRows][kVectors] = {};
    for (int r = 0; r < kRows; ++r)
      for (int line = 0; line < kVectors * kLanes * 4; line += kCacheLine) prefetch(p.c[r], line);
    const float *a = p.a.data, *b = p.b.data;
    const Index row_stride = p.a.row_stride, depth_stride = p.a.depth_stride;
    for (Index first = 0; first < p.depth; first += kRun) {
      for (Index r = 0; r < p.ahead.rows; ++r)
        prefetch(p.ahead.data, r * p.ahead.row_bytes + first * p.ahead.step);
      const float* end = b + min(kRun, p.depth - first) * kPanelWidth;
      for (; b < end; a += depth_stride, b += kPanelWidth)
        update(
            sums, [&](int r) { return Bits{} + load_bytes<std::uint32_t>(a + r * row_stride); },
            [&](int v) { return load_bytes<Bits>(b + v * kLanes); }, Combine{});
    }
    write_tile(sums, p, columns);
  }
};

// For rows <= kTileRows and columns <= kPanelWidth.
template <class Combine>
FASTRL_INLINE void multiply_strip(Index rows, Index columns, const Product& product) {
  if (columns > 2 * kLanes) return run_tile<StripTile<Combine, 3>>(TileRows{}, rows, product, columns);
  if (columns > kLanes) return run_tile<StripTile<Combine, 2>>(TileRows{}, rows, product, columns);
  run_tile<StripTile<Combine, 1>>(TileRows{}, rows, product, columns);
}

}  // namespace fastrl::FASTRL_ISA
