// Attention over the engine's paged cache.
#pragma once

#include "cpu/kernels.h"
#include "cpu/scratch.h"
#include "cpu/tile.h"

namespace fastrl::FASTRL_ISA {

// Planned once for a step, then run in every layer. Rows of `qkv` hold all query, key and value heads.
class PagedAttention {
 public:
  PagedAttention(const Decoder& model, const Step& step, int threads);

  // Norms and rotates one row's queries and keys in place, and writes its keys and values to the cache.
  void append(Index layer, Index row, float* qkv) const;
  // Inside with_team.
  void attend(int thread, Index layer, Rows qkv, Rows out) const;

 private:
  Index position(Index row) const { return step_.positions.as<std::int32_t>()[row]; }
  Index page_id(Index row, Index page) const;
  float* keys(Index row, Index page, Index layer, Index kv_head) const;
  void attend_rows(int thread, Index layer, Index kv_head, Index first, Index end, Rows qkv, Rows out) const;

  const Decoder& model_;
  const Step& step_;
  Index repeat_, padded_size_, context_, blocks_ = 0;
  Scratch block_starts_, scores_, heads_;
};

}  // namespace fastrl::FASTRL_ISA
