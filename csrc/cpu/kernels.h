// The CPU kernels. fastrl/ops/backends/interface.py and fastrl/reference define their arguments and results.
#pragma once

#include "view.h"

namespace fastrl {

using In = const View&;
using Out = const View&;

// A matrix laid out by pack_weight, with a leading axis of layers.
struct PackedLinear {
  View panels;  // [layers, panels, depth, panel width, values in a 32-bit word]
  View scales;  // [layers, panels * panel width], for int8 panels
  View bias;    // [layers, outputs], or absent
};

// A Llama-like model and its cache. fastrl/engine/cpu_runner.py fills both of these.
struct Decoder {
  PackedLinear embedding, qkv, output, gate_up, down, head;
  View attention_norm, mlp_norm, q_norm, k_norm;  // [layers, width]
  View final_norm, rotation, windows;
  View cache;  // [pages, layers, kv_heads, 2, kPageSize * padded head size]: keys by channel, values by token
  Index vocab, hidden, intermediate, heads, kv_heads, head_size;
  float eps;
};

// The work of one engine step: a row per token to compute, and a draw per token to sample.
struct Step {
  View tokens, positions, sequences, page_table;  // int32
  View draw_rows, settings, seeds, counters;
};

constexpr Index kPageSize = 16;

// clang-format off
#define FASTRL_KERNELS(X)                                                                                     \
  X(logprobs_forward, In logits, In tokens, Out logp, Out entropy, Out stats, float scale, float softcap,     \
    bool with_entropy)                                                                                        \
  X(logprobs_backward, In logits, In tokens, In entropy, In stats, In grad_logp, In grad_entropy, Out grad,   \
    float scale, float softcap)                                                                               \
  X(linear_logprobs_forward, In hidden, In weight, In bias, In tokens, Out logp, Out entropy, Out stats,      \
    float scale, float softcap, bool with_entropy)                                                            \
  X(linear_logprobs_backward, In hidden, In weight, In bias, In tokens, In entropy, In stats, In grad_logp,   \
    In grad_entropy, Out grad_hidden, Out grad_weight, Out grad_bias, float scale, float softcap)             \
  X(gae, In rewards, In values, In mask, In dones, In bootstrap, Out advantages, Out returns, double gamma,   \
    double lam)                                                                                               \
  X(policy_loss, In logp, In old_logp, In advantages, In ref_logp, In weights, In mask, Out loss, Out counts, \
    Out grad, float clip_low, float clip_high, float dual_clip, float kl_coef, int kl_estimator,              \
    bool sequence_ratio)                                                                                      \
  X(value_loss, In values, In old_values, In returns, In mask, Out loss, Out counts, Out grad, float clip)    \
  X(sample, In logits, In settings, In seeds, In counters, Out tokens, Out logp)                              \
  X(matmul, In a, In b, In addend, Out c)                                                                     \
  X(rms_norm_forward, In x, In weight, Out y, float eps)                                                      \
  X(rms_norm_backward, In x, In weight, In grad_y, In addend, Out grad_x, Out grad_weight, float eps)         \
  X(swiglu_forward, In gate_up, Out y)                                                                        \
  X(swiglu_backward, In gate_up, In grad_y, Out grad)                                                         \
  X(rope, In x, In rotation, Out y, bool inverse)                                                             \
  X(tree_attention_forward, In q, In k, In v, In positions, In subtree_end, Out out, Out lse, Index window)   \
  X(tree_attention_backward, In q, In k, In v, In positions, In subtree_end, In out, In lse, In grad_out,     \
    Out grad_q, Out grad_k, Out grad_v, Index window)                                                         \
  X(pack_weight, In words, Out panels)                                                                        \
  X(quantize_weight, In matrix, Out words, Out scales)                                                        \
  X(decode, const Decoder& model, const Step& step, Out logits, Out tokens, Out logp)
// clang-format on

// One instruction set's build of them all.
struct Kernels {
  const char* name;
  int lanes, panel_width;
#define FASTRL_FIELD(kernel, ...) void (*kernel)(int threads, __VA_ARGS__);
  FASTRL_KERNELS(FASTRL_FIELD)
#undef FASTRL_FIELD
};

// The builds that this CPU can run, slowest first, then null.
const Kernels* const* supported_kernels();

#ifdef FASTRL_ISA
namespace FASTRL_ISA {
#define FASTRL_DECLARE(kernel, ...) void kernel(int threads, __VA_ARGS__);
FASTRL_KERNELS(FASTRL_DECLARE)
#undef FASTRL_DECLARE
}  // namespace FASTRL_ISA
#endif

}  // namespace fastrl
