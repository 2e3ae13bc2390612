// Precompiled and put before each kernel: the intrinsics take longer to parse than most kernels to compile.
#include <cstdlib>
#include <utility>

#ifdef __x86_64__
#include <immintrin.h>
#else
#include <arm_neon.h>
#endif

// With this variable set, the AVX-512 build takes the paths of a CPU that has neither VNNI nor BF16.
#define __builtin_cpu_supports(feature) (!std::getenv("NO_DOT_PRODUCTS") && __builtin_cpu_supports(feature))
