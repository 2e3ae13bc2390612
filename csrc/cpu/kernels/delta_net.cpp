// What stands around the delta rule in training: the convolution along a tree's paths, and the gated norm.
#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/rows.h"

namespace fastrl::FASTRL_ISA {
namespace {

struct Taps {
  In weight, ancestors;
  Index width = weight.size[0], channels = weight.size[1];

  Index source(Index row, Index tap) const { return ancestors.as<std::int32_t>()[row * width + tap]; }
  FASTRL_INLINE Vec gain(Index tap, Index i) const {
    return load(weight.floats() + tap * channels + i, channels - i);
  }

  template <class T>
  FASTRL_INLINE Vec sum(const T* x, Index stride, Index row, Index i) const {
    Vec total = {};
    for (Index tap = 0; tap < width; ++tap)
      if (const Index from = source(row, tap); from >= 0)
        total += gain(tap, i) * load(x + from * stride + i, channels - i);
    return total;
  }
};

FASTRL_INLINE Vec silu_slope(Vec x, Vec open) { return open * (1.0f + x * (1.0f - open)); }

}  // namespace

void tree_conv_forward(int threads, In x, In weight, In ancestors, Out y) {
  const Taps taps{weight, ancestors};
  with_elements(x, [&](auto* input) {
    for_each_row(threads, x.size[0], taps.channels, [&](Index row) {
      for (Index i = 0; i < taps.channels; i += kLanes) {
        const Vec sum = taps.sum(input, x.stride[0], row, i);
        store(decltype(input)(y.data) + row * y.stride[0] + i, sum * sigmoid(sum), taps.channels - i);
      }
    });
  });
}

void tree_conv_backward(int threads, In x, In weight, In ancestors, In forks, Out grad_y, Out grad_x,
                        Out grad_weight) {
  const Taps taps{weight, ancestors};
  const Index rows = x.size[0], size = taps.channels, last = taps.width - 1;
  with_elements(x, [&](auto* input) {
    const auto slopes = [&](Index row) { return decltype(input)(grad_y.data) + row * grad_y.stride[0]; };
    const auto result = [&](Index row) { return decltype(input)(grad_x.data) + row * grad_x.stride[0]; };
    sum_over_rows(threads, rows, size, taps.width, size, grad_weight, [&](Index row, float* sums) {
      for (Index i = 0; i < size; i += kLanes) {
        const Index left = size - i;
        const Vec sum = taps.sum(input, x.stride[0], row, i);
        const Vec slope = load(slopes(row) + i, left) * silu_slope(sum, sigmoid(sum));
        store(slopes(row) + i, slope, left);
        for (Index tap = 0; tap <= last && grad_weight; ++tap) {
          if (const Index from = taps.source(row, tap); from >= 0) {
            float* to = sums + tap * round_up(size, kLanes) + i;
            store(to, load(to) + slope * load(input + from * x.stride[0] + i, left));
          }
        }
      }
    });
    // A row gathers from the rows just after it. Those that read it across a fork add to it afterwards.
    for_each_row(threads, rows, size, [&](Index row) {
      for (Index i = 0; i < size; i += kLanes) {
        Vec sum = {};
        for (Index ahead = 0; ahead <= min(last, rows - 1 - row); ++ahead)
          if (taps.source(row + ahead, last - ahead) == row)
            sum += taps.gain(last - ahead, i) * load(slopes(row + ahead) + i, size - i);
        store(result(row) + i, sum, size - i);
      }
    });
    for (Index fork = 0; fork < forks.size[0]; ++fork) {
      for (Index tap = 0, row = forks.as<std::int32_t>()[fork]; tap < last; ++tap) {
        const Index to = taps.source(row, tap);
        for (Index i = 0; i < size && to >= 0 && to != row - (last - tap); i += kLanes) {
          const Vec more = taps.gain(tap, i) * load(slopes(row) + i, size - i);
          store(result(to) + i, load(result(to) + i, size - i) + more, size - i);
        }
      }
    }
  });
}

void gated_norm_forward(int threads, In x, In gate, In weight, Out y, float eps) {
  const Index size = x.size[2], width = x.size[1] * size;
  with_elements(x, [&](auto* input) {
    const auto row_of = [&](In t, Index row) { return decltype(input)(t.data) + row * t.stride[0]; };
    for_each_row(threads, x.size[0], width, [&](Index row) {
      for (Index at = 0; at < width; at += size) {
        const auto get = [&](In t, Index i) { return load(row_of(t, row) + at + i, size - i); };
        Vec squares = {};
        for (Index i = 0; i < size; i += kLanes) squares += get(x, i) * get(x, i);
        const float scale = 1 / __builtin_sqrtf(sum_lanes(squares) / size + eps);
        for (Index i = 0; i < size; i += kLanes) {
          const Vec z = get(gate, i), normed = get(x, i) * scale * load(weight.floats() + i, size - i);
          store(row_of(y, row) + at + i, normed * z * sigmoid(z), size - i);
        }
      }
    });
  });
}

void gated_norm_backward(int threads, In x, In gate, In weight, In grad_y, Out grad_x, Out grad_gate, Out y,
                         Out grad_weight, float eps) {
  const Index rows = x.size[0], size = x.size[2], width = x.size[1] * size;
  with_elements(x, [&](auto* input) {
    const auto row_of = [&](In t, Index row) { return decltype(input)(t.data) + row * t.stride[0]; };
    sum_over_rows(threads, rows, width, 1, size, grad_weight, [&](Index row, float* sums) {
      alignas(kCacheLine) float of_unit[kLargestHead];
      for (Index at = 0; at < width; at += size) {
        const auto get = [&](In t, Index i) { return load(row_of(t, row) + at + i, size - i); };
        Vec squares = {}, along = {};
        for (Index i = 0; i < size; i += kLanes) squares += get(x, i) * get(x, i);
        const float scale = 1 / __builtin_sqrtf(sum_lanes(squares) / size + eps);
        for (Index i = 0; i < size; i += kLanes) {
          const Vec z = get(gate, i), open = sigmoid(z), unit = get(x, i) * scale, upstream = get(grad_y, i);
          const Vec gain = load(weight.floats() + i, size - i), of_normed = upstream * z * open;
          store(row_of(grad_gate, row) + at + i, upstream * unit * gain * silu_slope(z, open), size - i);
          if (y) store(row_of(y, row) + at + i, unit * gain * z * open, size - i);
          store(sums + i, load(sums + i) + of_normed * unit);
          store(of_unit + i, of_normed * gain);
          along += of_normed * gain * unit;
        }
        const float mean = sum_lanes(along) / size * scale;
        for (Index i = 0; i < size; i += kLanes)
          store(row_of(grad_x, row) + at + i, (load(of_unit + i) - get(x, i) * mean) * scale, size - i);
      }
    });
  });
}

}  // namespace fastrl::FASTRL_ISA
