// Top-k, top-p and min-p sampling without a sort, a block to a row.
//
// A row is read for its softmax, then (if it is filtered) for a short list of candidates, then for the draw.
// Top-k and top-p each come down to a floor on the logits, found in the list while that fits in shared
// memory.
#include "cuda/logits.cuh"
#include "cuda/select.cuh"

namespace fastrl::gpu {
namespace {

constexpr int kMaxCandidates = 6144;

template <class T>
struct Sample {
  Logits<T> logits;
  const float* settings;
  const Index *seeds, *counters;
  Index* tokens;
  float* logp;
  float unit;  // the Weight of the likeliest token: a power of two that keeps a row's total below 2^63
};

struct Workspace {
  Histogram histogram;
  float candidates[kMaxCandidates];
  unsigned candidate_count;
  int drawn_warp;
  Weight before_drawn_warp;
};

// SplitMix64, as in fastrl.reference.sample.uniform: a fraction of 2^64 with 53 random bits.
__device__ __forceinline__ std::uint64_t uniform(std::uint64_t seed, std::uint64_t counter) {
  constexpr std::uint64_t kGolden = 0x9E3779B97F4A7C15;
  const auto mix = [](std::uint64_t x) {
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
    x = (x ^ x >> 27) * 0x94D049BB133111EB;
    return x ^ x >> 31;
  };
  return mix(mix(seed + kGolden) + (counter + 1) * kGolden) >> 11 << 11;
}

// The lowest logit that top-k, then top-p, keep. `top_k` is 0 for none; `own_max` is over this thread's
// logits.
template <class T>
__device__ __forceinline__ float filter_floor(Workspace& work, const Row<T>& row, const Softmax& softmax,
                                              float own_max, int top_k, float top_p, float unit) {
  const auto count = [](float) { return Weight{1}; };
  const auto mass = [&](float x) { return static_cast<Weight>(fast_exp2(softmax.exponent(x)) * unit); };
  const auto each_in_row = [&](float floor, auto visit) {
    row.for_packs([&](int, auto& x) {
      if (largest(x) < floor) return;
#pragma unroll
      for (const float value : x)
        if (value >= floor) visit(value);
    });
  };

  // First a bound that costs no pass over the row. No logit of -inf is ever drawn.
  float floor = -FLT_MAX;
  if (!top_k) {
    // Tokens below this cannot make up half of the mass that top-p drops.
    const float exponent = log2f((1 - top_p) * softmax.sum / (2.f * row.size));
    floor = fmaxf(floor, softmax.max + exponent / softmax.sharpness);
  } else if (top_k <= static_cast<int>(blockDim.x)) {
    const auto each_thread = [&](float lowest, auto visit) {
      if (own_max >= lowest) visit(own_max);
    };
    floor = select_floor<T>(work.histogram, floor, softmax.max, top_k, each_thread, count);
  }

  if (threadIdx.x == 0) work.candidate_count = 0;
  __syncthreads();
  bool room = true;
  each_in_row(floor, [&](float x) {
    if (!room) return;
    const unsigned place = atomicAdd(&work.candidate_count, 1u);
    room = place < kMaxCandidates;
    if (room) work.candidates[place] = x;
  });
  __syncthreads();
  const unsigned listed = work.candidate_count;
  const auto each = [&](float lowest, auto visit) {
    if (listed > kMaxCandidates) return each_in_row(lowest, visit);
    for (unsigned i = threadIdx.x; i < listed; i += blockDim.x)
      if (work.candidates[i] >= lowest) visit(work.candidates[i]);
  };

  if (top_k) floor = select_floor<T>(work.histogram, floor, softmax.max, top_k, each, count);
  if (top_p >= 1) return floor;
  Weight total = static_cast<Weight>(softmax.sum * unit);
  if (top_k) {
    total = 0;
    each(floor, [&](float x) { total += mass(x); });
    total = block_reduce(total, Sum{});
  }
  const Weight target = static_cast<Weight>(ceil(top_p * static_cast<double>(total)));
  return select_floor<T>(work.histogram, floor, softmax.max, target ? target : 1, each, mass);
}

// Inverts the survivors' cumulative distribution in token order. One thread gets the token, the others -1.
template <class T>
__device__ __forceinline__ int draw(Workspace& work, const Row<T>& row, const Softmax& softmax, float floor,
                                    float min_p, float unit, std::uint64_t fraction) {
  constexpr int kPack = Row<T>::kPack;
  // Turns a pack of logits into its running sum of probabilities, relative to the likeliest token's.
  const auto accumulate = [&](float (&x)[kPack]) {
    float sum = 0;
#pragma unroll
    for (float& value : x) {
      const float p = fast_exp2(softmax.exponent(value));
      value = sum += value >= floor && p >= min_p ? p : 0;
    }
  };
  const auto weight = [&](float p) { return static_cast<Weight>(p * unit); };

  // Each warp weighs one stretch of the row,
  const int stretch = ceil_div(row.packs(), warp_count() * kWarp) * kWarp;
  const auto end_of = [&](int warp) { return min((warp + 1) * stretch, row.packs()); };
  Weight own = 0;
  row.for_packs(warp_id() * stretch + lane_id(), end_of(warp_id()), kWarp, [&](int, auto& x) {
    if (largest(x) < floor) return;
    accumulate(x);
    own += weight(x[kPack - 1]);
  });
  Scan<Weight> scan = block_scan(own, Weight{0}, Sum{});
  Weight target = __umul64hi(fraction, scan.total);
  const Weight before_warp = from_lane(scan.before, 0);
  if (scan.before <= target && target < scan.before + own)
    work.drawn_warp = warp_id(), work.before_drawn_warp = before_warp;
  __syncthreads();

  // and the whole block searches the stretch that holds the target.
  target -= work.before_drawn_warp;
  for (int start = work.drawn_warp * stretch, end = end_of(work.drawn_warp); start < end;
       start += blockDim.x) {
    const int pack = start + threadIdx.x;
    float x[kPack];
    row.gather(row.column(pack < end ? pack : row.packs()), x);
    accumulate(x);
    scan = block_scan(weight(x[kPack - 1]), Weight{0}, Sum{});
    if (target < scan.total) {
      int passed = 0;
#pragma unroll
      for (const float sum : x) passed += scan.before + weight(sum) <= target;
      return scan.before <= target && passed < kPack ? row.column(pack) + passed : -1;
    }
    target -= scan.total;
  }
  return -1;
}

template <class T>
__global__ void __launch_bounds__(kMaxSelectThreads) sample_kernel(Index first_block, Sample<T> a) {
  __shared__ Workspace work;
  const Index index = first_block + blockIdx.x;
  const Row<T> row = a.logits[index];
  const float* const settings = a.settings + 4 * index;
  const float temperature = settings[0], top_k = settings[1], top_p = settings[2], min_p = settings[3];
  const bool greedy = temperature == 0;

  Softmax softmax{greedy ? kLog2E : fminf(kLog2E / temperature, FLT_MAX)};
  row.for_packs([&](int, auto& x) { softmax.add(x); });
  const float own_max = softmax.max;
  softmax.merge_block();
  // Settings on a GPU arrive unchecked; these would leave no token to draw.
  if (!softmax.valid() || !(temperature >= 0 && softmax.sharpness > 0 && top_p >= 0 && min_p <= 1)) {
    if (threadIdx.x == 0) a.tokens[index] = -1, a.logp[index] = NAN;
    return;
  }

  // Greedy is a draw of 0 among the largest logits.
  float floor = greedy ? softmax.max : -FLT_MAX;
  const int kept = top_k >= 1 && top_k < row.size ? static_cast<int>(top_k) : 0;
  if (!greedy && (kept || top_p < 1)) floor = filter_floor(work, row, softmax, own_max, kept, top_p, a.unit);
  const std::uint64_t fraction = greedy ? 0 : uniform(a.seeds[index], a.counters[index]);
  const int token = draw(work, row, softmax, floor, min_p, a.unit, fraction);
  if (token < 0) return;
  a.tokens[index] = token;
  a.logp[index] = (row[token] - softmax.max) / (greedy ? 1 : temperature) - softmax.log_sum();
}

}  // namespace

void sample(Stream stream, const View& logits, const View& settings, const View& seeds, const View& counters,
            const View& tokens, const View& logp) {
  with_float_type(logits.dtype, [&](auto element) {
    using T = decltype(element);
    const Logits<T> rows(logits, 2);
    const float unit = std::ldexp(1.f, 61 - std::ilogb(static_cast<double>(rows.vocab)));
    const Sample<T> args{
        rows, settings.floats(), seeds.as<Index>(), counters.as<Index>(), tokens.as<Index>(), logp.floats(),
        unit};
    launch("sample", sample_kernel<T>, logits.size[0], rows.threads(kMaxSelectThreads), stream, args);
  });
}

}  // namespace fastrl::gpu
