// Norms and rotates new queries and keys, and stores keys and values in their pages. A warp takes one head.
#include "cuda/collectives.cuh"
#include "cuda/pack.cuh"
#include "cuda/paged.cuh"

namespace fastrl::gpu {
namespace {

constexpr int kWarps = 4;
constexpr int kPairs = kMaxHeadSize / 2 / kWarp;  // of elements that rotate together, in one lane

template <class T>
struct AppendKv {
  const T* qkv;
  const float* rotation;
  const int *positions, *slots;
  const float *q_norm, *k_norm;
  T *keys, *values, *q;
  Index rows;
  int heads, kv_heads, head_size;
  int turned, gates;  // how many pairs rotate, and how many heads of qkv are gates
  float eps;
};

template <class T>
__global__ void __launch_bounds__(kWarps* kWarp) append_kv_kernel(Index first_block, AppendKv<T> a) {
  const int all_heads = a.heads + 2 * a.kv_heads, half = a.head_size / 2;
  const Index vector = (first_block + blockIdx.x) * kWarps + warp_id(), row = vector / all_heads;
  if (row >= a.rows) return;
  const int head = static_cast<int>(vector % all_heads), slot = a.slots[row];
  const bool is_query = head < a.heads, is_value = head >= a.heads + a.kv_heads;
  if (slot < 0 && !is_query) return;

  const T* const from = a.qkv + (row * (all_heads + a.gates) + head + min(head, a.gates)) * a.head_size;
  const float* const angles = a.rotation + Index{max(a.positions[row], 0)} * 2 * a.turned;
  // The elements that do not rotate are paired too, among themselves.
  const auto lower = [&](int i) { return i < a.turned ? i : i + a.turned; };
  const auto upper = [&](int i) { return i + (i < a.turned ? a.turned : half); };
  const bool rotates = slot >= 0 && !is_value;
  float low[kPairs] = {}, high[kPairs] = {}, cos[kPairs] = {}, sin[kPairs] = {}, squares = 0;
#pragma unroll
  for (int j = 0; j < kPairs; ++j) {
    const int i = lane_id() + j * kWarp;
    if (i < half && slot >= 0) low[j] = widen(from[lower(i)]), high[j] = widen(from[upper(i)]);
    if (i < a.turned && rotates) cos[j] = angles[i], sin[j] = angles[a.turned + i];
    squares += low[j] * low[j] + high[j] * high[j];
  }
  const float* const norm = !rotates || !a.q_norm || !a.k_norm ? nullptr : is_query ? a.q_norm : a.k_norm;
  const float inverse_rms = norm ? rsqrtf(warp_reduce(squares, Sum{}) / a.head_size + a.eps) : 1;

  const Index page = slot / kPageSize, kv_head = head - a.heads - (is_value ? a.kv_heads : 0);
  const Index place =
      is_query ? row * a.heads + head : (page * a.kv_heads + kv_head) * kPageSize + slot % kPageSize;
  T* const to = (is_query ? a.q : is_value ? a.values : a.keys) + place * a.head_size;
#pragma unroll
  for (int j = 0; j < kPairs; ++j) {
    const int i = lane_id() + j * kWarp;
    if (i >= half) break;
    if (norm) low[j] *= inverse_rms * norm[lower(i)], high[j] *= inverse_rms * norm[upper(i)];
    const bool turns = rotates && i < a.turned;
    to[lower(i)] = narrow<T>(turns ? low[j] * cos[j] - high[j] * sin[j] : low[j]);
    to[upper(i)] = narrow<T>(turns ? high[j] * cos[j] + low[j] * sin[j] : high[j]);
  }
}

}  // namespace

void append_kv(Stream stream, const View& qkv, const View& rotation, const View& positions, const View& slots,
               const View& q_norm, const View& k_norm, const View& keys, const View& values, const View& q,
               double eps) {
  check_heads(q, keys);
  const Index heads = q.size[1] + 2 * keys.size[1];
  with_float_type(qkv.dtype, [&](auto element) {
    using T = decltype(element);
    const AppendKv<T> args{qkv.as<T>(),
                           rotation.floats(),
                           positions.as<int>(),
                           slots.as<int>(),
                           q_norm.floats(),
                           k_norm.floats(),
                           keys.as<T>(),
                           values.as<T>(),
                           q.as<T>(),
                           q.size[0],
                           int(q.size[1]),
                           int(keys.size[1]),
                           int(q.size[2]),
                           int(rotation.size[1] / 2),
                           int(qkv.size[1] - heads),
                           float(eps)};
    launch("append_kv", append_kv_kernel<T>, ceil_div<Index>(qkv.size[0] * heads, kWarps), kWarps * kWarp,
           stream, args);
  });
}

}  // namespace fastrl::gpu
