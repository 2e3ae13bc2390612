// Attention over the paged cache: partial results for runs of pages, then their merge.
//
// The shared pass takes a group's common pages with all the group's queries, and the own pass the rest of
// each row's. Both are one launch, in which a warp takes 16 queries of one key head over one split of the
// pages. Warps that read the same pages are neighbours, so that they meet in the caches and memory is read
// once.
#include <climits>

#include "cuda/attention_tile.cuh"

namespace fastrl::gpu {
namespace {

constexpr int kWarps = 4;
constexpr int kWantedWarps = 2048;  // two waves on an H100, which holds 8 of these warps on each of 132 SMs
constexpr int kMinSplitPages =
    4;  // with fewer, writing the partial result costs as much as reading the pages
constexpr int kMaxSplits = 64;

struct Pass {
  int tiles, splits;  // of one row or group, for one key head
  Index warps;
};

// What follows from the shapes alone. A query has `parts` partial results: its own splits, then the shared.
struct Plan {
  Index queries, table_stride;
  int heads, kv_heads, head_size, padded_size;
  int slices;  // warps that share out one output vector, which bounds their registers
  Pass own, shared;
  int parts;

  Plan(const View& q, const View& keys, const View& page_table, const View& groups, int slice_width) {
    check_heads(q, keys);
    heads = int(q.size[1]), kv_heads = int(keys.size[1]), head_size = int(q.size[2]);
    queries = q.size[0] * heads, table_stride = page_table.stride[0];
    padded_size = ceil_div(head_size, 8) * 8, slices = ceil_div(head_size, slice_width);
    const auto pass = [&](Index units, int rows_each, Index busy_tiles) {
      const Index wanted = ceil_div<Index>(kWantedWarps, std::max<Index>(busy_tiles, 1));
      const Index most = page_table.size[1] / kMinSplitPages;
      const Index splits = std::clamp<Index>(std::min(wanted, most), 1, kMaxSplits);
      const int tiles = ceil_div(rows_each * heads / kv_heads, kTileQueries);
      return Pass{tiles, units ? int(splits) : 0, units * kv_heads * splits * slices * tiles};
    };
    own = pass(q.size[0], 1, q.size[0] * kv_heads * ceil_div(heads / kv_heads, kTileQueries));
    shared = pass(groups.size[0], kMaxGroupRows, queries / kTileQueries);
    parts = own.splits + shared.splits;
  }

  Index output_floats() const { return queries * parts * padded_size; }
  Index scratch_floats() const { return output_floats() + queries * parts * 2; }
};

template <class T>
struct Attention {
  Plan plan;
  const T *q, *keys, *values;
  const int *page_table, *sequences, *positions, *shared_pages, *groups;
  T* out;
  float* outputs;  // [queries, parts, padded_size], unnormalised, and unwritten where the sum is 0
  float* stats;    // [queries, parts, 2]: the largest exponent, and the sum of powers
  int window;
  float sharpness;     // from a product of a query and a key to its exponent, in base 2
  const float* sinks;  // or null
};

// Removes the lowest digit, in base `base`, from `number`.
__device__ __forceinline__ int take_digit(Index& number, int base) {
  const int digit = static_cast<int>(number % base);
  number /= base;
  return digit;
}

// Eight warps an SM, with a page each in flight, cover the latency of memory; more would spill registers.
template <class T, int kWidth, bool kAligned>
__global__ void __launch_bounds__(kWarps* kWarp, 2) attend_kernel(Index first_block, Attention<T> a) {
  using Tile = AttentionTile<T, kWidth, kAligned>;
  const Plan& plan = a.plan;
  Index unit = (first_block + blockIdx.x) * kWarps + warp_id();
  if (unit >= plan.shared.warps + plan.own.warps) return;
  const bool shared = unit < plan.shared.warps;
  if (!shared) unit -= plan.shared.warps;
  const int splits = shared ? plan.shared.splits : plan.own.splits, repeat = plan.heads / plan.kv_heads;
  const int first_query = take_digit(unit, shared ? plan.shared.tiles : plan.own.tiles) * kTileQueries;
  const int slice = take_digit(unit, plan.slices), split = take_digit(unit, splits);
  const int kv_head = take_digit(unit, plan.kv_heads);

  const int unit_queries = (shared ? a.groups[2 * unit + 1] : 1) * repeat;
  if (first_query >= unit_queries) return;
  const Index first_row = shared ? a.groups[2 * unit] : unit;
  const int shared_end = a.shared_pages[first_row] * kPageSize;
  Tile tile;
  tile.end = shared ? shared_end : a.positions[first_row] + 1;
  if (tile.end <= 0) return;
  tile.head_size = plan.head_size, tile.first_element = slice * kWidth;
  tile.sharpness = a.sharpness;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int query = first_query + Tile::quad() + 8 * i;
    tile.queries[i] = nullptr, tile.begin[i] = INT_MAX;
    if (query >= unit_queries) continue;
    const Index row = first_row + query / repeat;
    tile.queries[i] = a.q + (row * plan.heads + kv_head * repeat + query % repeat) * plan.head_size;
    tile.begin[i] = max(shared ? 0 : shared_end, a.window ? a.positions[row] + 1 - a.window : 0);
  }
  tile.earliest = warp_reduce(min(tile.begin[0], tile.begin[1]), [](int x, int y) { return min(x, y); });

