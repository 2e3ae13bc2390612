// Neighbouring rows that hold the same page take it as one matrix product, so it is read once. That covers
// the tokens of one prompt, the samples of one group, and prompts that begin alike. Scores are kept whole and
// summed page by page, so a row's result does not depend on its neighbours.
#include "cpu/paged_attention.h"

#include "cpu/layers.h"
#include "cpu/parallel.h"

namespace fastrl::FASTRL_ISA {

constexpr Index kBlockRows = 16;

// Neighbouring queries, and a page that they all read.
struct Visit {
  Index query, queries;
  Index at, slots;  // the page's first position, and how many are written
  float* keys;
};

static Index repeat_of(const Attention& layer) { return layer.heads / max<Index>(1, layer.kv_heads); }
static Index padded_size_of(const Attention& layer) { return layer.cache.size[3] / kPageSize; }
// From one query head to the next, past its gate.
static Index query_stride(const Attention& layer) { return (layer.gated ? 2 : 1) * layer.head_size; }

PagedAttention::PagedAttention(const Decoder& model, const Step& step, int threads)
    : model_(model),
      step_(step),
      most_queries_(kBlockRows *
                    model.layers.largest([](const Layer& layer) { return repeat_of(layer.attention); })),
      context_((step.page_table.size[1] | 1) *
               kPageSize),  // odd, so that rows of scores use different cache sets
      block_starts_(step.tokens.size[0] + 1),
      scores_(most_queries_ * context_, threads),
      heads_(most_queries_ *
                 model.layers.largest([](const Layer& layer) { return padded_size_of(layer.attention); }),
             2 * threads) {
  // A block ends where it is full, or where the next row shares less with it than its own rows did so far.
  const auto common_pages = [&](Index row) {
    Index page = 0;
    while (page * kPageSize <= min(position(row - 1), position(row)) &&
           page_id(step.page_table, row - 1, page) == page_id(step.page_table, row, page))
      ++page;
    return page;
  };
  std::int32_t* starts = reinterpret_cast<std::int32_t*>(block_starts_[0]);
  const Index rows = step.tokens.size[0];
  for (Index row = 0, shared = 0; row < rows; ++row) {
    const Index common = row ? common_pages(row) : 0;
    const bool joins = common > 0 && common >= shared && row - starts[blocks_ - 1] < kBlockRows;
    if (!joins) starts[blocks_++] = row;
    shared = joins ? common : 0;
  }
  starts[blocks_] = rows;
}

Index PagedAttention::page_id(In table, Index row, Index page) const {
  return table.as<std::int32_t>()[step_.sequences.as<std::int32_t>()[row] * table.stride[0] + page];
}

float* PagedAttention::keys(const Attention& layer, Index row, Index page, Index kv_head) const {
  const View& cache = layer.cache;
  return cache.floats() + page_id(table_of(layer), row, page) * cache.stride[0] + kv_head * cache.stride[1];
}

void PagedAttention::append(const Attention& layer, Index row, float* qkv) const {
  const Index size = layer.head_size, padded_size = padded_size_of(layer), rotated = layer.rotation.size[1];
  const Index page = position(row) / kPageSize, slot = position(row) % kPageSize;
  const auto turn = [&](float* x, In norm) {
    if (norm) rms_norm_row(x, norm.floats(), size, model_.eps, x);
    if (rotated) rope_head(x, layer.rotation.floats() + position(row) * rotated, rotated, x);
  };
  for (Index head = 0; head < layer.heads; ++head) turn(qkv + head * query_stride(layer), layer.q_norm);
  for (Index head = 0; head < layer.kv_heads; ++head) {
    float *key = qkv + layer.heads * query_stride(layer) + head * size, *value = key + layer.kv_heads * size;
    float *page_keys = keys(layer, row, page, head), *to = page_keys + (kPageSize + slot) * padded_size;
    turn(key, layer.k_norm);
    for (Index d = 0; d < size; ++d) page_keys[d * kPageSize + slot] = key[d];
    for (Index d = 0; d < padded_size; d += kLanes) store(to + d, load(value + d, size - d));
  }
}

void PagedAttention::attend(int thread, const Attention& layer, Rows qkv, Rows out) const {
  const std::int32_t* starts = reinterpret_cast<std::int32_t*>(block_starts_[0]);
  share_uneven(blocks_ * layer.kv_heads, [&](Index task) {
    const Index block = task / layer.kv_heads;
    attend_rows(thread, layer, task % layer.kv_heads, starts[block], starts[block + 1], qkv, out);
  });
}

// Turns scores [low, high) into softmax weights, zeroes the rest of [begin, end), and returns their sum with
// that of the sink, if there is one. `shift` gets what was taken off the scores.
static float softmax(float* scores, Index begin, Index low, Index high, Index end, const float* sink,
                     float* shift) {
  for (Index i = begin; i < low; ++i) scores[i] = -kInfinity;
  for (Index i = high; i < end; ++i) scores[i] = -kInfinity;
  const Vec floor = splat(sink ? *sink * kLog2E : kLowest);
  Vec top = floor, sum = {};
  for (Index i = begin; i < end; i += kLanes) top = max(load(scores + i), top);
  top = splat(*shift = max_lanes(top));
  for (Index i = begin; i < end; i += kLanes) {
    const Vec weight = exp2(load(scores + i) - top);
    store(scores + i, weight);
    sum += weight;
  }
  return sum_lanes(sum) + (sink ? exp2(floor - top)[0] : 0);
}

void PagedAttention::attend_rows(int thread, const Attention& layer, Index kv_head, Index first, Index end,
                                 Rows qkv, Rows out) const {
  const Index size = layer.head_size, window = layer.window;
  const Index repeat = repeat_of(layer), padded_size = padded_size_of(layer);
  In table = table_of(layer);
  const Rows scores{scores_[thread], context_}, queries{heads_[2 * thread], padded_size},
      sums{heads_[2 * thread + 1], padded_size};
  const auto oldest = [&](Index row) { return window ? max<Index>(0, position(row) + 1 - window) : 0; };
  const auto reads = [&](Index row, Index page) {
    return page >= oldest(row) / kPageSize && page <= position(row) / kPageSize;
  };
  const auto head_of = [&](Index query) { return kv_head * repeat + query % repeat; };
  const auto query_at = [&](Index query) {
    return qkv[first + query / repeat] + head_of(query) * query_stride(layer);
  };
  Index first_page = INT32_MAX, last_page = 0;
  for (Index row = first; row < end; ++row) {
    first_page = min(first_page, oldest(row) / kPageSize);
    last_page = max(last_page, position(row) / kPageSize);
  }
  // Calls body(visit, the next one's keys or null). Pages lie anywhere, so the hardware cannot fetch ahead.
  const auto for_each_page = [&](auto body) {
    Visit visit = {};
    for (Index page = first_page; page <= last_page; ++page) {
      for (Index row = first, next; row < end; row = next) {
        next = row + 1;
        if (!reads(row, page)) continue;
        Index newest = position(row);
        for (; next < end && reads(next, page) && page_id(table, next, page) == page_id(table, row, page);
             ++next)
          newest = max(newest, position(next));
        float* upcoming = keys(layer, row, page, kv_head);
        if (visit.keys) body(visit, upcoming);
        visit = {(row - first) * repeat, (next - row) * repeat, page * kPageSize,
                 min(kPageSize, newest + 1 - page * kPageSize), upcoming};
      }
    }
    body(visit, nullptr);
  };

  const Index count = (end - first) * repeat, values_at = kPageSize * padded_size;
  const float to_log2 = kLog2E * layer.scale;
  for (Index query = 0; query < count; ++query)
    for (Index d = 0; d < size; d += kLanes)
      store(queries[query] + d, load(query_at(query) + d, size - d) * to_log2);
  const float* first_values = keys(layer, first, oldest(first) / kPageSize, kv_head) + values_at;
  for_each_page([&](const Visit& v, const float* next) {
    multiply(v.queries, kPageSize,
             {size, {queries[v.query], padded_size, 1}, {v.keys, kPageSize}, {}, scores.from(v.query, v.at)},
             next ? next : first_values);
  });

  fill_zero(sums.data, count * padded_size * 4);
  for (Index query = 0; query < count; ++query) {
    const Index row = first + query / repeat, low = oldest(row), high = position(row) + 1;
    const float* sink = layer.sinks ? layer.sinks.floats() + head_of(query) : nullptr;
    float top;
    queries[query][0] =
        softmax(scores[query], low - low % kPageSize, low, high, round_up(high, kPageSize), sink, &top);
    const Index slot = step_.slots && layer.lse ? step_.slots.as<std::int32_t>()[row] : -1;
    if (slot >= 0)
      layer.lse.floats()[slot * layer.lse.stride[0] + head_of(query)] =
          top + __builtin_log2f(queries[query][0]);
  }
  // Only written slots take part: the others may hold a NaN from the page's last owner.
  for_each_page([&](const Visit& v, const float* next) {
    const Rows sum = sums.from(v.query, 0);
    multiply(v.queries, padded_size,
             {v.slots, {scores[v.query] + v.at, context_, 1}, {v.keys + values_at, padded_size}, sum, sum},
             next ? next + values_at : nullptr);
  });
  for (Index query = 0; query < count; ++query) {
    const float share = 1 / queries[query][0];
    float* to = out[first + query / repeat] + head_of(query) * size;
    for (Index d = 0; d < size; d += kLanes) {
      const Vec result = load(sums[query] + d) * share;
      store(to + d, layer.gated ? result * sigmoid(load(query_at(query) + size + d, size - d)) : result,
            size - d);
    }
  }
}

}  // namespace fastrl::FASTRL_ISA
