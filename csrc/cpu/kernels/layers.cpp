// What stands between the products of the training layer. fastrl/ops/backends/interface.py describes each.
#include "cpu/kernels.h"
#include "cpu/rows.h"

namespace fastrl::FASTRL_ISA {
namespace {

// `x(i)` gives the vector at index i, with zeros past the end.
template <class X>
FASTRL_INLINE float inverse_rms_of(X x, Index size, float eps) {
  Vec squares = {};
  for (Index i = 0; i < size; i += kLanes) squares += x(i) * x(i);
  return 1 / __builtin_sqrtf(sum_lanes(squares) / size + eps);
}

// Goes back through one norm. It adds to `of_gain`, and calls write(i, the gradient of x, the norm's result).
template <class X, class Upstream, class Write>
FASTRL_INLINE void norm_backward(X x, Upstream upstream, const float* gain, Index size, float eps,
                                 float* of_gain, Write write) {
  const float scale = inverse_rms_of(x, size, eps);
  Vec dot = {};
  for (Index i = 0; i < size; i += kLanes) {
    const Vec both = upstream(i) * x(i) * scale;
    store(of_gain + i, load(of_gain + i) + both);
    dot += both * load(gain + i, size - i);
  }
  const float along = sum_lanes(dot) / size * scale;
  for (Index i = 0; i < size; i += kLanes) {
    const Vec weight = load(gain + i, size - i);
    write(i, scale * (upstream(i) * weight - x(i) * along), x(i) * scale * weight);
  }
}

// A row of the table holds cosines, then sines. It may be narrower than the head. Direction -1 turns back.
template <class From, class To>
FASTRL_INLINE void rotate(const From* x, In table, Index row, Index size, float direction, To* y) {
  const float* rotation = row_of(table, row);
  const Index half = table.size[1] / 2;
  for (Index i = 2 * half; i < size; i += kLanes) store(y + i, load(x + i, size - i), size - i);
  for (Index i = 0; i < half; i += kLanes) {
    const Vec cos = load(rotation + i, half - i), sin = direction * load(rotation + half + i, half - i);
    const Vec low = load(x + i, half - i), high = load(x + half + i, half - i);
    store(y + i, low * cos - high * sin, half - i);
    store(y + half + i, high * cos + low * sin, half - i);
  }
}

template <class T>
FASTRL_INLINE auto vectors(const T* row, Index size) {
  return [=](Index i) __attribute__((always_inline)) { return load(row + i, size - i); };
}

struct Pair {
  Vec gate, up;
};

// As fastrl/reference/layers.py defines it, on rows of `size` gates and as many partners.
struct Gating {
  float slope, cubic, limit, shift;
  bool interleaved;
  Index size;

  template <class T>
  FASTRL_INLINE Pair read(const T* row, Index i) const {
    const Index left = size - i;
    if (!interleaved) return {load(row + i, left), load(row + size + i, left)};
    const Vec a = load(row + 2 * i, 2 * left), b = load(row + 2 * i + kLanes, 2 * left - kLanes);
    return {shuffle<EverySecond<0>>(a, b, Lanes{}), shuffle<EverySecond<1>>(a, b, Lanes{})};
  }

  template <class T>
  FASTRL_INLINE void write(T* row, Index i, Pair x) const {
    const Index left = size - i;
    if (!interleaved) return store(row + i, x.gate, left), store(row + size + i, x.up, left);
    store(row + 2 * i, shuffle<Zipped<0>>(x.gate, x.up, Lanes{}), 2 * left);
    store(row + 2 * i + kLanes, shuffle<Zipped<1>>(x.gate, x.up, Lanes{}), 2 * left - kLanes);
  }

