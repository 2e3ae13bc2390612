// The gradients of attention over a packed tree.
//
// All the heads that read one key head take a block of queries together, so that a run of keys and of their
// gradients is fetched once for them all.
#include <initializer_list>

#include "cpu/bfloat16_instructions.h"
#include "cpu/forest.h"
#include "cpu/matmul.h"
#include "cpu/parallel.h"

namespace fastrl::FASTRL_ISA {
namespace {

// Rounds both to bfloat16, as the halves of each word.
FASTRL_INLINE Vec paired(Vec low, Vec high) {
  return (Vec)(((Bits)low + 0x8000) >> 16 | (((Bits)high + 0x8000) & 0xffff0000));
}

// Makes the operands of products. If `halved`, the second half of the depth shares words with the first.
struct Operands {
  bool halved;

  Index words(Index depth) const { return halved ? ceil_div(depth, 2) : depth; }

  // The depth runs along each row.
  Rows along(Rows x, Index rows, Index depth, Rows to) const {
    if (!halved) return x;
    for (Index row = 0; row < rows; ++row)
      for (Index i = 0; i < depth / 2; i += kLanes)
        store(to[row] + i, paired(load(x[row] + i), load(x[row] + depth / 2 + i)));
    return to;
  }

  // The depth runs down the rows.
  Rows down(Rows x, Index depth, Index columns, Rows to) const {
    if (!halved) return x;
    for (Index row = 0, other = words(depth); row < words(depth); ++row, ++other)
      for (Index i = 0; i < columns; i += kLanes)
        store(to[row] + i, paired(load(x[row] + i), other < depth ? load(x[other] + i) : Vec{}));
    return to;
  }

