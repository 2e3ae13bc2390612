// Attention over a packed tree, for training.
//
// A block of queries lies along the vector lanes. Softmax then needs no sums across lanes, keys are read
// where they lie, and those that the block cannot see are skipped one by one.
#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/tile.h"

namespace fastrl::FASTRL_ISA {
namespace {

constexpr Index kQueries = 32, kKeys = 64;

Rows head_of(In tensor, Index head) { return {tensor.floats() + head * tensor.stride[1], tensor.stride[0]}; }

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

  FASTRL_INLINE Vec masked(Vec scores, Index key, Index lane) const {
    const Ints query = lane_index() + int(first + lane);
    const Ints back = load_bytes<Ints>(positions + lane) - forest.positions[key];
    const Ints sees = (query >= int(key)) & (query < forest.subtree_end[key]) & (back < int(forest.window));
    return sees ? scores : splat(-kInfinity);
  }
};

}  // namespace

void tree_attention_forward(int threads, In q, In k, In v, In positions, In subtree_end, Out out, Out lse,
                            Index window) {
  const Index heads = q.size[1], size = q.size[2], repeat = heads / k.size[1];
  const Forest forest(positions, subtree_end, window);
  const float to_log2 = kLog2E / __builtin_sqrtf(size);
  const Scratch all_scores(forest.largest * kQueries, threads), blocks(size * kQueries, threads);
  with_team(threads, [&](int thread) {
    const Rows scores{all_scores[thread], kQueries}, block{blocks[thread], kQueries};
    share_uneven(forest.trees * heads, [&](Index task) {
      const Index root = forest.roots[task / heads], head = task % heads;
      const Rows keys = head_of(k, head / repeat), values = head_of(v, head / repeat);
      for (Index first = root; first < forest.end_of(root); first += kQueries) {
        const QueryBlock queries(forest, root, first);
        transpose(head_of(q, head).from(first, 0), queries.count, size, kQueries, block);
        Vec top[kQueries / kLanes], sum[kQueries / kLanes] = {};
        for (Vec& lanes : top) lanes = splat(kLowest);
        const Index seen = queries.for_each_run([&](Index key, Index run, Index at) {
          multiply(run, kQueries, {size, {keys[key], keys.stride, 1}, block, {}, scores.from(at, 0)});
          for (Index j = 0; j < run; ++j) {
            FASTRL_UNROLL
            for (Index lane = 0; lane < kQueries; lane += kLanes) {
              const Vec score = queries.masked(load(scores[at + j] + lane) * to_log2, key + j, lane);
              store(scores[at + j] + lane, score);
              top[lane / kLanes] = max(score, top[lane / kLanes]);
            }
          }
        });
        for (Index j = 0; j < seen; ++j) {
          FASTRL_UNROLL
          for (Index lane = 0; lane < kQueries; lane += kLanes) {
            const Vec weight = exp2(load(scores[j] + lane) - top[lane / kLanes]);
            store(scores[j] + lane, weight);
            sum[lane / kLanes] += weight;
          }
        }
        queries.for_each_run([&](Index key, Index run, Index at) {
          multiply(size, kQueries,
                   {run, {values[key], 1, values.stride}, scores.from(at, 0), at ? block : Rows{}, block});
        });
        for (Index lane = 0; lane < kQueries; lane += kLanes) {
          const Vec share = 1.0f / sum[lane / kLanes];
          for (Index d = 0; d < size; ++d) store(block[d] + lane, load(block[d] + lane) * share);
        }
        transpose(block, size, queries.count, size, head_of(out, head).from(first, 0));
        for (Index i = 0; i < queries.count; ++i)
          lse.floats()[head * forest.tokens + first + i] =
              top[i / kLanes][i % kLanes] + __builtin_log2f(sum[i / kLanes][i % kLanes]);
      }
    });
  });
}

