// Sampling without a sort. Every filter keeps the logits above some floor, which bisection finds.
#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/softmax.h"

namespace fastrl::FASTRL_ISA {
namespace {

double uniform(std::uint64_t seed, std::uint64_t counter) {
  constexpr std::uint64_t kGolden = 0x9e3779b97f4a7c15;
  const auto mix = [](std::uint64_t x) {  // SplitMix64
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
  };
  return (mix(mix(seed + kGolden) + (counter + 1) * kGolden) >> 11) * 0x1p-53;
}

// Logits, padded with -inf to a multiple of kStep, and their unnormalised probabilities.
struct Candidates {
  float *logits, *mass;
  Index size;
};

struct Tally {
  double mass = 0, count = 0;
};

// What lies at or above `floor` in one block.
Tally tally_block(Candidates row, Index start, float floor) {
  Vec mass[4] = {};
  Ints count = {};
  for (Index i = start; i < min(start + kBlock, row.size); i += kStep) {
    FASTRL_UNROLL
    for (int j = 0; j < 4; ++j) {
      const Ints above = load(row.logits + i + j * kLanes) >= floor;
      mass[j] = above ? mass[j] + load(row.mass + i + j * kLanes) : mass[j];
      count -= above;
    }
  }
  return {sum_lanes(mass[0] + mass[1] + mass[2] + mass[3]), sum_lanes(__builtin_convertvector(count, Vec))};
}

Tally tally(Candidates row, float floor) {
  Tally total;
  for (Index start = 0; start < row.size; start += kBlock) {
    const Tally block = tally_block(row, start, floor);
    total = {total.mass + block.mass, total.count + block.count};
  }
  return total;
}

// Copies the candidates in [low, high) to `to`, which may be the same memory.
Candidates keep_between(Candidates from, float low, float high, Candidates to) {
  Index kept = 0;
#ifdef __AVX512F__
  for (Index i = 0; i < from.size; i += kLanes) {
    const Vec x = load(from.logits + i), mass = load(from.mass + i);
    const __mmask16 inside =
        _mm512_mask_cmp_ps_mask(_mm512_cmp_ps_mask(x, splat(low), _CMP_GE_OQ), x, splat(high), _CMP_LT_OQ);
    store(to.logits + kept, _mm512_mask_compress_ps(x, inside, x));
    store(to.mass + kept, _mm512_mask_compress_ps(mass, inside, mass));
    kept += __builtin_popcount(inside);
  }
#else
  for (Index i = 0; i < from.size; i += kLanes) {
    const Vec x = load(from.logits + i);
    if (max_lanes(x < high ? x : splat(-kInfinity)) < low) continue;
    for (Index j = i; j < i + kLanes; ++j) {
      const float logit = from.logits[j];
      to.logits[kept] = logit;
      to.mass[kept] = from.mass[j];
      kept += (logit >= low) & (logit < high);
    }
  }
#endif
  for (to.size = round_up(kept, kStep); kept < to.size; ++kept) to.logits[kept] = -kInfinity;
  return to;
}

// The highest floor in [low, top] with at least `needed` of the measure (mass or count) at or above it.
float find_floor(Candidates row, Candidates spare, float low, float top, double Tally::* measure,
                 double needed, float reach) {
  constexpr int kShrink = kLanes == 16 ? 4 : 32;  // how far the field must narrow to repay a copy
  constexpr int kPatience = 5;
  float high = __builtin_nextafterf(top, kInfinity);
  double settled = 0;  // the measure of what was dropped for lying above the range
  Tally at_low = {0, double(row.size)}, at_high;
  // No float lies just above the largest one, nor above 0 when denormals are flushed.
  if (high == kInfinity || high == top) {
    high = top, at_high = tally(row, top);
    if (at_high.*measure >= needed) return top;
  }
  for (int probe = 0; at_low.count - at_high.count > 1; ++probe) {
    const float halfway = 0.5 * low + 0.5 * high;
    if (halfway <= low || halfway >= high) break;
    // If all the rest are banned, stop: the walk down to them would take 150 more passes.
    if (probe == kPatience && low == kLowest &&
        tally(row, __builtin_nextafterf(low, 0)).count == at_high.count)
      break;
    // Until the first floor is too low, look `reach` below the top and double it: low may be very far down.
    const float middle = max(halfway, high - reach);
    reach *= 2;
    if (middle >= high) continue;
    const Tally at_middle = tally(row, middle);
    if (at_middle.count > at_high.count && settled + at_middle.*measure >= needed) {
      low = middle, at_low = at_middle;
    } else {
      high = middle, at_high = at_middle;
    }
    const double left = at_low.count - at_high.count;
    if (left * kShrink <= row.size && row.size > kStep) {
      row = keep_between(row, low, high, spare);
      settled += at_high.*measure;
      at_low = {0, left}, at_high = {};
    }
  }
  return low;
}

struct Settings {
  float temperature, top_k, top_p, min_p;
};

float filter_floor(Candidates row, Candidates spare, Settings settings, float top, double total) {
  const float reach = max(4 * settings.temperature, 1e-6f);
  float floor = kLowest;
  if (settings.top_k >= 1 && settings.top_k < row.size) {
    floor = find_floor(row, spare, floor, top, &Tally::count, settings.top_k, reach);
    if (settings.top_p < 1) {
      row = keep_between(row, floor, kInfinity, spare);
      total = tally(row, floor).mass;
    }
  }
  if (settings.top_p < 1)
    floor = find_floor(row, spare, floor, top, &Tally::mass, settings.top_p * total, reach);
  if (settings.min_p > 0)
    floor = max<float>(floor, top + settings.temperature * __builtin_log(settings.min_p));
  return floor;
}

// The first token above `floor` at which the cumulative mass passes `fraction` of the whole.
Index invert(Candidates row, const float* block_mass, float floor, double fraction) {
  const Index blocks = ceil_div(row.size, kBlock);
  double left = 0;
  for (Index b = 0; b < blocks; ++b) left += block_mass[b];
  left *= fraction;
  // If rounding carries the search past the end, the last token that has any mass is drawn.
  Index block = 0, token = -1;
  for (Index b = 0; b < blocks && left >= 0; ++b)
    if (block_mass[b] > 0) block = b, left -= block_mass[b];
  left += block_mass[block];
  for (Index i = block * kBlock; i < min((block + 1) * kBlock, row.size) && left >= 0; ++i)
    if (row.logits[i] >= floor && row.mass[i] > 0) token = i, left -= row.mass[i];
  return token;
}

// Fills in the masses and each block's sum of them; returns the total.
double exponentiate(Candidates row, float top, float to_log2, float* block_mass, const void* next_row,
                    Index width) {
  double total = 0;
  for (Index start = 0; start < row.size; start += kBlock) {
    Vec sums[4] = {};
    for (Index i = start; i < min(start + kBlock, row.size); i += kStep) {
      FASTRL_UNROLL
      for (int j = 0; j < 4; ++j) {
        const Vec mass = exp2((load(row.logits + i + j * kLanes) - top) * to_log2);
        store(row.mass + i + j * kLanes, mass);
        sums[j] += mass;
      }
      for (Index line = 0; line < kStep * width; line += kCacheLine) prefetch(next_row, i * width + line);
    }
    total += block_mass[start / kBlock] = sum_lanes(sums[0] + sums[1] + sums[2] + sums[3]);
  }
  return total;
}

}  // namespace

void sample(int threads, In logits, In settings, In seeds, In counters, Out tokens, Out logp) {
  const Index rows = logits.size[0], vocab = logits.size[1], size = round_up(vocab, kStep);
  threads = threads_for(threads, rows, vocab);
  const Scratch arrays(size, 4 * threads), sums(ceil_div(size, kBlock), threads);
  with_elements(logits, [&](const auto* data) {
    with_team(threads, [&](int thread) {
      const Candidates row{arrays[4 * thread], arrays[4 * thread + 1], size};
      const Candidates spare{arrays[4 * thread + 2], arrays[4 * thread + 3], 0};
      float* block_mass = sums[thread];
      share(rows, [&](Index r) {
        const Settings given = settings.as<Settings>()[r];
        const Tempering tempering{given.temperature > 0 ? min(1 / given.temperature, 1e38f) : 1, 0};
        const auto* source = data + r * logits.stride[0];
        float top = kLowest;
        for (Index start = 0; start < vocab; start += kBlock)
          top = max(top, read_block(source + start * logits.stride[1], logits.stride[1],
                                    min(kBlock, vocab - start), tempering, row.logits + start));
        const auto* next = r + 1 < rows ? source + logits.stride[0] : source;
        const double total = exponentiate(row, top, tempering.to_log2(), block_mass, next, sizeof *data);

        Index token = -1;
        if (total > 0) {  // not NaN, which a NaN or +inf logit leads to
          const bool greedy = !(given.temperature > 0);
          const float floor = greedy ? top : filter_floor(row, spare, given, top, total);
          for (Index start = 0; floor > kLowest && start < size; start += kBlock)
            block_mass[start / kBlock] = tally_block(row, start, floor).mass;
          token = invert(row, block_mass, floor,
                         greedy ? 0 : uniform(seeds.as<Index>()[r], counters.as<Index>()[r]));
        }
        tokens.as<Index>()[r] = token;
        logp.floats()[r] =
            token < 0 ? kNaN : (double(row.logits[token]) - top) * tempering.scale - __builtin_log(total);
      });
    });
  });
}

}  // namespace fastrl::FASTRL_ISA
