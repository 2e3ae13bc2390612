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

PagedAttention::PagedAttention(const Decoder& model, const Step& step, int threads)
    : model_(model),
      step_(step),
      repeat_(model.heads / model.kv_heads),
      padded_size_(model.cache.size[4] / kPageSize),
      context_((step.page_table.size[1] | 1) *
               kPageSize),  // odd, so that rows of scores use different cache sets
      block_starts_(step.tokens.size[0] + 1),
      scores_(kBlockRows * repeat_ * context_, threads),
      heads_(kBlockRows * repeat_ * padded_size_, 2 * threads) {
  // A block ends where it is full, or where the next row shares less with it than its own rows did so far.
  const auto common_pages = [&](Index row) {
    Index page = 0;
    while (page * kPageSize <= min(position(row - 1), position(row)) &&
           page_id(row - 1, page) == page_id(row, page))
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

Index PagedAttention::page_id(Index row, Index page) const {
  const View& table = step_.page_table;
  return table.as<std::int32_t>()[step_.sequences.as<std::int32_t>()[row] * table.stride[0] + page];
}

float* PagedAttention::keys(Index row, Index page, Index layer, Index kv_head) const {
  const View& cache = model_.cache;
  return cache.floats() + page_id(row, page) * cache.stride[0] + layer * cache.stride[1] +
         kv_head * cache.stride[2];
}

void PagedAttention::append(Index layer, Index row, float* qkv) const {
  const Index size = model_.head_size, page = position(row) / kPageSize, slot = position(row) % kPageSize;
  const float* rotation = model_.rotation.floats() + position(row) * size;
  for (Index head = 0; head < model_.heads + model_.kv_heads; ++head) {
    float* x = qkv + head * size;
    In norm = head < model_.heads ? model_.q_norm : model_.k_norm;
    if (norm) rms_norm_row(x, norm.floats() + layer * size, size, model_.eps, x);
    rope_head(x, rotation, size, 1, x);
  }
  for (Index head = 0; head < model_.kv_heads; ++head) {
    const float *key = qkv + (model_.heads + head) * size, *value = key + model_.kv_heads * size;
    float *page_keys = keys(row, page, layer, head), *to = page_keys + (kPageSize + slot) * padded_size_;
    for (Index d = 0; d < size; ++d) page_keys[d * kPageSize + slot] = key[d];
    for (Index d = 0; d < padded_size_; d += kLanes) store(to + d, load(value + d, size - d));
  }
}

void PagedAttention::attend(int thread, Index layer, Rows qkv, Rows out) const {
  const std::int32_t* starts = reinterpret_cast<std::int32_t*>(block_starts_[0]);
  share_uneven(blocks_ * model_.kv_heads, [&](Index task) {
    const Index block = task / model_.kv_heads;
    attend_rows(thread, layer, task % model_.kv_heads, starts[block], starts[block + 1], qkv, out);
  });
}

// Turns scores [low, high) into softmax weights, zeroes the rest of [begin, end), and returns their sum.
static float softmax(float* scores, Index begin, Index low, Index high, Index end) {
  for (Index i = begin; i < low; ++i) scores[i] = -kInfinity;
  for (Index i = high; i < end; ++i) scores[i] = -kInfinity;
  Vec top = splat(kLowest), sum = {};
  for (Index i = begin; i < end; i += kLanes) top = max(load(scores + i), top);
  top = splat(max_lanes(top));
  for (Index i = begin; i < end; i += kLanes) {
    const Vec weight = exp2(load(scores + i) - top);
    store(scores + i, weight);
    sum += weight;
  }
  return sum_lanes(sum);
}

void PagedAttention::attend_rows(int thread, Index layer, Index kv_head, Index first, Index end, Rows qkv,
                                 Rows out) const {
  const Index size = model_.head_size, window = model_.windows.as<std::int32_t>()[layer];
  const Rows scores{scores_[thread], context_}, queries{heads_[2 * thread], padded_size_},
      sums{heads_[2 * thread + 1], padded_size_};
  const auto oldest = [&](Index row) { return window ? max<Index>(0, position(row) + 1 - window) : 0; };
  const auto reads = [&](Index row, Index page) {
    return page >= oldest(row) / kPageSize && page <= position(row) / kPageSize;
  };
  const auto head_at = [&](Rows tensor, Index query) {
    return tensor[first + query / repeat_] + (kv_head * repeat_ + query % repeat_) * size;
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
        for (; next < end && reads(next, page) && page_id(next, page) == page_id(row, page); ++next)
          newest = max(newest, position(next));
        float* upcoming = keys(row, page, layer, kv_head);
        if (visit.keys) body(visit, upcoming);
        visit = {(row - first) * repeat_, (next - row) * repeat_, page * kPageSize,
                 min(kPageSize, newest + 1 - page * kPageSize), upcoming};
      }
    }
    body(visit, nullptr);
  };

  const Index count = (end - first) * repeat_, values_at = kPageSize * padded_size_;
  const float to_log2 = kLog2E / __builtin_sqrtf(size);
  for (Index query = 0; query < count; ++query)
    for (Index d = 0; d < size; d += kLanes)
      store(queries[query] + d, load(head_at(qkv, query) + d, size - d) * to_log2);
  const float* first_values = keys(first, oldest(first) / kPageSize, layer, kv_head) + values_at;
  for_each_page([&](const Visit& v, const float* next) {
    multiply(v.queries, kPageSize,
             {size, {queries[v.query], padded_size_, 1}, {v.keys, kPageSize}, {}, scores.from(v.query, v.at)},
             next ? next : first_values);
  });

  fill_zero(sums.data, count * padded_size_ * 4);
  for (Index query = 0; query < count; ++query) {
    const Index row = first + query / repeat_, low = oldest(row), high = position(row) + 1;
    queries[query][0] = softmax(scores[query], low - low % kPageSize, low, high, round_up(high, kPageSize));
  }
  // Only written slots take part: the others may hold a NaN from the page's last owner.
  for_each_page([&](const Visit& v, const float* next) {
    const Rows sum = sums.from(v.query, 0);
    multiply(v.queries, padded_size_,
             {v.slots, {scores[v.query] + v.at, context_, 1}, {v.keys + values_at, padded_size_}, sum, sum},
             next ? next + values_at : nullptr);
  });
  for (Index query = 0; query < count; ++query) {
    const float share = 1 / queries[query][0];
    for (Index d = 0; d < size; d += kLanes)
      store(head_at(out, query) + d, load(sums[query] + d) * share, size - d);
  }
}

}  // namespace fastrl::FASTRL_ISA