  void product(Index rows, Index columns, Product p) const {
    p.depth = words(p.depth);
    halved ? multiply_pairs(rows, columns, p) : multiply(rows, columns, p);
  }
};

Strided as_is(Rows x) { return {x.data, x.stride, 1}; }
Strided turned(Rows x) { return {x.data, 1, x.stride}; }

// One head of some tokens as float32, padded with zeros.
void read(In tensor, Index head, Index first, Index count, Index padded, Rows to) {
  with_elements(tensor, [&](const auto* data) {
    for (Index i = 0; i < count; ++i) {
      const auto* row = data + (first + i) * tensor.stride[0] + head * tensor.stride[1];
      for (Index d = 0; d < padded; d += kLanes) store(to[i] + d, load(row + d, tensor.size[2] - d));
    }
  });
}

void write(Rows from, Index head, Index first, Index count, Out tensor) {
  with_elements(tensor, [&](auto* data) {
    for (Index i = 0; i < count; ++i) {
      auto* row = data + (first + i) * tensor.stride[0] + head * tensor.stride[1];
      for (Index d = 0; d < tensor.size[2]; d += kLanes)
        store(row + d, load(from[i] + d), tensor.size[2] - d);
    }
  });
}

}  // namespace

void tree_attention_backward(int threads, In q, In k, In v, In positions, In subtree_end, In out, In lse,
                             In grad_out, Out grad_q, Out grad_k, Out grad_v, Index window) {
  const Operands as{q.dtype == DType::kBFloat16 && dot_is_faster()};
  const Index heads = q.size[1], size = q.size[2], kv_heads = k.size[1], repeat = heads / kv_heads;
  const Index padded = round_up(size, as.halved ? 2 * kLanes : kLanes), wide = repeat * kQueries;
  const Forest forest(positions, subtree_end, window);
  const float scale = 1 / __builtin_sqrtf(size);
  // A tree's blocks are dealt to an even number of tasks. Each has its own sums, so none waits for another.
  const Index parts = repeat + heads % 2, tasks = kv_heads * parts;
  const Scratch sums(forest.tokens * padded, 2 * tasks);
  constexpr Index kBuffers = 13;
  const Scratch buffers(max(max(wide, padded), kKeys) * spread(max(wide, padded)), kBuffers * threads);
  with_team(threads, [&](int thread) {
    Index taken = kBuffers * thread;
    const auto buffer = [&](Index columns) { return Rows{buffers[taken++], spread(columns)}; };
    const Rows q_rows = buffer(padded), up_rows = buffer(padded), q_words = buffer(padded),
               up_words = buffer(padded), keys = buffer(padded), values = buffer(padded);
    const Rows q_lanes = buffer(wide), up_lanes = buffer(wide), grad_lanes = buffer(wide),
               weights = buffer(wide), slopes = buffer(wide), by_query = buffer(wide);
    const Rows spare = buffer(max(wide, padded));
    float *log_sum = by_query[0], *mean_slope = by_query[1];

    const auto block = [&](const QueryBlock& queries, Index kv_head, Rows key_sums, Rows value_sums) {
      const Index first = queries.first, count = queries.count;
      for (Index at = 0, head = kv_head * repeat; at < wide; at += kQueries, ++head) {
        read(q, head, first, count, padded, q_rows.from(at, 0));
        read(grad_out, head, first, count, padded, up_rows.from(at, 0));
        read(out, head, first, count, padded, spare);
        for (Rows rows : {q_rows, up_rows}) fill_zero(rows[at + count], (kQueries - count) * rows.stride * 4);
        for (Index i = 0; i < kQueries; ++i) {
          Vec dot = {};
          for (Index d = 0; i < count && d < padded; d += kLanes)
            dot += load(up_rows[at + i] + d) * load(spare[i] + d);
          mean_slope[at + i] = sum_lanes(dot);
          log_sum[at + i] = i < count ? lse.floats()[head * forest.tokens + first + i] : 0;
        }
      }
      transpose(as.along(q_rows, wide, padded, spare), wide, as.words(padded), wide, q_lanes);
      transpose(as.along(up_rows, wide, padded, spare), wide, as.words(padded), wide, up_lanes);
      const Rows q_down = as.down(q_rows, wide, padded, q_words),
                 up_down = as.down(up_rows, wide, padded, up_words);
      queries.for_each_run([&](Index key, Index run, Index seen) {
        read(k, kv_head, key, run, padded, keys), read(v, kv_head, key, run, padded, values);
        as.product(run, wide, {padded, as_is(as.along(keys, run, padded, spare)), q_lanes, {}, weights});
        as.product(run, wide, {padded, as_is(as.along(values, run, padded, spare)), up_lanes, {}, slopes});
        for (Index j = 0; j < run; ++j) {
          for (Index lane = 0; lane < kQueries; lane += kLanes) {
            const Ints sees = queries.sees(key + j, lane);
            for (Index i = lane; i < wide; i += kQueries) {
              const Vec score = load(weights[j] + i) * (scale * kLog2E) - load(log_sum + i);
              const Vec weight = exp2(sees ? score : splat(-kInfinity));
              store(weights[j] + i, weight);
              store(slopes[j] + i, weight * scale * (load(slopes[j] + i) - load(mean_slope + i)));
            }
          }
        }
        const Rows to_keys = key_sums.from(key, 0), to_values = value_sums.from(key, 0);
        as.product(run, padded,
                   {wide, as_is(as.along(weights, run, wide, spare)), up_down, to_values, to_values});
        as.product(run, padded, {wide, as_is(as.along(slopes, run, wide, spare)), q_down, to_keys, to_keys});
        as.product(size, wide,
                   {run, turned(as.down(keys, run, padded, values)), as.down(slopes, run, wide, spare),
                    seen ? grad_lanes : Rows{}, grad_lanes});
      });
      transpose(grad_lanes, size, wide, padded, q_rows);
      for (Index i = 0; i < repeat; ++i)
        write(q_rows.from(i * kQueries, 0), kv_head * repeat + i, first, count, grad_q);
    };

    share_uneven(forest.trees * tasks, [&](Index index) {
      const Index root = forest.roots[index / tasks], end = forest.end_of(root), task = index % tasks;
      const Rows key_sums{sums[2 * task], padded}, value_sums{sums[2 * task + 1], padded};
      for (Rows rows : {key_sums, value_sums}) fill_zero(rows[root], (end - root) * padded * 4);
      for (Index first = root + task % parts * kQueries; first < end; first += parts * kQueries)
        block({forest, root, first}, task / parts, key_sums, value_sums);
    });
    share(forest.tokens, [&](Index token) {
      for (Index kind = 0; kind < 2 * kv_heads; ++kind) {
        const Index kv_head = kind / 2;
        for (Index d = 0; d < padded; d += kLanes) {
          Vec sum = {};
          for (Index task = kv_head * parts; task < (kv_head + 1) * parts; ++task)
            sum += load(sums[2 * task + kind % 2] + token * padded + d);
          store(spare[0] + d, sum);
        }
        write(spare, kv_head, token, 1, kind % 2 ? grad_v : grad_k);
      }
    });
  });
}

}  // namespace fastrl::FASTRL_ISA
