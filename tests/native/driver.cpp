// Runs kernel calls that arrive on stdin, so that Python can use a build that it cannot load.
// remote.py is the other end. Usage: driver INSTRUCTION_SET
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <tuple>
#include <type_traits>

#include "cpu/decoder.h"
#include "cpu/kernels.h"

using namespace fastrl;

namespace {

constexpr int kSecondsPerCall = 120;  // a kernel that never returns ends the process

// Each is allocated alone and to the byte, so that AddressSanitizer guards both of its ends.
struct Buffer {
  char* data;
  size_t bytes;
} buffers[1024];

void receive(void* to, size_t bytes) {
  if (std::fread(to, 1, bytes, stdin) != bytes) std::exit(0);
}

template <class T>
T next();
template <>
View next();
template <>
Layers next();

// Every number travels as a double. Before each field of a struct, one says whether it follows.
template <class T>
T next() {
  if constexpr (std::is_arithmetic_v<T>) {
    double number;
    receive(&number, sizeof number);
    return static_cast<T>(number);
  } else {
    T value{};
    const auto read = [](auto& field) {
      using Field = std::decay_t<decltype(field)>;
      if (next<bool>()) field = next<Field>();
    };
    value.fill([&](const char*, auto&... fields) { (read(fields), ...); });
    return value;
  }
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

template <>
Layers next() {
  static Layer layers[16];
  const Index count = next<Index>();
  for (Index i = 0; i < count; ++i) layers[i] = next<Layer>();
  return {layers, count};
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
    void* data;  // aligned as torch's storage is, since some kernels then read it in place
    if (posix_memalign(&data, 64, bytes)) std::abort();
    buffers[i] = {static_cast<char*>(data), bytes};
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
