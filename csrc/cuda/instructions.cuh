// All the inline PTX. tests/cuda_host/shim has a file of this name that says the same in C++.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

namespace fastrl::gpu {

// One instruction, good to 2 ulp. exp2f spends three more on results below 2^-126.
__device__ __forceinline__ float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

#define FASTRL_MMA(shape, type)                                                       \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type                \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// c[16, 8] += a b on the tensor cores, for a whole warp. The first argument names the type in the words.
__device__ __forceinline__ void mma(__nv_bfloat16, float (&c)[4], const std::uint32_t (&a)[4],
                                    const std::uint32_t (&b)[2]) {
  FASTRL_MMA("m16n8k16", "bf16");
}
__device__ __forceinline__ void mma(__half, float (&c)[4], const std::uint32_t (&a)[4],
                                    const std::uint32_t (&b)[2]) {
  FASTRL_MMA("m16n8k16", "f16");
}
// Reads only the top 19 bits of each word.
__device__ __forceinline__ void mma(float, float (&c)[4], const std::uint32_t (&a)[4],
                                    const std::uint32_t (&b)[2]) {
  FASTRL_MMA("m16n8k8", "tf32");
}

#undef FASTRL_MMA

}  // namespace fastrl::gpu
