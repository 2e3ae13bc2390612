// Memory that a kernel needs for the length of one call.
#pragma once

#include "view.h"

namespace fastrl {

// `parts` uninitialised arrays of 4-byte elements, each on its own cache lines. Throws std::bad_alloc.
class Scratch {
 public:
  explicit Scratch(Index elements, Index parts = 1);
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  float* operator[](Index part) const;

 private:
  Index stride_;
  void* allocation_;
};

// Asks for huge pages under a large fresh buffer: faulting it in 4 KiB at a time costs more than filling it.
void expect_to_fill(void* data, Index bytes);

// Takes a part of a mapped file out of memory. Whoever reads it again finds the same values.
void page_out(void* data, Index bytes);

// Stops malloc from returning freed memory to the system, or lets it again and returns what is free now.
void keep_freed_memory(bool keep);
void return_freed_memory();

}  // namespace fastrl
