// The CUDA kernels as the host sees them. fastrl/ops/backends/interface.py describes the arguments.
// Each call queues work on `stream`, which belongs to the current device, and returns without waiting.
#pragma once

#include <cstdint>
#include <string>

#include "view.h"

namespace fastrl::gpu {

using Stream = std::uintptr_t;

// Why the kernels cannot run on the current device; empty if they can.
std::string obstacle();

void logprobs_forward(Stream stream, const View& logits, const View& tokens, const View& logp,
                      const View& entropy, const View& stats, double scale, double softcap,
                      bool with_entropy);

// `logits` are the columns from `first_token` on, out of `vocab`. If they are float32, `grad` may be
// narrower.
void logprobs_backward(Stream stream, const View& logits, const View& tokens, const View& entropy,
                       const View& stats, const View& grad_logp, const View& grad_entropy, const View& grad,
                       double scale, double softcap, Index first_token, Index vocab);

void gae(Stream stream, const View& rewards, const View& values, const View& mask, const View& dones,
         const View& bootstrap, const View& advantages, const View& returns, double gamma, double lam);

void policy_loss(Stream stream, const View& logp, const View& old_logp, const View& advantages,
                 const View& ref_logp, const View& weights, const View& mask, const View& loss,
                 const View& counts, const View& grad, double clip_low, double clip_high, double dual_clip,
                 double kl_coef, int kl_estimator, bool sequence_ratio);

void value_loss(Stream stream, const View& values, const View& old_values, const View& returns,
                const View& mask, const View& loss, const View& counts, const View& grad, double clip);

void sample(Stream stream, const View& logits, const View& settings, const View& seeds, const View& counters,
            const View& tokens, const View& logp);

void append_kv(Stream stream, const View& qkv, const View& rotation, const View& positions, const View& slots,
               const View& q_norm, const View& k_norm, const View& keys, const View& values, const View& q,
               double eps);

// How many floats `paged_attention` needs as `scratch`.
Index paged_attention_scratch(const View& q, const View& keys, const View& page_table, const View& groups);

void paged_attention(Stream stream, const View& q, const View& keys, const View& values,
                     const View& page_table, const View& sequences, const View& positions,
                     const View& shared_pages, const View& groups, const View& out, const View& scratch,
                     Index window, double scale, const View& sinks);

}  // namespace fastrl::gpu
