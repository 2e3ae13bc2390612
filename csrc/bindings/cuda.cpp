// fastrl._cuda. fastrl/ops/backends/cuda.py is its only caller.
#include <pybind11/pybind11.h>

#include "bindings/view_caster.h"
#include "cuda/kernels.h"

PYBIND11_MODULE(_cuda, module) {
  namespace gpu = fastrl::gpu;
  // A launch blocks when the stream's queue is full.
  const pybind11::call_guard<pybind11::gil_scoped_release> unlocked;
  module.def("obstacle", gpu::obstacle, unlocked);
  module.def("logprobs_forward", gpu::logprobs_forward, unlocked);
  module.def("logprobs_backward", gpu::logprobs_backward, unlocked);
  module.def("gae", gpu::gae, unlocked);
  module.def("policy_loss", gpu::policy_loss, unlocked);
  module.def("value_loss", gpu::value_loss, unlocked);
  module.def("sample", gpu::sample, unlocked);
  module.def("append_kv", gpu::append_kv, unlocked);
  module.def("paged_attention_scratch", gpu::paged_attention_scratch);
  module.def("paged_attention", gpu::paged_attention, unlocked);
}
