// Products by the CPU's bfloat16 instructions. Both sides are packed into words of two values, deep first.
#include "cpu/bfloat16_instructions.h"
#include "cpu/kernels.h"
#include "cpu/strips.h"

namespace fastrl::FASTRL_ISA {
namespace {

constexpr Index kSquare = 2 * kTileSide;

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

// Asks for the cache lines of a matrix in the order of memory, spread over a number of steps.
class Fetcher {
 public:
  Fetcher(View m, Index steps) {
    if (m.stride[1] != 1) m = transposed(m);
    const Index element = m.dtype == DType::kFloat32 ? 4 : 2;
    data_ = m.data, stride_ = m.stride[0] * element, length_ = m.size[1] * element;
    rows_ = m.data && length_ && m.stride[1] == 1 ? m.size[0] : 0;
    lines_ = ceil_div(rows_ * ceil_div(length_, kCacheLine), max<Index>(1, steps));
  }

  FASTRL_INLINE void step() {
    for (Index line = 0; line < lines_ && row_ < rows_; ++line) {
      prefetch(data_, row_ * stride_ + at_);
      if ((at_ += kCacheLine) >= length_) at_ = 0, ++row_;
    }
  }

 private:
  const void* data_;
  Index stride_, length_, rows_, lines_, row_ = 0, at_ = 0;
};

// Two by two tiles of sums, which leaves two tiles for each side. `meanwhile` runs at each step of depth.
template <class Work>
FASTRL_INLINE void multiply_square(Index rows, Index columns, const Product& p, Work meanwhile) {
  alignas(kCacheLine) float ragged[kSquare * kSquare];
  const bool whole = rows == kSquare && columns == kSquare;
  const Rows c = whole ? p.c : Rows{ragged, kSquare}, start = whole ? p.addend : c;
  if (p.addend.data) {
    // At an edge too the sums start from the addend, so that they round as they would anywhere else.
    if (!whole) copy_rows(p.addend, rows, columns, c);
    load_tile<0>(start[0], start.stride), load_tile<1>(start[0] + kTileSide, start.stride);
    load_tile<2>(start[kTileSide], start.stride), load_tile<3>(start[kTileSide] + kTileSide, start.stride);
  } else {
    clear_tile<0>(), clear_tile<1>(), clear_tile<2>(), clear_tile<3>();
  }
  for (Index k = 0; k < p.depth; k += kTileSide) {
    load_tile<4>(p.a.from(0, k).data, p.a.row_stride), stream_tile<6>(p.b[k], kSquare);
    multiply_tiles<0, 4, 6>();
    stream_tile<7>(p.b[k] + kTileSide, kSquare);
    multiply_tiles<1, 4, 7>();
    load_tile<5>(p.a.from(kTileSide, k).data, p.a.row_stride);
    multiply_tiles<2, 5, 6>(), multiply_tiles<3, 5, 7>();
    meanwhile();
  }
  store_tile<0>(c[0], c.stride), store_tile<1>(c[0] + kTileSide, c.stride);
  store_tile<2>(c[kTileSide], c.stride), store_tile<3>(c[kTileSide] + kTileSide, c.stride);
  if (!whole) copy_rows(c, rows, columns, p.c);
}

// Up to kSquare rows of A as tiles read them: where they lie if that will do, and otherwise in `staged`.
Rows strip_of(const View& a, Index words, bool reused, Rows staged) {
  const Index rows = a.size[0];
  const bool whole = a.dtype == DType::kBFloat16 && rows == kSquare && a.size[1] == 2 * words;
  const bool aligned = (reinterpret_cast<std::uintptr_t>(a.data) | a.stride[0] * 2) % kCacheLine == 0;
  // Rows that lie a multiple of 512 bytes apart would evict one another before they are read again.
  if (whole && aligned && a.stride[1] == 1 && (!reused || a.stride[0] % 256))
    return {a.floats(), a.stride[0] / 2};
  if (a.stride[0] == 1 && a.stride[1] != 1) {
    words_across<kSquare>(transposed(a), words, staged[kSquare], nullptr);
    transpose({staged[kSquare], kSquare}, words, rows, words, staged);
  } else {
    words_along(a, words, staged);
  }
  fill_zero(staged[rows], (kSquare - rows) * staged.stride * 4);
  return staged;
}

void multiply_by_tiles(const View& a, const View& b, Rows addend, Rows c, float* scratch) {
  const Index rows = a.size[0], columns = b.size[1], words = round_up(ceil_div(a.size[1], 2), kTileSide);
  const Index steps = ceil_div(columns, kSquare) * words / kTileSide;
  const Rows staged{scratch + kBlockWords, spread(words)};
  words_across<kSquare>(b, words, scratch, staged[kSquare]);
  for (Index row = 0; row < rows; row += kSquare) {
    const Index height = min(kSquare, rows - row), next = row + height, more = min(kSquare, rows - next);
    const Rows strip = strip_of(row_range(a, row, height), words, columns > 3 * kSquare, staged);
    Fetcher next_a(row_range(a, more ? next : 0, more), steps),
        next_c(as_matrix(c.from(more ? next : 0, 0), more, columns), steps);
    for (Index first = 0; first < columns; first += kSquare)
      multiply_square(height, min(kSquare, columns - first),
                      {words,
                       {strip.data, strip.stride, 1},
                       {scratch + first * words, kSquare},
                       addend.from(row, first),
                       c.from(row, first)},
                      [&] { next_a.step(), next_c.step(); });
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
