// Stands in for csrc/cpu/bfloat16_instructions.h, with each instruction as Intel's manual defines it.
// The variable BFLOAT16 says which the CPU is to have: "dot", "tiles", or neither.
#pragma once

#include <cstdlib>

#include "cpu/simd.h"

namespace fastrl::FASTRL_ISA {

inline bool modelled(const char* name) {
  const char* wanted = std::getenv("BFLOAT16");
  return wanted && !__builtin_strcmp(wanted, name);
}
inline bool has_dot() { return modelled("dot"); }
inline bool dot_is_faster() { return has_dot(); }
inline bool has_tiles() { return modelled("tiles"); }

inline Vec dot(Vec sum, Bits a, Bits b) {
  const auto high = [](Bits words) { return (Vec)(words & 0x7f800000 ? words & 0xffff0000 : Bits{}); };
  return sum + high(a) * high(b) + high(a << 16) * high(b << 16);
}

struct Tiles {
  bool claimed;
  float words[8][16][16];
};
inline thread_local Tiles tiles;

inline auto& tile(int index) {
  if (!tiles.claimed) std::abort();  // the CPU would fault
  return tiles.words[index];
}
inline void claim_tiles() { tiles = {true, {}}; }
inline void release_tiles() { tiles = {}; }

template <int kTile>
void load_tile(const float* from, Index stride) {
  for (int row = 0; row < 16; ++row) __builtin_memcpy(tile(kTile)[row], from + row * stride, 64);
}
template <int kTile>
void stream_tile(const float* from, Index stride) {
  load_tile<kTile>(from, stride);
}
template <int kTile>
void clear_tile() {
  __builtin_memset(tile(kTile), 0, sizeof tiles.words[0]);
}
template <int kTile>
void store_tile(float* to, Index stride) {
  for (int row = 0; row < 16; ++row) __builtin_memcpy(to + row * stride, tile(kTile)[row], 64);
}
template <int kSum, int kA, int kB>
void multiply_tiles() {
  for (int m = 0; m < 16; ++m)
    for (int k = 0; k < 16; ++k)
      for (int n = 0; n < 16; n += kLanes)
        store(tile(kSum)[m] + n,
              dot(load(tile(kSum)[m] + n), Bits{} + load_bytes<std::uint32_t>(tile(kA)[m] + k),
                  load_bytes<Bits>(tile(kB)[k] + n)));
}

}  // namespace fastrl::FASTRL_ISA
