// Panels whose 32-bit words hold several weights of successive depth: two bfloat16, or four int8.
#pragma once

#include "cpu/tile.h"

namespace fastrl::FASTRL_ISA {

// Activations get a scale for every so many words, because a few channels are far larger than the rest.
constexpr Index kScaledWords = 16;

// A slab of the weight is used by a whole block of rows while the next slab arrives from memory.
constexpr Index kSlabDepth = 12 * kScaledWords;

// The most words that a row of activations is narrowed to.
constexpr Index narrowed_words(Index columns) { return round_up(columns, 4 * kScaledWords); }

struct NarrowFormat {
  // Prepares a row of x for `depth` words of weight; null if the tile reads x as it is.
  void (*narrow)(const float* x, Index depth, float* words);
  // As multiply_panel. The depth counts words, and `scales` has one number for each column.
  void (*multiply)(Index rows, Index columns, const Product& product, const float* scales);
  Index words_per_run;     // of a prepared row, for kScaledWords of depth
  Index rows = kTileRows;  // that `multiply` takes at most
};

NarrowFormat bfloat16_format();
NarrowFormat int8_format();

}  // namespace fastrl::FASTRL_ISA
