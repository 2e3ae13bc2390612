// Rows of a tensor in any float dtype, for the kernels of the training layer.
#pragma once

#include <type_traits>

#include "cpu/kernels.h"
#include "cpu/memory.h"
#include "cpu/parallel.h"

namespace fastrl::FASTRL_ISA {

constexpr Index kLargestHead = 512;

// Null for an absent tensor.
template <class T = float>
T* row_of(In tensor, Index row) {
  return tensor ? tensor.as<T>() + row * tensor.stride[0] : nullptr;
}

// Calls body(T{}) with the type of the tensor's elements.
template <class Body>
void with_type(In tensor, Body body) {
  with_elements(tensor, [&](auto* data) { body(std::remove_pointer_t<decltype(data)>{}); });
}

// Calls body(row, sums) on every row. `total`, if it is there, gets the [count, size] sums of all of them.
template <class Body>
void sum_over_rows(int threads, Index rows, Index columns, Index count, Index size, Out total, Body body) {
  const Index parts = threads_for(threads, rows, columns), padded = round_up(size, kLanes);
  const Scratch partial(count * padded, parts);
  with_team(parts, [&](int) {
    share(parts, [&](Index part) {
      fill_zero(partial[part], count * padded * 4);
      for (Index row = rows * part / parts; row < rows * (part + 1) / parts; ++row) body(row, partial[part]);
    });
  });
  for (Index line = 0; line < count && total; ++line) {
    for (Index i = 0; i < size; i += kLanes) {
      Vec sum = {};
      for (Index part = 0; part < parts; ++part) sum += load(partial[part] + line * padded + i);
      store(total.floats() + line * size + i, sum, size - i);
    }
  }
}

// `count` values from element `at`. Zeros follow them, up to a whole vector.
inline void read_row(const View& tensor, Index at, Index count, float* to) {
  with_elements(tensor, [&](const auto* data) {
    for (Index i = 0; i < count; i += kLanes) store(to + i, load(data + at + i, count - i));
  });
}

inline void write_row(const float* from, Index count, const View& tensor, Index at, bool add = false) {
  with_elements(tensor, [&](auto* data) {
    for (Index i = 0; i < count; i += kLanes) {
      const Vec old = add ? load(data + at + i, count - i) : Vec{};
      store(data + at + i, old + load(from + i, count - i), count - i);
    }
  });
}

// For rows that are padded to whole vectors.
inline float dot_rows(const float* a, const float* b, Index count) {
  Vec sum = {};
  for (Index i = 0; i < count; i += kLanes) sum += load(a + i) * load(b + i);
  return sum_lanes(sum);
}

inline void scale_row(const float* from, float factor, Index count, float* to) {
  for (Index i = 0; i < count; i += kLanes) store(to + i, load(from + i) * factor);
}

inline void add_scaled_row(const float* from, float factor, Index count, float* to) {
  for (Index i = 0; i < count; i += kLanes) store(to + i, load(to + i) + load(from + i) * factor);
}

}  // namespace fastrl::FASTRL_ISA
