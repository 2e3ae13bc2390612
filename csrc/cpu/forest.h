// A packed tree as attention walks it, for training.
//
// A block of queries lies along the vector lanes. Softmax then needs no sums across lanes, and keys that the
// block cannot see are skipped one by one.
#pragma once

#include "cpu/kernels.h"
#include "cpu/scratch.h"
#include "cpu/tile.h"

namespace fastrl::FASTRL_ISA {

constexpr Index kQueries = 32, kKeys = 64;

struct Forest {
  const std::int32_t *positions, *subtree_end;
  Index window, tokens, trees = 0, largest = 0;
  Scratch storage;
  std::int32_t* roots;

  Forest(In positions, In ends, Index window)
      : positions(positions.as<std::int32_t>()),
        subtree_end(ends.as<std::int32_t>()),
        window(window ? min<Index>(window, INT32_MAX) : INT32_MAX),
        tokens(ends.size[0]),
        storage(tokens + 1),
        roots(reinterpret_cast<std::int32_t*>(storage[0])) {
    for (Index root = 0; root < tokens; root = end_of(root)) {
      roots[trees++] = root;
      largest = max(largest, end_of(root) - root);
    }
  }

  Index end_of(Index token) const { return min(tokens, max<Index>(token + 1, subtree_end[token])); }
};

// Up to kQueries consecutive tokens of one tree.
struct QueryBlock {
  const Forest& forest;
  Index root, first, count, lowest = INT32_MAX;
  alignas(kCacheLine) std::int32_t positions[kQueries] = {};

  QueryBlock(const Forest& forest, Index root, Index first)
      : forest(forest), root(root), first(first), count(min(kQueries, forest.end_of(root) - first)) {
    for (Index i = 0; i < count; ++i) lowest = min<Index>(lowest, positions[i] = forest.positions[first + i]);
  }

  // Calls body(key, size, seen) on each run of keys that some query may see; `seen` counts the earlier keys.
  template <class Body>
  Index for_each_run(Body body) const {
    const auto visible = [&](Index key) {
      return forest.end_of(key) > first && lowest - forest.positions[key] < forest.window;
    };
    Index seen = 0;
    for (Index key = root; key < first + count;) {
      Index size = 0;
      while (size < kKeys && key + size < first + count && visible(key + size)) ++size;
      if (size) body(key, size, seen);
      seen += size;
      key = size ? key + size : forest.end_of(key) > first ? key + 1 : forest.end_of(key);
    }
    return seen;
  }

  // Which of the queries from `lane` on see this key.
  FASTRL_INLINE Ints sees(Index key, Index lane) const {
    const Ints query = lane_index() + int(first + lane);
    const Ints back = load_bytes<Ints>(positions + lane) - forest.positions[key];
    return (query >= int(key)) & (query < forest.subtree_end[key]) & (back < int(forest.window));
  }
};

}  // namespace fastrl::FASTRL_ISA
