// The engine's linear layers: weights packed once, in the order that the register tile reads them.
#pragma once

#include "cpu/decoder.h"
#include "cpu/kernels.h"
#include "cpu/tile.h"

namespace fastrl::FASTRL_ISA {

constexpr Index kGroupRows = 128;

// At most kGroupRows neighbouring rows, and the matrix that they are multiplied by.
struct Group {
  Index matrix, first, rows;
};

struct Groups {
  const Group* data;
  Index count;
};

// One of the equal groups that rows [first, first + rows) are cut into.
inline Group block_of(Index matrix, Index first, Index rows, Index block) {
  const Index blocks = ceil_div(rows, kGroupRows), begin = rows * block / blocks;
  return {matrix, first + begin, rows * (block + 1) / blocks - begin};
}

// Inside with_team: y = x * weight^T + bias, or y += that. Rows of x are zero-padded to whole words.
// `words` is scratch for x in the number format of the weight.
void project(const PackedLinear& linear, Rows x, Rows words, Index rows, Rows y, Index outputs, bool add);

// The same with a matrix for each group of rows.
void project_groups(const PackedLinear& linear, Groups groups, Rows x, Rows words, Index rows, Rows y,
                    Index outputs);

// Copies out row `index` of the weight: an embedding.
void unpack_row(const PackedLinear& linear, Index index, Index size, float* row);

}  // namespace fastrl::FASTRL_ISA
