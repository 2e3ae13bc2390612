// Runs kernel calls that arrive on stdin, so that Python can use a build that it cannot load.
// remote.py is the other end. Usage: driver INSTRUCTION_SET
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <tuple>
#include <type_traits>

#include "cpu/kernels.h"

using namespace fastrl;

namespace {

constexpr int kSecondsPerCall = 120;  // a kernel that never returns ends the process

// Each is allocated alone and to the byte, so that AddressSanitizer guards both of its ends.
struct Buffer {
  char* data;
  size_t bytes;
} buffers[64];

void receive(void* to, size_t bytes) {
  if (std::fread(to, 1, bytes, stdin) != bytes) std::exit(0);
}

// Every number travels as a double.
template <class T>
T next() {
  double number;
  receive(&number, sizeof number);
  return static_cast<T>(number);
}

template <>
View next() {
  View view;
  const Index buffer = next<Index>(), offset = next<Index>();
  if (buffer >= 0) view.data = buffers[buffer].data + offset;
  view.dtype = DType(next<int>());
  for (int axis = 0, rank = next<int>(); axis < rank; ++axis) {
    view.size[axis] = next<Index>();
    view.stride[axis] = next<Index>();
  }
  return view;
}

template <class... Fields>
void fill(Fields&... fields) {
  ((fields = next<Fields>()), ...);
}

template <>
PackedLinear next() {
  return {next<View>(), next<View>(), next<View>()};
}

template <>
Decoder next() {
  Decoder d;
  fill(d.embedding, d.qkv, d.output, d.gate_up, d.down, d.head, d.attention_norm, d.mlp_norm, d.q_norm,
       d.k_norm, d.final_norm, d.rotation, d.windows, d.cache, d.vocab, d.hidden, d.intermediate, d.heads,
       d.kv_heads, d.head_size, d.eps);
  return d;
}

template <>
Step next() {
  Step s;
  fill(s.tokens, s.positions, s.sequences, s.page_table, s.draw_rows, s.settings, s.seeds, s.counters);
  return s;
}

template <class... Args>
void call(void (*kernel)(Args...)) {
  // Braces, because they read the arguments in order.
  std::apply(kernel, std::tuple<std::decay_t<Args>...>{next<std::decay_t<Args>>()...});
}

void serve_call(const Kernels& kernels) {
  const int wanted = next<int>(), count = next<int>();
  for (int i = 0; i < count; ++i) {
    const size_t bytes = next<size_t>();
    buffers[i] = {static_cast<char*>(std::malloc(bytes)), bytes};
    receive(buffers[i].data, bytes);
  }
  alarm(kSecondsPerCall);
  int index = 0;
#define CALL_IF_WANTED(kernel, ...) \
  if (index++ == wanted) call(kernels.kernel);
  FASTRL_KERNELS(CALL_IF_WANTED)
  alarm(0);
  std::putchar('.');  // a call with no buffers is answered too
  for (int i = 0; i < count; ++i) {
    std::fwrite(buffers[i].data, 1, buffers[i].bytes, stdout);
    std::free(buffers[i].data);
  }
}

}  // namespace

int main(int, char** argv) {
  for (auto build = supported_kernels(); *build; ++build) {
    if (std::strcmp((*build)->name, argv[1])) continue;
#define NAME(kernel, ...) " " #kernel
    std::printf("%d %d" FASTRL_KERNELS(NAME) "\n", (*build)->lanes, (*build)->panel_width);
    while (std::fflush(stdout) == 0) serve_call(**build);
  }
  std::fprintf(stderr, "this CPU has no %s\n", argv[1]);
  return 1;
}
