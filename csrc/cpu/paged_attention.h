// Attention over the engine's paged cache.
#pragma once

#include "cpu/decoder.h"
#include "cpu/kernels.h"
#include "cpu/scratch.h"
#include "cpu/tile.h"

namespace fastrl::FASTRL_ISA {

// Planned once for a step, then run in every layer. Rows of `qkv` hold all query, key and value heads.
class PagedAttention {
 public:
  PagedAttention(const Decoder& model, const Step& step, int threads);

  // Norms and rotates one row's queries and keys in place, and writes its keys and values to the cache.
  void append(const Attention& layer, Index row, float* qkv) const;
  // Inside with_team.
  void attend(int thread, const Attention& layer, Rows qkv, Rows out) const;

 private:
  Index position(Index row) const { return step_.positions.as<std::int32_t>()[row]; }
  Index page_id(In table, Index row, Index page) const;
  In table_of(const Attention& layer) const { return layer.sliding ? step_.window_table : step_.page_table; }
  float* keys(const Attention& layer, Index row, Index page, Index kv_head) const;
  void attend_rows(int thread, const Attention& layer, Index kv_head, Index first, Index end, Rows qkv,
                   Rows out) const;

  const Decoder& model_;
  const Step& step_;
  Index most_queries_, context_, blocks_ = 0;
  Scratch block_starts_, scores_, heads_;
};

}  // namespace fastrl::FASTRL_ISA
