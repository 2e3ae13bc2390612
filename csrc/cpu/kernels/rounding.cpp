// Rounding to bfloat16 without bias. fastrl/reference/rounding.py defines it.
#include "cpu/kernels.h"
#include "cpu/memory.h"
#include "cpu/parallel.h"

namespace fastrl::FASTRL_ISA {

void narrow(int threads, In weight, Out out, In table, Index start, float scale) {
  constexpr Index kPiece = 4096;
  const Index period = table.size[0] / 2;
  Index count = 1;
  for (int axis = 0; axis < View::kMaxRank && weight.size[axis]; ++axis) count *= weight.size[axis];
  // Only a matrix may have gaps, between its rows.
  const Index width = out.size[1] && !out.size[2] ? out.size[1] : count, pieces = ceil_div(width, kPiece);
  for_each_row(threads, count / width * pieces, min(width, kPiece), [&](Index task) {
    const Index row = task / pieces, first = task % pieces * kPiece, size = min(kPiece, width - first);
    const float* from = weight.floats() + row * width + first;
    const std::int32_t* offsets = table.as<std::int32_t>() + (start + row * width + first) % period;
    std::uint16_t* to = out.as<std::uint16_t>() + row * out.stride[0] + first;
    for (Index i = 0; i < size; i += kLanes) {
      const Vec x = load(from + i, size - i) * scale;
      const Bits bits = x != x ? Bits{} + 0x7fc0 : ((Bits)x + load_bytes<Bits>(offsets + i)) >> 16;
      const Halves halves = __builtin_convertvector(bits, Halves);
      if (size - i >= kLanes) {
        __builtin_memcpy(to + i, &halves, sizeof halves);
      } else {
        __builtin_memcpy(to + i, &halves, (size - i) * 2);
      }
    }
  });
}

}  // namespace fastrl::FASTRL_ISA
