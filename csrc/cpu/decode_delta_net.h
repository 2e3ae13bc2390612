// The gated delta net in the engine, over the states of its cache.
#pragma once

#include "cpu/decoder.h"
#include "cpu/tile.h"

namespace fastrl::FASTRL_ISA {

constexpr Index convolved_channels(const DeltaNet& net) {
  return 2 * net.key_heads * net.key_size + net.value_heads * net.value_size;
}

// Inside with_team. Rows of `qkv` hold q, k, v, z, b and a; `convolved` is scratch for the first three.
void run_delta_net(const DeltaNet& net, const Step& step, float eps, Rows qkv, Rows convolved, Rows out);

}  // namespace fastrl::FASTRL_ISA
