// The engine's linear layers: weights packed once, in the order that the register tile reads them.
#pragma once

#include "cpu/kernels.h"
#include "cpu/tile.h"

namespace fastrl::FASTRL_ISA {

// Inside with_team: y = x * weight^T + bias, or y += that. Rows of x are zero-padded to whole words.
// `words` is scratch for x in the number format of the weight.
void project(const PackedLinear& linear, Index layer, Rows x, Rows words, Index rows, Rows y, Index outputs,
             bool add);

// Copies out row `index` of the weight: an embedding.
void unpack_row(const PackedLinear& linear, Index index, Index size, float* row);

}  // namespace fastrl::FASTRL_ISA
