// bfloat16 weights: by the dot-product instruction where there is one, and widened to float32 elsewhere.
#include "cpu/bfloat16_instructions.h"
#include "cpu/narrow.h"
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

void narrow_row(const float* x, Index depth, float* words) {
  for (Index i = 0; i < 2 * depth; i += kLanes)
    store(reinterpret_cast<BFloat16*>(words) + i, load(x + i, 2 * depth - i));
}

template <class Tile>
void multiply(Index rows, Index columns, const Product& product, const float*) {
  run_tile<Tile>(TileRows{}, rows, product, columns);
}

}  // namespace

NarrowFormat bfloat16_format() {
  if (dot_is_faster()) return {narrow_row, multiply<Dot>, kScaledWords};
  return {nullptr, multiply<Widening>, 2 * kScaledWords};
}

}  // namespace fastrl::FASTRL_ISA
