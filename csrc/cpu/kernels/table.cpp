// Gathers this instruction set's kernels.
#include "cpu/kernels.h"
#include "cpu/tile.h"

#define FASTRL_QUOTE(name) #name
#define FASTRL_NAME(name) FASTRL_QUOTE(name)
#define FASTRL_ADDRESS(kernel, ...) kernel,

namespace fastrl::FASTRL_ISA {

extern const Kernels kernels;
const Kernels kernels = {FASTRL_NAME(FASTRL_ISA), kLanes, kPanelWidth, bfloat16_instructions,
                         FASTRL_KERNELS(FASTRL_ADDRESS)};

}  // namespace fastrl::FASTRL_ISA
