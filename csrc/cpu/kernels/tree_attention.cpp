// Attention over a packed tree. Keys are read where they lie.
#include "cpu/forest.h"
#include "cpu/parallel.h"

namespace fastrl::FASTRL_ISA {
namespace {

Rows head_of(In tensor, Index head) { return {tensor.floats() + head * tensor.stride[1], tensor.stride[0]}; }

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
              const Vec score =
                  queries.sees(key + j, lane) ? load(scores[at + j] + lane) * to_log2 : splat(-kInfinity);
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

}  // namespace fastrl::FASTRL_ISA
