// Runs a grid on one host thread, with a fibre for each CUDA thread.
//
// A warp runs as far as it can, to a barrier or to its end, before the next starts. With CUDA_HOST_ORDER set
// to "reverse", blocks, warps and lanes go backwards. A read that lacks its barrier is too early in one of
// the two.
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <string_view>

#include "cuda_runtime.h"

dim3 threadIdx, blockIdx, blockDim;

// Saves the callee-saved registers and changes stacks. swapcontext would also make a system call.
extern "C" void switch_stack(void** from, void* to);
asm(R"(
  .pushsection .text
switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

namespace shim {
namespace {

constexpr unsigned kWarp = 32, kMaxThreads = 1024;
constexpr unsigned kStackWords = 8192 + 24;  // not a power of two, or all stacks would share a few cache sets

enum Wait { kExchange, kBarrier, kEnd };

struct Fibre {
  void* stack_pointer;
  Wait wait;
  int line;
};

alignas(16) void* stacks[kMaxThreads][kStackWords];
Fibre fibres[kMaxThreads];
void* scheduler;
const std::function<void()>* running;
Offer offers[2][kWarp];  // two sets, since one lane makes its next offer before another has read the last
unsigned turn;

const char* const order = std::getenv("CUDA_HOST_ORDER");
const bool reversed = order && std::string_view(order) == "reverse";
unsigned nth(unsigned i, unsigned count) { return reversed ? count - 1 - i : i; }

void wait_for(Wait wait, int line) {
  Fibre& self = fibres[threadIdx.x];
  self.wait = wait, self.line = line;
  switch_stack(&self.stack_pointer, scheduler);
}

void fibre_main() {
  (*running)();
  wait_for(kEnd, 0);
}

// What `count` threads wait for. It must be one and the same thing.
Wait common_wait(const Fibre* first, unsigned count) {
  for (const Fibre* fibre = first; fibre < first + count; ++fibre)
    if (fibre->wait != first->wait || fibre->line != first->line)
      fail("threads diverged at a barrier or a shuffle");
  return first->wait;
}

void run_warp(unsigned first) {
  do {
    turn ^= 1;
    for (unsigned lane = 0; lane < kWarp; ++lane) {
      threadIdx.x = first + nth(lane, kWarp);
      switch_stack(&scheduler, fibres[threadIdx.x].stack_pointer);
    }
  } while (common_wait(fibres + first, kWarp) == kExchange);
}

void run_block(unsigned threads) {
  for (unsigned i = 0; i < threads; ++i) {
    void** const top = stacks[i] + kStackWords;  // six registers to pop, where to return, and a null caller
    top[-2] = reinterpret_cast<void*>(fibre_main);
    fibres[i].stack_pointer = top - 8;
  }
  do {
    for (unsigned warp = 0; warp < threads / kWarp; ++warp) run_warp(nth(warp, threads / kWarp) * kWarp);
  } while (common_wait(fibres, threads) == kBarrier);
}

}  // namespace

void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& kernel) {
  static std::mutex device;
  const std::lock_guard lock(device);
  if (threads % kWarp) fail("a block must be whole warps");
  running = &kernel;
  blockDim.x = threads;
  for (unsigned block = 0; block < blocks; ++block) {
    blockIdx.x = nth(block, blocks);
    run_block(threads);
  }
}

void barrier(int line) { wait_for(kBarrier, line); }

const Offer* exchange(const Offer& offer, int line) {
  Offer* const lanes = offers[turn];
  lanes[threadIdx.x % kWarp] = offer;
  wait_for(kExchange, line);
  return lanes;
}

void fail(const char* why) {
  std::fprintf(stderr, "CUDA shim: %s (block %u)\n", why, blockIdx.x);
  std::_Exit(1);
}

}  // namespace shim
