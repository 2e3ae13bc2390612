// A head's state is cut into strips of columns, which do not depend on each other. A strip stays in L1 while
// a chunk of a prompt's tokens pass over it. That takes no more arithmetic than the chunked matrix form, and
// gives the bits that decoding the same tokens one by one gives.
#include "cpu/decode_delta_net.h"

#include "cpu/layers.h"
#include "cpu/parallel.h"

namespace fastrl::FASTRL_ISA {
namespace {

constexpr Index kStripColumns = 2 * kLanes, kChunkRows = 64, kChannelsAtOnce = 512;

Index head_floats(const DeltaNet& net) { return round_up(net.value_size, kStripColumns) * net.key_size; }

float* state_of(const DeltaNet& net, Index slot) { return net.states.floats() + slot * net.states.stride[0]; }

void convolve(const DeltaNet& net, const Run& run, bool fresh, Index begin, Rows qkv, Rows convolved) {
  const Index channels = convolved_channels(net), size = min(kChannelsAtOnce, channels - begin);
  const Index past = net.conv.size[1] - 1;
  const auto kept = [&](Index slot) {
    return Rows{state_of(net, slot) + net.value_heads * head_floats(net) + begin, channels};
  };
  const Rows before = kept(run.state), x = qkv.from(run.first, begin), y = convolved.from(run.first, begin);
  const auto input = [&](Index row) { return row < 0 ? before[past + row] : x[row]; };
  for (Index j = 0; fresh && j < past; ++j) fill_zero(before[j], size * 4);
  for (Index row = 0; row < run.rows; ++row) {
    for (Index i = 0; i < size; i += kLanes) {
      Vec sum = {};
      for (Index j = 0; j <= past; ++j)
        sum += load(net.conv.floats() + j * net.conv.stride[1] + begin + i, size - i) *
               load(input(row - past + j) + i, size - i);
      store(y[row] + i, sum * sigmoid(sum), size - i);
    }
  }
  const auto keep = [&](Index rows, Rows to) {
    for (Index j = 0; j < past; ++j) __builtin_memcpy(to[j], input(rows - past + j), size * 4);
  };
  if (run.snapshot_rows) keep(run.snapshot_rows, kept(run.snapshot));
  keep(run.rows, before);
}

// What a token does to one head.
struct Token {
  const float *q, *k, *v;
  float q_scale, k_scale, overlap;  // the first two make unit vectors, and the last is their dot product
  float decay, beta;
};

Token read_token(const DeltaNet& net, Index head, const float* raw, const float* convolved) {
  const Index size = net.key_size, keys = net.key_heads * size;
  const float *q = convolved + head / (net.value_heads / net.key_heads) * size, *k = q + keys;
  Vec qq = {}, kk = {}, qk = {};
  for (Index i = 0; i < size; i += kLanes) {
    const Vec query = load(q + i, size - i), key = load(k + i, size - i);
    qq += query * query, kk += key * key, qk += query * key;
  }
  const float q_scale = 1 / __builtin_sqrtf((sum_lanes(qq) + 1e-6f) * size);
  const float k_scale = 1 / __builtin_sqrtf(sum_lanes(kk) + 1e-6f);
  const float* b = raw + convolved_channels(net) + net.value_heads * net.value_size + head;
  const float a = b[net.value_heads] + net.dt_bias.floats()[head];
  const float softplus = a > 20 ? a : __builtin_log1pf(__builtin_expf(a));
  const float decay = exp(splat(-__builtin_expf(net.a_log.floats()[head]) * softplus))[0];
  return {q,
          k,
          convolved + 2 * keys + head * net.value_size,
          q_scale,
          k_scale,
          sum_lanes(qk) * q_scale * k_scale,
          decay,
          sigmoid(splat(*b))[0]};
}

// S = decay S + k (beta (v - decay S^T k))^T, and out = S^T q. With `ahead`, it fetches the strip after.
void update_strip(const Token& t, Index size, Index column, Index columns, float* strip, float* out,
                  bool ahead) {
  const float *q = t.q, *k = t.k, *next = ahead ? strip + size * kStripColumns : strip;
  Vec by_key[2][2] = {}, by_query[2][2] = {};  // even and odd rows apart, to keep eight sums in flight
  const auto read = [&](Index i, int parity) __attribute__((always_inline)) {
    prefetch(next, i * kStripColumns * 2);
    FASTRL_UNROLL
    for (int v = 0; v < 2; ++v) {
      const Vec s = load(strip + i * kStripColumns + v * kLanes);
      by_key[parity][v] += k[i] * s, by_query[parity][v] += q[i] * s;
    }
  };
  for (Index i = 0; i + 1 < size; i += 2) read(i, 0), read(i + 1, 1);
  if (size % 2) read(size - 1, 0);

  Vec change[2];
  const float decay = t.decay;
  FASTRL_UNROLL
  for (int v = 0; v < 2; ++v) {
    const Index at = column + v * kLanes;
    const Vec known = (by_key[0][v] + by_key[1][v]) * (decay * t.k_scale);
    const Vec surprise = t.beta * (load(t.v + at, columns - at) - known);
    store(out + at, (by_query[0][v] + by_query[1][v]) * (decay * t.q_scale) + t.overlap * surprise,
          columns - at);
    change[v] = surprise * t.k_scale;
  }
  for (Index i = 0; i < size; ++i) {
    prefetch(next, (size + i) * kStripColumns * 2);
    const float key = k[i];
    FASTRL_UNROLL
    for (int v = 0; v < 2; ++v) {
      float* s = strip + i * kStripColumns + v * kLanes;
      store(s, decay * load(s) + key * change[v]);
    }
  }
}

void run_head(const DeltaNet& net, const Run& run, bool fresh, Index head, float eps, Rows qkv,
              Rows convolved, Rows out) {
  const Index size = net.value_size, floats = head_floats(net);
  float* state = state_of(net, run.state) + head * floats;
  if (fresh) fill_zero(state, floats * 4);
  for (Index done = 0, count; done < run.rows; done += count) {
    count = min(kChunkRows, (done < run.snapshot_rows ? run.snapshot_rows : run.rows) - done);
    const Index first = run.first + done;
    const Rows y = out.from(first, head * size), z = qkv.from(first, convolved_channels(net) + head * size);
    Token tokens[kChunkRows];
    for (Index i = 0; i < count; ++i) tokens[i] = read_token(net, head, qkv[first + i], convolved[first + i]);
    for (Index column = 0; column < size; column += kStripColumns)
      for (Index i = 0; i < count; ++i)
        update_strip(tokens[i], net.key_size, column, size, state + column * net.key_size, y[i],
                     i + 1 == count);
    for (Index i = 0; i < count; ++i) {
      rms_norm_row(y[i], net.delta_norm.floats(), size, eps, y[i]);
      for (Index d = 0; d < size; d += kLanes) {
        const Vec gate = load(z[i] + d, size - d);
        store(y[i] + d, load(y[i] + d, size - d) * gate * sigmoid(gate), size - d);
      }
    }
    if (done + count == run.snapshot_rows)
      __builtin_memcpy(state_of(net, run.snapshot) + head * floats, state, floats * 4);
  }
}

}  // namespace

void run_delta_net(const DeltaNet& net, const Step& step, float eps, Rows qkv, Rows convolved, Rows out) {
  const Run* runs = step.runs.as<Run>();
  const Index count = step.runs.size[0], parts = ceil_div(convolved_channels(net), kChannelsAtOnce);
  const auto fresh = [&](const Run& run) { return step.positions.as<std::int32_t>()[run.first] == 0; };
  share_uneven(count * parts, [&](Index task) {
    const Run& run = runs[task / parts];
    convolve(net, run, fresh(run), task % parts * kChannelsAtOnce, qkv, convolved);
  });
  // Heads lie one after the other in memory, so a thread that takes several fetches the next in time.
  const Index heads = max<Index>(1, min(net.value_heads, count * net.value_heads / (16 * team_size())));
  const Index shares = ceil_div(net.value_heads, heads);
  share_uneven(count * shares, [&](Index task) {
    const Run& run = runs[count - 1 - task / shares];  // prompts come last, and take longest
    for (Index head = task % shares * heads; head < min(net.value_heads, (task % shares + 1) * heads); ++head)
      run_head(net, run, fresh(run), head, eps, qkv, convolved, out);
  });
}

}  // namespace fastrl::FASTRL_ISA
