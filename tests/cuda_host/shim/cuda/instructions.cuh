// Stands in for csrc/cuda/instructions.cuh, following the PTX manual's layouts of matrix fragments.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

namespace fastrl::gpu {

inline float fast_exp2(float x) { return x < -126 ? 0 : exp2f(x); }

inline float dot(__nv_bfloat16, std::uint32_t a, std::uint32_t b) {
  return __uint_as_float(a << 16) * __uint_as_float(b << 16) +
         __uint_as_float(a & 0xffff0000) * __uint_as_float(b & 0xffff0000);
}
inline float dot(__half, std::uint32_t a, std::uint32_t b) {
  const auto at = [](std::uint32_t word, int shift) { return __half2float(__ushort_as_half(word >> shift)); };
  return at(a, 0) * at(b, 0) + at(a, 16) * at(b, 16);
}
inline float dot(float, std::uint32_t a, std::uint32_t b) {
  return __uint_as_float(a & 0xffffe000) * __uint_as_float(b & 0xffffe000);
}

// Counted in words, A is 16 x 8 and B is 8 x 8 in both m16n8k16 and m16n8k8. With g = lane / 4, t = lane % 4:
//   a = A[g][t], A[g + 8][t], A[g][t + 4], A[g + 8][t + 4]
//   b = B[t][g], B[t + 4][g]
//   c = C[g][2t], C[g][2t + 1], C[g + 8][2t], C[g + 8][2t + 1]
template <class T>
void mma(T type, float (&c)[4], const std::uint32_t (&a)[4], const std::uint32_t (&b)[2]) {
  const shim::Offer* lanes = shim::exchange({a[0], a[1], a[2], a[3], b[0], b[1]}, __LINE__);
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < 4; ++i)
    for (int k = 0; k < 8; ++k) {
      const int column = 2 * t + i % 2;
      c[i] += dot(type, lanes[4 * g + k % 4][i / 2 + 2 * (k / 4)], lanes[4 * column + k % 4][4 + k / 4]);
    }
}

}  // namespace fastrl::gpu
