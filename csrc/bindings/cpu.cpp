// The Python module fastrl._cpu.
#include <pybind11/pybind11.h>

#include "bindings/view_caster.h"
#include "cpu/kernels.h"
#include "cpu/scratch.h"

namespace py = pybind11;
using namespace fastrl;

namespace {

template <class... Args>
void bind(py::class_<Kernels>& type, const char* name, void (*Kernels::*kernel)(int, Args...)) {
  type.def(
      name, [kernel](const Kernels& self, int threads, Args... args) { (self.*kernel)(threads, args...); },
      py::call_guard<py::gil_scoped_release>());
}

// Reads the attributes of a Python object into the fields of a struct.
struct Attribute {
  py::object value;
  operator View() const { return value.cast<View>(); }
  operator Index() const { return value.cast<Index>(); }
  operator float() const { return value.cast<float>(); }
  operator PackedLinear() const { return {(*this)["panels"], (*this)["scales"], (*this)["bias"]}; }
  Attribute operator[](const char* name) const { return {value.attr(name)}; }
};

Decoder to_decoder(py::object source) {
  const Attribute a{source};
  return {a["embedding"],      a["qkv"],       a["output"], a["gate_up"], a["down"],         a["head"],
          a["attention_norm"], a["mlp_norm"],  a["q_norm"], a["k_norm"],  a["final_norm"],   a["rotation"],
          a["windows"],        a["cache"],     a["vocab"],  a["hidden"],  a["intermediate"], a["heads"],
          a["kv_heads"],       a["head_size"], a["eps"]};
}

Step to_step(py::object source) {
  const Attribute a{source};
  return {a["tokens"],    a["positions"], a["sequences"], a["page_table"],
          a["draw_rows"], a["settings"],  a["seeds"],     a["counters"]};
}

}  // namespace

PYBIND11_MODULE(_cpu, module) {
  // These two hold bare pointers: the source, and so its tensors, must outlive them.
  py::class_<Decoder>(module, "Decoder").def(py::init(&to_decoder), py::keep_alive<1, 2>());
  py::class_<Step>(module, "Step").def(py::init(&to_step), py::keep_alive<1, 2>());

  py::class_<Kernels> kernels(module, "Kernels");
  kernels.def_readonly("name", &Kernels::name);
  kernels.def_readonly("lanes", &Kernels::lanes);
  kernels.def_readonly("panel_width", &Kernels::panel_width);
#define FASTRL_BIND(kernel, ...) bind(kernels, #kernel, &Kernels::kernel);
  FASTRL_KERNELS(FASTRL_BIND)

  py::list supported;
  for (auto build = supported_kernels(); *build; ++build)
    supported.append(py::cast(*build, py::return_value_policy::reference));
  module.attr("supported") = supported;
#ifdef _OPENMP
  module.attr("threaded") = true;
#else
  module.attr("threaded") = false;
#endif
  module.def("keep_freed_memory", &keep_freed_memory);
  module.def("return_freed_memory", &return_freed_memory);
  module.def("expect_to_fill", [](const View& tensor, Index bytes) { expect_to_fill(tensor.data, bytes); });
}
