// A model and a step as the engine's kernels see them. fastrl/engine/cpu_runner.py fills these from dicts,
// and fastrl/models/spec.py says what the sizes and weights mean. What a layer lacks is absent or 0.
#pragma once

#include "view.h"

// Names the fields for whoever fills the struct.
#define FASTRL_FIELDS(...)           \
  template <class Fill>              \
  void fill(Fill&& with) {           \
    with(#__VA_ARGS__, __VA_ARGS__); \
  }

namespace fastrl {

constexpr Index kPageSize = 16;

// Matrices laid out by pack_weight: one, or one for each expert. Or else a learner's own `weight`.
struct PackedLinear {
  View panels;        // [matrices, panels, depth, panel width, values in a 32-bit word]
  View scales;        // [matrices, panels * panel width], for int8 panels
  View bias;          // [matrices, outputs], or absent
  View weight, a, b;  // as in fastrl/models/working.py, with dense rows
  View kept;          // [slots, outputs], where a learner wants the results
  FASTRL_FIELDS(panels, scales, bias, weight, a, b, kept)
};

// g sigmoid(slope g + cubic g^3) (u + shift), with g at most `limit` and u within that of 0, if it is not 0.
struct Activation {
  float slope, cubic, limit, shift;
  bool interleaved;
  FASTRL_FIELDS(slope, cubic, limit, shift, interleaved)
};

struct Attention {
  View q_norm, k_norm, sinks;
  View rotation;       // [positions, rotated width]
  View cache;          // [pages, kv_heads, 2, kPageSize * padded head size]: keys by channel, values by token
  View attended, lse;  // [slots, width], where a learner wants them
  Index heads, kv_heads, head_size, window;
  float scale;
  bool gated, sliding;  // a sliding layer's pages are those of the window table
  FASTRL_FIELDS(q_norm, k_norm, sinks, rotation, cache, attended, lse, heads, kv_heads, head_size, window,
                scale, gated, sliding)
};

struct DeltaNet {
  View conv;  // [channels, width], with the channels side by side in memory
  View a_log, dt_bias, delta_norm;
  View states;  // [slots, floats]: each value head's matrix, then the convolution's last inputs
  Index key_heads, value_heads, key_size, value_size;
  FASTRL_FIELDS(conv, a_log, dt_bias, delta_norm, states, key_heads, value_heads, key_size, value_size)
};

struct Experts {
  PackedLinear router, experts_gate_up, experts_down, shared_gate;
  View mixture;  // [slots, hidden], where a learner wants the block's results
  View chosen;   // int32 [slots, top_k], likewise
  Index count, top_k, inner;
  bool renormalized;
  FASTRL_FIELDS(router, experts_gate_up, experts_down, shared_gate, mixture, chosen, count, top_k, inner,
                renormalized)
};

struct Layer {
  View attention_norm, attention_out_norm, mlp_norm, mlp_out_norm;
  PackedLinear qkv, output, gate_up, down;
  Index qkv_width, mixed_width;  // what the mixer reads and writes
  Index inner;                   // of the dense part, or of the shared expert
  Activation activation;
  Attention attention;
  DeltaNet delta_net;
  Experts experts;
  FASTRL_FIELDS(attention_norm, attention_out_norm, mlp_norm, mlp_out_norm, qkv, output, gate_up, down,
                qkv_width, mixed_width, inner, activation, attention, delta_net, experts)
};

struct Layers {
  const Layer* data;
  Index count;

  // Always inlined, or the linker could give one instruction set's copy to another.
  template <class Size>
  __attribute__((always_inline)) Index largest(Size size) const {
    Index most = 0;
    for (Index i = 0; i < count; ++i) most = size(data[i]) > most ? size(data[i]) : most;
    return most;
  }
};

struct Decoder {
  PackedLinear embedding, head;
  View final_norm;
  Layers layers;
  Index vocab, hidden;
  float eps, embedding_scale, residual_scale, logit_scale, logit_cap;
  bool in_bfloat16;  // whether the products by a learner's matrices may round their inputs to it
  FASTRL_FIELDS(embedding, head, final_norm, layers, vocab, hidden, eps, embedding_scale, residual_scale,
                logit_scale, logit_cap, in_bfloat16)
};

// The work of one engine step: a row per token to compute, and a draw per token to sample.
struct Step {
  View tokens, positions, sequences, page_table, window_table;  // int32
  View runs;                                                    // int32 [sequences, 5]: each is a Run
  View draw_rows, settings, seeds, counters;
  View routing;  // int32 [rows, expert layers, top k], which the step fills
  View slots;    // int32: where each row's results are kept, or -1
  FASTRL_FIELDS(tokens, positions, sequences, page_table, window_table, runs, draw_rows, settings, seeds,
                counters, routing, slots)
};

// The rows of one sequence, and its recurrent state. After `snapshot_rows`, if not 0, that is copied.
struct Run {
  std::int32_t first, rows, state, snapshot_rows, snapshot;
};

}  // namespace fastrl
