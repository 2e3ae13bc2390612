// int8 weights with a scale for each output, times int8 activations with a scale for each run of depth.
// VNNI multiplies four pairs of bytes in a lane; elsewhere the bytes go through 16 bits, to the same sums.
#include "cpu/kernels.h"
#include "cpu/narrow.h"
#include "cpu/parallel.h"
#include "cpu/tile_parts.h"

namespace fastrl::FASTRL_ISA {
namespace {

using Shorts = std::int16_t __attribute__((vector_size(4 * kLanes)));
using Bytes = std::int8_t __attribute__((vector_size(kLanes)));

// Rounds x / scale to bytes, `padded` of them, and returns the scale: NaN if x holds a NaN or an infinity.
float quantize(const float* x, Index count, Index padded, std::int8_t* bytes, float* sum = nullptr) {
  Vec largest = {}, zero_if_finite = {}, total = {};
  for (Index i = 0; i < count; i += kLanes) {
    const Vec v = load(x + i, count - i);
    largest = max(max(v, -v), largest);
    zero_if_finite += v * 0.0f;
  }
  const float scale = max(max_lanes(largest), 1e-30f) / 127 + sum_lanes(zero_if_finite), inverse = 1 / scale;
  for (Index i = 0; i < padded; i += kLanes) {
    constexpr float kRounder = 12582912.0f;  // leaves the nearest integer in the low bits
    const Vec shifted = load(x + i, count - i) * inverse + kRounder;
    const Bytes rounded = __builtin_convertvector((Ints)shifted, Bytes);
    if (padded - i >= kLanes)
      __builtin_memcpy(bytes + i, &rounded, kLanes);
    else
      __builtin_memcpy(bytes + i, &rounded, padded - i);
    total += shifted - kRounder;
  }
  if (sum) *sum = sum_lanes(total);
  return scale;
}

FASTRL_INLINE Ints splat_word(const float* word) { return Ints{} + load_bytes<std::int32_t>(word); }

// A run of a prepared row is its scale, the integer that sums start from, and then its values.
constexpr Index kHeader = 2, kRunValues = 4 * kScaledWords;

struct ThroughShorts {
  static constexpr Index kWordsPerDepth = 2;

