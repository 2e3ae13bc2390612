// One block of a large product: each strip of A in turn passes along the packed panels of B.
#pragma once

#include "cpu/matmul.h"
#include "cpu/tile_parts.h"

namespace fastrl::FASTRL_ISA {

// Asks for the dense row that lies some way below `row`, since the hardware does not follow long strides.
template <class T>
FASTRL_INLINE void prefetch_below(const T* row, const View& m) {
  for (Index line = 0; line < m.size[1] * Index(sizeof(T)) + kCacheLine - 1; line += kCacheLine)
    prefetch(row, 16 * m.stride[0] * sizeof(T) + line);
}

// A Format has kValues numbers of kDType in a 32-bit word, and combines words with a sum. It makes the words
// of A with `rows` if A's rows are dense, and otherwise with `panel`, from kRowBlock of them turned.
template <class Format>
void multiply_strips(const View& a, float* panels, Index columns, Rows addend, Rows c, float* staged) {
  const Index rows = a.size[0], words = ceil_div(a.size[1], Format::kValues);
  const Index element = a.dtype == DType::kFloat32 ? 4 : 2, row_bytes = a.stride[0] * element;
  const bool dense = a.stride[1] == 1;
  const bool whole = (reinterpret_cast<std::uintptr_t>(a.data) | row_bytes | a.size[1] * element) % 4 == 0;
  // Rows that lie a multiple of 4 KiB apart would evict one another from the cache.
  const bool in_place = dense && a.dtype == Format::kDType && whole && row_bytes % 4096;
  const Index asked_per_tile = ceil_div(kTileRows, ceil_div(columns, kPanelWidth));
  for (Index row = 0; row < rows; row += kTileRows) {
    const Index height = min<Index>(kTileRows, rows - row);
    Strided strip{staged + row % kRowBlock, 1, kRowBlock};
    if (in_place) {
      strip = {row_range(a, row, height).floats(), row_bytes / 4, 1};
    } else if (dense) {
      Format::rows(row_range(a, row, height), {staged, spread(words)});
      strip = {staged, spread(words), 1};
    } else if (row % kRowBlock == 0) {
      Format::panel(transposed(row_range(a, row, min(kRowBlock, rows - row))), staged);
    }
    // The tiles of a strip ask for the rows of the next, a few each.
    Index next = row + kTileRows;
    const Index last = dense ? min(rows, next + kTileRows) : 0;
    for (Index column = 0; column < columns; column += kPanelWidth, next += asked_per_tile) {
      Lookahead ahead;
      if (next < last)
        ahead = {row_range(a, next, 1).data, element * Format::kValues, min(asked_per_tile, last - next),
                 row_bytes};
      multiply_strip<Format>(height, min<Index>(kPanelWidth, columns - column),
                             {words,
                              strip,
                              {panels + column * words, kPanelWidth},
                              addend.from(row, column),
                              c.from(row, column),
                              ahead});
    }
  }
}

}  // namespace fastrl::FASTRL_ISA
