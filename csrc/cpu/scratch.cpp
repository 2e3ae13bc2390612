#include "cpu/scratch.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <new>

#ifdef __GLIBC__
#include <malloc.h>
#endif

namespace fastrl {

namespace {
constexpr Index kLine = 64;

std::uintptr_t align_up(const void* address, std::uintptr_t alignment) {
  return (reinterpret_cast<std::uintptr_t>(address) + alignment - 1) & ~(alignment - 1);
}
}  // namespace

// Aligned by hand: glibc cannot reuse a freed aligned block for the next request of the same size.
Scratch::Scratch(Index elements, Index parts)
    : stride_((elements * 4 + kLine - 1) / kLine * kLine), allocation_(std::malloc(stride_ * parts + kLine)) {
  if (!allocation_) throw std::bad_alloc();
}

Scratch::~Scratch() { std::free(allocation_); }

float* Scratch::operator[](Index part) const {
  return reinterpret_cast<float*>(align_up(allocation_, kLine) + part * stride_);
}

void expect_to_fill([[maybe_unused]] void* data, [[maybe_unused]] Index bytes) {
#ifdef MADV_HUGEPAGE
  constexpr Index kHugePage = 2 << 20;
  if (bytes < 4 * kHugePage) return;
  madvise(reinterpret_cast<void*>(align_up(data, kHugePage)), (bytes / kHugePage - 1) * kHugePage,
          MADV_HUGEPAGE);
#endif
}

void page_out([[maybe_unused]] void* data, [[maybe_unused]] Index bytes) {
#ifdef MADV_PAGEOUT
  const Index page = sysconf(_SC_PAGESIZE);
  if (bytes >= 2 * page)
    madvise(reinterpret_cast<void*>(align_up(data, page)), (bytes / page - 1) * page, MADV_PAGEOUT);
#endif
}

void keep_freed_memory([[maybe_unused]] bool keep) {
#ifdef __GLIBC__
  // The second values are where glibc's own adjustment ends up in a process that frees large blocks.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, keep ? -1 : 64 << 20);
#endif
  if (!keep) return_freed_memory();
}

void return_freed_memory() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

}  // namespace fastrl
