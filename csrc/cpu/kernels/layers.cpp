// RMS norm, SwiGLU and RoPE for the training pass.
#include "cpu/layers.h"

#include "cpu/kernels.h"
#include "cpu/parallel.h"

namespace fastrl::FASTRL_ISA {

static float* row_of(In tensor, Index row) { return tensor.floats() + row * tensor.stride[0]; }

void rms_norm_forward(int threads, In x, In weight, Out y, float eps) {
  for_each_row(threads, x.size[0], x.size[1], [&](Index row) {
    rms_norm_row(row_of(x, row), weight.floats(), x.size[1], eps, row_of(y, row));
  });
}

void rms_norm_backward(int threads, In x, In weight, In grad_y, In addend, Out grad_x, Out grad_weight,
                       float eps) {
  const Index rows = x.size[0], size = x.size[1], parts = threads_for(threads, rows, size);
  const Scratch partial(size, parts);
  with_team(parts, [&](int) {
    share(parts, [&](Index part) {
      float* sum = partial[part];
      fill_zero(sum, round_up(size, kLanes) * 4);
      for (Index row = rows * part / parts; row < rows * (part + 1) / parts; ++row) {
        const float *input = row_of(x, row), *upstream = row_of(grad_y, row), *gain = weight.floats();
        const float scale = inverse_rms(input, size, eps);
        Vec dot = {};
        for (Index i = 0; i < size; i += kLanes) {
          const Vec both = load(upstream + i, size - i) * load(input + i, size - i) * scale;
          store(sum + i, load(sum + i) + both);
          dot += both * load(gain + i, size - i);
        }
        const float along = sum_lanes(dot) / size * scale;
        for (Index i = 0; i < size; i += kLanes) {
          const Index left = size - i;
          const Vec grad =
              scale * (load(upstream + i, left) * load(gain + i, left) - load(input + i, left) * along);
          store(row_of(grad_x, row) + i, addend ? grad + load(row_of(addend, row) + i, left) : grad, left);
        }
      }
    });
  });
  for (Index i = 0; i < size; i += kLanes) {
    Vec total = {};
    for (Index part = 0; part < parts; ++part) total += load(partial[part] + i);
    store(grad_weight.floats() + i, total, size - i);
  }
}

void swiglu_forward(int threads, In gate_up, Out y) {
  for_each_row(threads, y.size[0], y.size[1],
               [&](Index row) { swiglu_row(row_of(gate_up, row), y.size[1], row_of(y, row)); });
}

void swiglu_backward(int threads, In gate_up, In grad_y, Out grad) {
  const Index size = grad_y.size[1];
  for_each_row(threads, grad_y.size[0], size, [&](Index row) {
    const float *input = row_of(gate_up, row), *upstream = row_of(grad_y, row);
    float* out = row_of(grad, row);
    for (Index i = 0; i < size; i += kLanes) {
      const Vec gate = load(input + i, size - i), up = load(input + size + i, size - i);
      const Vec open = sigmoid(gate), passed = open * load(upstream + i, size - i);
      store(out + i, passed * up * (1.0f + gate * (1.0f - open)), size - i);
      store(out + size + i, passed * gate, size - i);
    }
  });
}

void rope(int threads, In x, In rotation, Out y, bool inverse) {
  const Index heads = x.size[1], size = x.size[2];
  for_each_row(threads, x.size[0], heads * size, [&](Index row) {
    for (Index at = 0; at < heads * size; at += size)
      rope_head(row_of(x, row) + at, row_of(rotation, row), size, inverse ? -1 : 1, row_of(y, row) + at);
  });
}

}  // namespace fastrl::FASTRL_ISA