  const int first_page = tile.earliest / kPageSize, pages = ceil_div(tile.end, kPageSize) - first_page;
  const int split_pages = max(ceil_div(pages, splits), kMinSplitPages);
  const int from = first_page + split * split_pages, to = first_page + min((split + 1) * split_pages, pages);
  const int* const table = a.page_table + a.sequences[first_row] * plan.table_stride;
  for (int entry = from, page = from < to ? table[from] : 0; entry < to; ++entry) {
    const Index at = (Index{page} * plan.kv_heads + kv_head) * kPageSize * plan.head_size;
    if (entry + 1 < to) page = table[entry + 1];  // a step ahead, or every page would wait for memory twice
    tile.attend(a.keys + at, a.values + at, entry * kPageSize);
  }

#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float sum = warp_reduce(tile.sum[i], Sum{}, 4);
    if (!tile.queries[i]) continue;
    const Index query = (tile.queries[i] - a.q) / plan.head_size;
    const Index part = query * plan.parts + (shared ? plan.own.splits : 0) + split;
    if (slice == 0 && Tile::member() == 0) a.stats[2 * part] = tile.max[i], a.stats[2 * part + 1] = sum;
    if (sum != 0) tile.store(i, a.outputs + part * plan.padded_size);
  }
}

// A block takes one query, and a thread one element of it.
template <class T>
__global__ void __launch_bounds__(kMaxHeadSize) merge_kernel(Index first_block, Attention<T> a) {
  __shared__ float weights[2 * kMaxSplits];
  const Plan& plan = a.plan;
  const Index query = first_block + blockIdx.x, row = query / plan.heads;
  const int parts = a.positions[row] < 0 ? 0 : a.shared_pages[row] > 0 ? plan.parts : plan.own.splits;
  const float* const stats = a.stats + query * plan.parts * 2;

  const float sink = a.sinks ? a.sinks[query % plan.heads] * kLog2E : -FLT_MAX;
  float top = sink, total = 0;
  for (int part = threadIdx.x; part < parts; part += blockDim.x) top = fmaxf(top, stats[2 * part]);
  top = block_reduce(top, Max{});
  for (int part = threadIdx.x; part < parts; part += blockDim.x) {
    const float sum = stats[2 * part + 1];
    weights[part] = sum == 0 ? 0 : fast_exp2(stats[2 * part] - top);
    total += weights[part] * sum;
  }
  __syncthreads();
  total = block_reduce(total, Sum{}) + (a.sinks ? fast_exp2(sink - top) : 0);

  const int element = threadIdx.x;
  if (element >= plan.head_size) return;
  const float* const outputs = a.outputs + query * plan.parts * plan.padded_size + element;
  float out = 0;
#pragma unroll 8
  for (int part = 0; part < parts; ++part)
    out += weights[part] * (weights[part] == 0 ? 0 : outputs[part * plan.padded_size]);
  a.out[query * plan.head_size + element] = narrow<T>(parts ? out / total : 0);
}

}  // namespace

Index paged_attention_scratch(const View& q, const View& keys, const View& page_table, const View& groups) {
  return Plan(q, keys, page_table, groups, kMaxHeadSize).scratch_floats();
}

void paged_attention(Stream stream, const View& q, const View& keys, const View& values,
                     const View& page_table, const View& sequences, const View& positions,
                     const View& shared_pages, const View& groups, const View& out, const View& scratch,
                     Index window, double scale, const View& sinks) {
  with_float_type(q.dtype, [&](auto element) {
    using T = decltype(element);
    constexpr int kWidest = 256 / sizeof(T);
    const auto run = [&](auto kernel, int slice_width) {
      const Plan plan(q, keys, page_table, groups, slice_width);
      if (plan.queries == 0) return;
      const Attention<T> args{plan,
                              q.as<T>(),
                              keys.as<T>(),
                              values.as<T>(),
                              page_table.as<int>(),
                              sequences.as<int>(),
                              positions.as<int>(),
                              shared_pages.as<int>(),
                              groups.as<int>(),
                              out.as<T>(),
                              scratch.floats(),
                              scratch.floats() + plan.output_floats(),
                              int(std::min<Index>(window, INT_MAX)),
                              float(scale * kLog2E),
                              sinks.floats()};
      launch("paged_attention", kernel, ceil_div<Index>(plan.shared.warps + plan.own.warps, kWarps),
             kWarps * kWarp, stream, args);
      launch("paged_attention's merge", merge_kernel<T>, plan.queries,
             threads_for(plan.head_size, kMaxHeadSize), stream, args);
    };
    if (q.size[2] % 8 || !is_aligned(q.data, 16) || !is_aligned(keys.data, 16) ||
        !is_aligned(values.data, 16))
      return run(attend_kernel<T, 64, false>, 64);
    if (q.size[2] <= 64) return run(attend_kernel<T, 64, true>, 64);
    run(attend_kernel<T, kWidest, true>, kWidest);
  });
}

}  // namespace fastrl::gpu
