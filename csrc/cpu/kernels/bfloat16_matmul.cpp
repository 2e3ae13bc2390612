// Products by the CPU's bfloat16 instructions. Both sides are packed into words of two values, deep first.
#include "cpu/bfloat16_instructions.h"
#include "cpu/kernels.h"
#include "cpu/strips.h"

namespace fastrl::FASTRL_ISA {
namespace {

constexpr Index kStagedRows = 32;  // of A at a time
constexpr Index kSide = 16;        // of an AMX tile

FASTRL_INLINE Bits halves(const BFloat16* from, Index count) {
  return count >= kLanes ? widen(load_bytes<Halves>(from)) : (Bits)load(from, count) >> 16;
}
template <class T>
FASTRL_INLINE Bits halves(const T* from, Index count) {
  return round_to_bfloat16(load(from, count));
}

// Each row of a [rows, depth] matrix as `words` words, padded with zeros.
void words_along(const View& m, Index words, Rows to) {
  const Index depth = m.size[1];
  with_elements(m, [&](const auto* data) {
    for (Index row = 0; row < m.size[0]; ++row) {
      const auto* from = data + row * m.stride[0];
      BFloat16* line = reinterpret_cast<BFloat16*>(to[row]);
      if (m.stride[1] != 1) {
        for (Index k = 0; k < depth; ++k) store(line + k, splat(load_one(from + k * m.stride[1])), 1);
      } else if (m.dtype == DType::kBFloat16) {
        if (depth) __builtin_memcpy(line, from, depth * 2);
      } else {
        for (Index k = 0; k < depth; k += kLanes) store(line + k, load(from + k, depth - k), depth - k);
      }
      fill_zero(line + depth, (2 * words - depth) * 2);
    }
  });
}

// A [depth, columns] matrix as panels [words][kWidth], padded with zeros. `turned` has room for kWidth rows.
template <Index kWidth>
void words_across(const View& m, Index words, float* panels, float* turned) {
  const Index depth = m.size[0], columns = m.size[1], stride = m.stride[0];
  if (m.stride[1] != 1) {
    for (Index first = 0; first < columns; first += kWidth) {
      const Index count = min(kWidth, columns - first);
      words_along(row_range(transposed(m), first, count), words, {turned, spread(words)});
      transpose({turned, spread(words)}, count, words, kWidth, {panels + first * words, kWidth});
    }
    return;
  }
  with_elements(m, [&](const auto* data) {
    for (Index k = 0; k < 2 * words; k += 2) {
      const auto *low = data + min(k, depth) * stride, *high = data + min(k + 1, depth) * stride;
      const Index lows = k < depth ? columns : 0, highs = k + 1 < depth ? columns : 0;
      prefetch_below(low, m), prefetch_below(high, m);
      for (Index first = 0; first < columns; first += kWidth) {
        FASTRL_UNROLL
        for (Index lane = 0; lane < kWidth; lane += kLanes) {
          const Index i = first + lane;
          store(panels + first * words + k / 2 * kWidth + lane,
                (Vec)(halves(low + i, lows - i) | halves(high + i, highs - i) << 16));
        }
      }
    }
  });
}

struct Pairs : DotAdd {
  static constexpr DType kDType = DType::kBFloat16;
  static constexpr Index kValues = 2;

  static void rows(const View& m, Rows to) { words_along(m, ceil_div(m.size[1], 2), to); }
  static void panel(const View& m, float* to) {
    const Index words = ceil_div(m.size[0], 2);
    words_across<kRowBlock>(m, words, to, to + words * kRowBlock);
  }
};

// Two by two tiles of sums, which leaves two tiles for each side.
struct ByTiles {
  static constexpr Index kWidth = 2 * kSide;

  static void multiply(Index rows, Index columns, const Product& p) {
    alignas(kCacheLine) static const float zeros[kWidth] = {};
    alignas(kCacheLine) float ragged[kWidth * kWidth];
    const bool whole = rows == kWidth && columns == kWidth;
    const Rows start = whole && p.addend.data ? p.addend : Rows{const_cast<float*>(zeros), 0};
    const Rows c = whole ? p.c : Rows{ragged, kWidth};
    load_tile<0>(start[0], start.stride), load_tile<1>(start[0] + kSide, start.stride);
    load_tile<2>(start[kSide], start.stride), load_tile<3>(start[kSide] + kSide, start.stride);
    for (Index k = 0; k < p.depth; k += kSide) {
      load_tile<4>(p.a.from(0, k).data, p.a.row_stride), load_tile<6>(p.b[k], kWidth);
      multiply_tiles<0, 4, 6>();
      load_tile<7>(p.b[k] + kSide, kWidth);
      multiply_tiles<1, 4, 7>();
      load_tile<5>(p.a.from(kSide, k).data, p.a.row_stride);
      multiply_tiles<2, 5, 6>(), multiply_tiles<3, 5, 7>();
    }
    store_tile<0>(c[0], c.stride), store_tile<1>(c[0] + kSide, c.stride);
    store_tile<2>(c[kSide], c.stride), store_tile<3>(c[kSide] + kSide, c.stride);
    for (Index r = 0; r < rows && !whole; ++r)
      for (Index i = 0; i < columns; ++i) p.c[r][i] = c[r][i] + (p.addend.data ? p.addend[r][i] : 0.0f);
  }
};

void multiply_by_tiles(const View& a, const View& b, Rows addend, Rows c, float* scratch) {
  constexpr Index kWidth = ByTiles::kWidth;
  const Index rows = a.size[0], columns = b.size[1], words = round_up(ceil_div(a.size[1], 2), kSide);
  const Rows strip{scratch + kBlockWords, spread(words)};
  float *panels = scratch, *turned = strip[kStagedRows];
  words_across<kWidth>(b, words, panels, turned);
  for (Index row = 0; row < rows; row += kStagedRows) {
    const Index height = min(kStagedRows, rows - row);
    if (a.stride[0] == 1 && a.stride[1] != 1) {
      words_across<kStagedRows>(transposed(row_range(a, row, height)), words, turned, nullptr);
      transpose({turned, kStagedRows}, words, height, words, strip);
    } else {
      words_along(row_range(a, row, height), words, strip);
    }
    fill_zero(strip[height], (kStagedRows - height) * strip.stride * 4);
    for (Index first = 0; first < columns; first += kWidth)
      ByTiles::multiply(height, min(kWidth, columns - first),
                        {words,
                         {strip.data, strip.stride, 1},
                         {panels + first * words, kWidth},
                         addend.from(row, first),
                         c.from(row, first)});
  }
}

}  // namespace

const char* bfloat16_instructions() {
  return has_tiles() ? "AMX" : !has_dot() ? "" : kLanes == 16 ? "AVX-512 BF16" : "Arm BF16";
}

void multiply_block_in_bfloat16(const View& a, const View& b, Index columns, Rows addend, Rows c,
                                float* scratch) {
  if (has_tiles()) {
    claim_tiles();
    multiply_by_tiles(a, b, addend, c, scratch);
    return release_tiles();
  }
  words_across<kPanelWidth>(b, ceil_div(a.size[1], 2), scratch, scratch + kBlockWords);
  multiply_strips<Pairs>(a, scratch, columns, addend, c, scratch + kBlockWords);
}

}  // namespace fastrl::FASTRL_ISA