  FASTRL_INLINE Ints operator()(Ints sum, Ints a, Shorts b) const {
#if defined(__AVX512F__)
    return sum + (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
    return sum + (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif defined(__SSE2__)
    return sum + (Ints)_mm_madd_epi16((__m128i)a, (__m128i)b);
#elif defined(__aarch64__)
    return (Ints)vpadalq_s16((int32x4_t)sum, (int16x8_t)((Shorts)a * b));
#else
    const Ints products = (Ints)((Shorts)a * b);
    return sum + (products >> 16) + ((Ints)((Bits)products << 16) >> 16);
#endif
  }

  template <int kRows>
  static FASTRL_INLINE void add(Ints (&sums)[kRows][kTileVectors], const float* a, Index stride,
                                const PanelReader& b) {
    update(
        sums, [&](int r) { return splat_word(a + r * stride); },
        [&](int v) { return (Shorts)(b[v] << 8) >> 8; }, ThroughShorts{});
    update(
        sums, [&](int r) { return splat_word(a + r * stride + 1); }, [&](int v) { return (Shorts)b[v] >> 8; },
        ThroughShorts{});
  }

  static void prepare(const float* x, Index count, float* run) {
    std::int8_t bytes[kRunValues];
    std::int16_t shorts[kRunValues];
    run[0] = quantize(x, count, kRunValues, bytes);
    run[1] = 0;
    for (Index i = 0; i < kRunValues; i += 4)  // the even bytes of a word, then the odd ones
      shorts[i] = bytes[i], shorts[i + 1] = bytes[i + 2], shorts[i + 2] = bytes[i + 1],
      shorts[i + 3] = bytes[i + 3];
    __builtin_memcpy(run + kHeader, shorts, sizeof shorts);
  }
};

#ifdef __AVX512F__
struct Vnni {
  static constexpr Index kWordsPerDepth = 1;

  // In assembly, so that the one AVX-512 build serves CPUs with and without the instruction.
  FASTRL_INLINE Ints operator()(Ints sum, Ints a, Bits b) const {
    asm("vpdpbusd %1, %2, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }

  // One side must be unsigned: the weights gain 128, and the sums start low by as much.
  template <int kRows>
  static FASTRL_INLINE void add(Ints (&sums)[kRows][kTileVectors], const float* a, Index stride,
                                const PanelReader& b) {
    update(
        sums, [&](int r) { return splat_word(a + r * stride); }, [&](int v) { return b[v] ^ 0x80808080; },
        Vnni{});
  }

  static void prepare(const float* x, Index count, float* run) {
    float sum;
    run[0] = quantize(x, count, kRunValues, reinterpret_cast<std::int8_t*>(run + kHeader), &sum);
    const std::int32_t start = sum == sum ? -128 * sum : 0;
    __builtin_memcpy(run + 1, &start, sizeof start);
  }
};
#endif

template <class Method>
struct Int8 {
  static constexpr Index kRunWords = kHeader + kScaledWords * Method::kWordsPerDepth;

  template <int kRows>
  static void run(const Product& p, Index columns, const float* scales) {
    alignas(kCacheLine) float totals[kRows][kPanelWidth] = {};  // the registers are full of integer sums
    PanelReader b(p, kRows);
    const Index stride = p.a.row_stride;
    const float* header = p.a.data;
    for (Index left = p.depth; left > 0; left -= kScaledWords, header += kRunWords) {
      Ints sums[kRows][kTileVectors];
      update(
          sums, [&](int r) { return splat_word(header + r * stride + 1); }, [](int) { return 0; },
          [](Ints&, Ints start, int) { return start; });
      const float* a = header + kHeader;
      _Pragma("GCC unroll 1") for (Index k = min(left, kScaledWords); k > 0;
                                   --k, a += Method::kWordsPerDepth, b.next())
          Method::add(sums, a, stride, b);
      FASTRL_UNROLL
      for (int r = 0; r < kRows; ++r) {
        FASTRL_UNROLL
        for (int v = 0; v < kTileVectors; ++v) {
          float* total = totals[r] + v * kLanes;
          store(total, load(total) + __builtin_convertvector(sums[r][v], Vec) * header[r * stride]);
        }
      }
      asm("" : "+m"(totals));
    }
    Vec scaled[kRows][kTileVectors];
    for (int r = 0; r < kRows; ++r)
      for (int v = 0; v < kTileVectors; ++v)
        scaled[r][v] = load(totals[r] + v * kLanes) * load(scales + v * kLanes);
    write_tile(scaled, p, columns);
  }

  static void narrow(const float* x, Index depth, float* words) {
    for (Index i = 0; i < 4 * depth; i += kRunValues, words += kRunWords)
      Method::prepare(x + i, min(kRunValues, 4 * depth - i), words);
  }

  static void multiply(Index rows, Index columns, const Product& product, const float* scales) {
    run_tile<Int8>(TileRows{}, rows, product, columns, scales);
  }

  static constexpr NarrowFormat format() { return {narrow, multiply, kRunWords}; }
};

}  // namespace

NarrowFormat int8_format() {
#ifdef __AVX512F__
  if (__builtin_cpu_supports("avx512vnni")) return Int8<Vnni>::format();
#endif
  return Int8<ThroughShorts>::format();
}

void quantize_weight(int threads, In matrix, Out words, Out scales) {
  const Index inputs = matrix.size[1];
  for_each_row(threads, matrix.size[0], inputs, [&](Index row) {
    scales.floats()[row] =
        quantize(matrix.floats() + row * inputs, inputs, inputs, words.as<std::int8_t>() + row * inputs);
  });
}

}  // namespace fastrl::FASTRL_ISA
