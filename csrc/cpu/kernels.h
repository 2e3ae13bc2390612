// The CPU kernels. fastrl/ops/backends/interface.py and fastrl/reference define their arguments and results.
#pragma once

#include "view.h"

namespace fastrl {

using In = const View&;
using Out = const View&;

struct Decoder;  // these two are in decoder.h
struct Step;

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
  X(narrow, In weight, Out out, In table, Index start, float scale)                                           \
  X(add_norm_forward, In x, In delta, In weight, Out stream, Out normed, float eps)                           \
  X(add_norm_backward, In stream, In weight, In grad_normed, In grad_stream, Out grad_x, Out grad_delta,      \
    Out normed, Out grad_weight, float eps)                                                                   \
  X(norm_rope_forward, In qkv, In rotation, In q_norm, In k_norm, Out out, Index heads, float eps)            \
  X(norm_rope_backward, In qkv, In rotation, In q_norm, In k_norm, Out grad, Out grad_norms, Index heads,     \
    float eps)                                                                                                \
  X(swiglu_forward, In gate_up, Out y, float slope, float cubic, float limit, float shift, bool interleaved)  \
  X(swiglu_backward, In gate_up, In grad_y, Out grad, Out y, float slope, float cubic, float limit,           \
    float shift, bool interleaved)                                                                            \
  X(grouped_product, In x, In x_order, In weight, In starts, Out y, In y_order, bool accumulate)              \
  X(grouped_gradient, In a, In a_order, In b, In b_order, In starts, Out out, bool accumulate)                \
  X(tree_conv_forward, In x, In weight, In ancestors, Out y)                                                  \
  X(tree_conv_backward, In x, In weight, In ancestors, In forks, Out grad_y, Out grad_x, Out grad_weight)     \
  X(delta_rule_forward, In mixed, In beta, In decay, In chunks, In roots, Out out, Index key_heads)           \
  X(delta_rule_backward, In mixed, In beta, In decay, In chunks, In roots, In grad_out, Out grad_mixed,       \
    Out grad_beta, Out grad_decay, Index key_heads)                                                           \
  X(gated_norm_forward, In x, In gate, In weight, Out y, float eps)                                           \
  X(gated_norm_backward, In x, In gate, In weight, In grad_y, Out grad_x, Out grad_gate, Out y,               \
    Out grad_weight, float eps)                                                                               \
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
  const char* (*bfloat16_instructions)();
#define FASTRL_FIELD(kernel, ...) void (*kernel)(int threads, __VA_ARGS__);
  FASTRL_KERNELS(FASTRL_FIELD)
#undef FASTRL_FIELD
};

// The builds that this CPU can run, slowest first, then null.
const Kernels* const* supported_kernels();

#ifdef FASTRL_ISA
namespace FASTRL_ISA {
// The name of those that multiply bfloat16 on this CPU. Where it is empty, bfloat16 is widened.
const char* bfloat16_instructions();
#define FASTRL_DECLARE(kernel, ...) void kernel(int threads, __VA_ARGS__);
FASTRL_KERNELS(FASTRL_DECLARE)
#undef FASTRL_DECLARE
}  // namespace FASTRL_ISA
#endif

}  // namespace fastrl
