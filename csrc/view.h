// A tensor as kernels see it. Python has checked shapes, dtypes and devices before a kernel runs.
#pragma once

#include <cstdint>

namespace fastrl {

using Index = std::int64_t;

enum class DType { kFloat32, kBFloat16, kFloat16, kInt64, kInt32, kInt8, kBool };

struct View {
  static constexpr int kMaxRank = 6;

  void* data = nullptr;  // null for None, and for a tensor with no elements
  DType dtype = DType::kFloat32;
  Index size[kMaxRank] = {};
  Index stride[kMaxRank] = {};  // in elements

  // Always inlined: an outlined copy could be shared between instruction sets by the linker.
  template <class T>
  __attribute__((always_inline)) T* as() const {
    return static_cast<T*>(data);
  }
  __attribute__((always_inline)) float* floats() const { return as<float>(); }
  __attribute__((always_inline)) explicit operator bool() const { return data != nullptr; }
};

constexpr Index kIgnoredToken = -100;

}  // namespace fastrl