  FASTRL_INLINE Pair limited(Pair x) const {
    return {min(splat(limit), x.gate), clamp(x.up, splat(-limit), splat(limit)) + shift};
  }
  FASTRL_INLINE Vec opening(Vec gate) const { return sigmoid(gate * (slope + cubic * gate * gate)); }
};

}  // namespace

void add_norm_forward(int threads, In x, In delta, In weight, Out stream, Out normed, float eps) {
  const Index size = x.size[1];
  with_type(normed, [&](auto element) {
    using T = decltype(element);
    for_each_row(threads, x.size[0], size, [&](Index row) {
      const float* input = row_of(x, row);
      const T* branch = row_of<T>(delta, row);
      const auto sum = [&](Index i) {
        return load(input + i, size - i) + (branch ? load(branch + i, size - i) : Vec{});
      };
      const float scale = inverse_rms_of(sum, size, eps);
      for (Index i = 0; i < size; i += kLanes) {
        const Vec total = sum(i);
        if (stream) store(row_of(stream, row) + i, total, size - i);
        store(row_of<T>(normed, row) + i, total * scale * load(weight.floats() + i, size - i), size - i);
      }
    });
  });
}

void add_norm_backward(int threads, In stream, In weight, In grad_normed, In grad_stream, Out grad_x,
                       Out grad_delta, Out normed, Out grad_weight, float eps) {
  const Index size = stream.size[1];
  with_type(grad_normed, [&](auto element) {
    using T = decltype(element);
    sum_over_rows(threads, stream.size[0], size, 1, size, grad_weight, [&](Index row, float* sums) {
      const float* passing = row_of(grad_stream, row);
      float* of_x = row_of(grad_x, row);
      T *of_delta = row_of<T>(grad_delta, row), *again = row_of<T>(normed, row);
      norm_backward(vectors(row_of(stream, row), size), vectors(row_of<T>(grad_normed, row), size),
                    weight.floats(), size, eps, sums, [&](Index i, Vec grad, Vec result) {
                      grad += load(passing + i, size - i);
                      store(of_x + i, grad, size - i);
                      if (of_delta) store(of_delta + i, grad, size - i);
                      if (again) store(again + i, result, size - i);
                    });
    });
  });
}

void norm_rope_forward(int threads, In qkv, In rotation, In q_norm, In k_norm, Out out, Index heads,
                       float eps) {
  const Index rotated = out.size[1], size = out.size[2];
  with_type(qkv, [&](auto element) {
    using T = decltype(element);
    for_each_row(threads, out.size[0], rotated * size, [&](Index row) {
      for (Index head = 0; head < rotated; ++head) {
        const T* x = row_of<T>(qkv, row) + head * size;
        T* y = row_of<T>(out, row) + head * size;
        In gain = head < heads ? q_norm : k_norm;
        if (!gain) {
          rotate(x, rotation, row, size, 1, y);
          continue;
        }
        alignas(kCacheLine) float normed[kLargestHead];
        const float scale = inverse_rms_of(vectors(x, size), size, eps);
        for (Index i = 0; i < size; i += kLanes)
          store(normed + i, load(x + i, size - i) * scale * load(gain.floats() + i, size - i));
        rotate(normed, rotation, row, size, 1, y);
      }
    });
  });
}

void norm_rope_backward(int threads, In qkv, In rotation, In q_norm, In k_norm, Out grad, Out grad_norms,
                        Index heads, float eps) {
  const Index rotated = (qkv.size[1] + heads) / 2, size = qkv.size[2];
  with_type(qkv, [&](auto element) {
    using T = decltype(element);
    sum_over_rows(threads, qkv.size[0], rotated * size, 2, size, grad_norms, [&](Index row, float* sums) {
      for (Index head = 0; head < rotated; ++head) {
        T* g = row_of<T>(grad, row) + head * size;
        In gain = head < heads ? q_norm : k_norm;
        if (!gain) {
          rotate(g, rotation, row, size, -1, g);
          continue;
        }
        alignas(kCacheLine) float upstream[kLargestHead];
        rotate(g, rotation, row, size, -1, upstream);
        norm_backward(vectors(row_of<T>(qkv, row) + head * size, size), vectors(upstream, size),
                      gain.floats(), size, eps, sums + (head >= heads) * round_up(size, kLanes),
                      [&](Index i, Vec of_x, Vec) { store(g + i, of_x, size - i); });
      }
    });
  });
}

void swiglu_forward(int threads, In gate_up, Out y, float slope, float cubic, float limit, float shift,
                    bool interleaved) {
  const Gating gating{slope, cubic, limit ? limit : kInfinity, shift, interleaved, y.size[1]};
  with_type(y, [&](auto element) {
    using T = decltype(element);
    for_each_row(threads, y.size[0], gating.size, [&](Index row) {
      const T* input = row_of<T>(gate_up, row);
      T* out = row_of<T>(y, row);
      const Gating g = gating;
      for (Index i = 0; i < g.size; i += kLanes) {
        const auto [gate, up] = g.limited(g.read(input, i));
        store(out + i, gate * g.opening(gate) * up, g.size - i);
      }
    });
  });
}

void swiglu_backward(int threads, In gate_up, In grad_y, Out grad, Out y, float slope, float cubic,
                     float limit, float shift, bool interleaved) {
  const Gating gating{slope, cubic, limit ? limit : kInfinity, shift, interleaved, grad_y.size[1]};
  with_type(grad, [&](auto element) {
    using T = decltype(element);
    for_each_row(threads, grad_y.size[0], gating.size, [&](Index row) {
      const T *input = row_of<T>(gate_up, row), *upstream = row_of<T>(grad_y, row);
      T *out = row_of<T>(grad, row), *again = row_of<T>(y, row);
      const Gating g = gating;
      for (Index i = 0; i < g.size; i += kLanes) {
        const Pair raw = g.read(input, i);
        const auto [gate, up] = g.limited(raw);
        const Vec open = g.opening(gate), passed = open * load(upstream + i, g.size - i);
        const Vec steepness = gate * (1.0f - open) * (g.slope + 3 * g.cubic * gate * gate);
        g.write(out, i,
                {raw.gate > g.limit ? Vec{} : passed * up * (1.0f + steepness),
                 (raw.up > g.limit) | (raw.up < -g.limit) ? Vec{} : passed * gate});
        if (again) store(again + i, gate * open * up, g.size - i);
      }
    });
  });
}

}  // namespace fastrl::FASTRL_ISA
