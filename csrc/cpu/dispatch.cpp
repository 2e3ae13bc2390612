// Which instruction sets this CPU has. This file is built with baseline flags.
#include "cpu/kernels.h"

namespace fastrl {

namespace baseline {
extern const Kernels kernels;
}
namespace avx2 {
extern const Kernels kernels;
}
namespace avx512 {
extern const Kernels kernels;
}

const Kernels* const* supported_kernels() {
#ifdef __x86_64__
  // Every CPU with these two also has F16C, which older compilers cannot ask about.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") &&
                          __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                          __builtin_cpu_supports("avx512vl");
  static const Kernels* const supported[] = {&baseline::kernels, has_avx2 ? &avx2::kernels : nullptr,
                                             has_avx512 ? &avx512::kernels : nullptr, nullptr};
#else
  static const Kernels* const supported[] = {&baseline::kernels, nullptr};
#endif
  return supported;
}

}  // namespace fastrl