void tree_attention_backward(int threads, In q, In k, In v, In positions, In subtree_end, In out, In lse,
                             In grad_out, Out grad_q, Out grad_k, Out grad_v, Index window) {
  const Index heads = q.size[1], size = q.size[2], kv_heads = k.size[1], repeat = heads / kv_heads;
  const Index padded = round_up(size, kLanes);
  const Forest forest(positions, subtree_end, window);
  const float scale = 1 / __builtin_sqrtf(size);
  // Each query head sums its own key and value gradients, so that no two tasks write the same memory.
  const Scratch by_head(forest.tokens * padded, 2 * heads),
      blocks(max(padded, kKeys) * kQueries, 7 * threads);
  with_team(threads, [&](int thread) {
    const auto buffer = [&](int i, Index stride) { return Rows{blocks[7 * thread + i], stride}; };
    const Rows q_lanes = buffer(0, kQueries), up_lanes = buffer(1, kQueries),
               grad_lanes = buffer(2, kQueries);
    const Rows weights = buffer(3, kQueries), slopes = buffer(4, kQueries), q_rows = buffer(5, padded),
               up_rows = buffer(6, padded);
    share_uneven(forest.trees * heads, [&](Index task) {
      const Index root = forest.roots[task / heads], head = task % heads;
      const Rows keys = head_of(k, head / repeat), values = head_of(v, head / repeat);
      const Rows key_sums{by_head[2 * head], padded}, value_sums{by_head[2 * head + 1], padded};
      fill_zero(key_sums[root], (forest.end_of(root) - root) * padded * 4);
      fill_zero(value_sums[root], (forest.end_of(root) - root) * padded * 4);
      for (Index first = root; first < forest.end_of(root); first += kQueries) {
        const QueryBlock queries(forest, root, first);
        alignas(kCacheLine) float log_sum[kQueries] = {}, mean_slope[kQueries] = {};
        for (Index i = 0; i < queries.count; ++i) {
          Vec dot = {};
          for (Index d = 0; d < size; d += kLanes) {
            const Vec upstream = load(head_of(grad_out, head)[first + i] + d, size - d);
            dot += upstream * load(head_of(out, head)[first + i] + d, size - d);
            store(up_rows[i] + d, upstream);
            store(q_rows[i] + d, load(head_of(q, head)[first + i] + d, size - d));
          }
          mean_slope[i] = sum_lanes(dot);
          log_sum[i] = lse.floats()[head * forest.tokens + first + i];
        }
        transpose(q_rows, queries.count, size, kQueries, q_lanes);
        transpose(up_rows, queries.count, size, kQueries, up_lanes);
        queries.for_each_run([&](Index key, Index run, Index at) {
          multiply(run, kQueries, {size, {keys[key], keys.stride, 1}, q_lanes, {}, weights});
          multiply(run, kQueries, {size, {values[key], values.stride, 1}, up_lanes, {}, slopes});
          for (Index j = 0; j < run; ++j) {
            FASTRL_UNROLL
            for (Index lane = 0; lane < kQueries; lane += kLanes) {
              const Vec score = load(weights[j] + lane) * (scale * kLog2E) - load(log_sum + lane);
              const Vec weight = exp2(queries.masked(score, key + j, lane));
              store(weights[j] + lane, weight);
              store(slopes[j] + lane, weight * scale * (load(slopes[j] + lane) - load(mean_slope + lane)));
            }
          }
          const Rows to_keys = key_sums.from(key, 0), to_values = value_sums.from(key, 0);
          multiply(run, padded, {queries.count, {weights.data, kQueries, 1}, up_rows, to_values, to_values});
          multiply(run, padded, {queries.count, {slopes.data, kQueries, 1}, q_rows, to_keys, to_keys});
          multiply(size, kQueries,
                   {run, {keys[key], 1, keys.stride}, slopes, at ? grad_lanes : Rows{}, grad_lanes});
        });
        transpose(grad_lanes, size, queries.count, size, head_of(grad_q, head).from(first, 0));
      }
    });
    share(forest.tokens, [&](Index token) {
      for (Index part = 0; part < 2 * kv_heads; ++part) {
        const Index kv_head = part / 2;
        for (Index d = 0; d < size; d += kLanes) {
          Vec sum = {};
          for (Index head = kv_head * repeat; head < (kv_head + 1) * repeat; ++head)
            sum += load(by_head[2 * head + part % 2] + token * padded + d);
          store(head_of(part % 2 ? grad_v : grad_k, kv_head)[token] + d, sum, size - d);
        }
      }
    });
  });
}

}  // namespace fastrl::FASTRL_ISA
