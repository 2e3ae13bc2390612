// Stands in for csrc/cpu/scratch.cpp under AddressSanitizer. Each part is an allocation of its own, so that
// running into the next one is caught, and is full of NaN, so that reading before writing shows.
#include <cstdlib>
#include <cstring>

#include "cpu/scratch.h"

namespace fastrl {

Scratch::Scratch(Index elements, Index parts)
    : stride_((elements * 4 + 63) / 64 * 64), allocation_(std::calloc(parts + 1, sizeof(void*))) {
  for (Index part = 0; part < parts; ++part)
    static_cast<void**>(allocation_)[part] = std::memset(std::aligned_alloc(64, stride_), 0xff, stride_);
}

Scratch::~Scratch() {
  for (void** part = static_cast<void**>(allocation_); *part; ++part) std::free(*part);
  std::free(allocation_);
}

float* Scratch::operator[](Index part) const { return static_cast<float**>(allocation_)[part]; }

void expect_to_fill(void*, Index) {}

}  // namespace fastrl
