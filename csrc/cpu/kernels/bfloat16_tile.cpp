// bfloat16 weights: by AMX or the dot-product instruction where there is one, and else widened to float32.
#include "cpu/bfloat16_instructions.h"
#include "cpu/narrow.h"
#include "cpu/packed_linear.h"
#include "cpu/tile_parts.h"

namespace fastrl::FASTRL_ISA {
namespace {

struct Widening {
  template <int kRows>
  static void run(const Product& p, Index columns) {
    Vec sums[kRows][kTileVectors] = {};
    PanelReader b(p, kRows);
    const float* a = p.a.data;
    for (Index k = p.depth; k > 0; --k, a += 2, b.next()) {
      update(
          sums, [&](int r) { return splat(a[r * p.a.row_stride]); }, [&](int v) { return (Vec)(b[v] << 16); },
          MultiplyAdd{});
      update(
          sums, [&](int r) { return splat(a[r * p.a.row_stride + 1]); },
          [&](int v) { return (Vec)(b[v] & 0xffff0000); }, MultiplyAdd{});
    }
    write_tile(sums, p, columns);
  }
};

struct Dot {
  template <int kRows>
  static void run(const Product& p, Index columns) {
    Vec sums[kRows][kTileVectors] = {};
    PanelReader b(p, kRows);
    const float* a = p.a.data;
    for (Index k = p.depth; k > 0; --k, ++a, b.next())
      update(
          sums, [&](int r) { return Bits{} + load_bytes<std::uint32_t>(a + r * p.a.row_stride); },
          [&](int v) { return b[v]; }, DotAdd{});
    write_tile(sums, p, columns);
  }
};

// Zeros fill the row's last tile.
void narrow_row(const float* x, Index depth, float* words) {
  for (Index i = 0; i < 2 * round_up(depth, kTileSide); i += kLanes)
    store(reinterpret_cast<BFloat16*>(words) + i, load(x + i, 2 * depth - i));
}

template <class Tile>
void multiply(Index rows, Index columns, const Product& product, const float*) {
  run_tile<Tile>(TileRows{}, rows, product, columns);
}

// A panel is up to three tiles wide. What would reach past the end of x or of the panel is copied first.
void multiply_by_tiles(Index rows, Index columns, const Product& p, const float*) {
  constexpr Index kWidth = 3 * kTileSide;
  alignas(kCacheLine) float last_rows[kTileSide * kSlabDepth], edge[kTileSide * kWidth],
      sums[kTileSide * kWidth];
  const Index depth = round_up(p.depth, kTileSide),
              asked_per_step = ceil_div(kWidth, ceil_div(rows, kTileSide));
  Index asked = 0;
  claim_tiles();
  for (Index row = 0; row < rows; row += kTileSide) {
    const Index height = min(kTileSide, rows - row);
    Rows a{const_cast<float*>(p.a.from(row, 0).data), p.a.row_stride};
    if (height < kTileSide) copy_rows(a, height, depth, {last_rows, depth}), a = {last_rows, depth};
    clear_tile<0>(), clear_tile<1>(), clear_tile<2>();
    for (Index k = 0; k < depth; k += kTileSide) {
      Rows b = p.b.from(k, 0);
      if (k + kTileSide > p.depth || kPanelWidth < kWidth) {
        fill_zero(edge, sizeof edge);
        copy_rows(b, min(kTileSide, p.depth - k), kPanelWidth, {edge, kWidth}), b = {edge, kWidth};
      }
      stream_tile<3>(a.data + k, a.stride);
      load_tile<4>(b.data, b.stride), multiply_tiles<0, 3, 4>();
      load_tile<5>(b.data + kTileSide, b.stride), multiply_tiles<1, 3, 5>();
      load_tile<6>(b.data + 2 * kTileSide, b.stride), multiply_tiles<2, 3, 6>();
      for (Index line = 0; line < asked_per_step; ++line) prefetch(p.ahead.data, asked++ * kCacheLine);
    }
    store_tile<0>(sums, kWidth), store_tile<1>(sums + kTileSide, kWidth);
    store_tile<2>(sums + 2 * kTileSide, kWidth);
    for (Index r = 0; r < height; ++r) {
      for (Index i = 0; i < columns; i += kLanes) {
        const Vec earlier = p.addend.data ? load(p.addend[row + r] + i, columns - i) : Vec{};
        store(p.c[row + r] + i, load(sums + r * kWidth + i) + earlier, columns - i);
      }
    }
  }
  release_tiles();
}

}  // namespace

NarrowFormat bfloat16_format() {
  if (has_tiles()) return {narrow_row, multiply_by_tiles, kScaledWords, kGroupRows};
  if (dot_is_faster()) return {narrow_row, multiply<Dot>, kScaledWords};
  return {nullptr, multiply<Widening>, 2 * kScaledWords};
}

}  // namespace fastrl::FASTRL_ISA
