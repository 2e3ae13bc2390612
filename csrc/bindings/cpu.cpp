// The Python module fastrl._cpu.
#include <pybind11/pybind11.h>

#include <type_traits>
#include <vector>

#include "bindings/view_caster.h"
#include "cpu/decoder.h"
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

// Fills a struct of decoder.h from a dict. A field that is missing there, or None, stays 0.
struct Reader {
  std::vector<Layer> layers;

  template <class T>
  void read(py::handle source, T& to) {
    if constexpr (std::is_arithmetic_v<T> || std::is_same_v<T, View>) {
      to = source.cast<T>();
    } else if constexpr (std::is_same_v<T, Layers>) {
      for (py::handle layer : source) read(layer, layers.emplace_back());
      to = {layers.data(), Index(layers.size())};
    } else {
      to.fill([&](const char* names, auto&... fields) {
        // Never freed: static destructors run after the interpreter has gone.
        static const py::handle keys = py::str(names).attr("split")(", ").release();
        const py::dict given = source.cast<py::dict>();
        auto key = keys.begin();
        ((read_if_given(PyDict_GetItem(given.ptr(), key->ptr()), fields), ++key), ...);
      });
    }
  }

  template <class T>
  void read_if_given(py::handle source, T& to) {
    if (source && !source.is_none()) read(source, to);
  }
};

template <class T>
struct Filled : T {
  Reader reader;
  explicit Filled(py::dict source) : T{} { reader.read<T>(source, *this); }
};

// It holds bare pointers: the source, and so its tensors, must outlive it.
template <class T>
void bind_struct(py::module_& module, const char* base, const char* name) {
  py::class_<T>(module, base);
  py::class_<Filled<T>, T>(module, name).def(py::init<py::dict>(), py::keep_alive<1, 2>());
}

// Memory that Python can make a tensor of.
struct Block : Scratch {
  Index bytes;
  explicit Block(Index bytes) : Scratch((bytes + 3) / 4), bytes(bytes) {}
};

}  // namespace

PYBIND11_MODULE(_cpu, module) {
  bind_struct<Decoder>(module, "_Decoder", "Decoder");
  bind_struct<Step>(module, "_Step", "Step");

  py::class_<Block>(module, "Block", py::buffer_protocol())
      .def(py::init<Index>())
      .def_buffer(
          [](Block& self) { return py::buffer_info(reinterpret_cast<std::uint8_t*>(self[0]), self.bytes); });

  py::class_<Kernels> kernels(module, "Kernels");
  kernels.def_readonly("name", &Kernels::name);
  kernels.def_readonly("lanes", &Kernels::lanes);
  kernels.def_readonly("panel_width", &Kernels::panel_width);
  kernels.def("bfloat16_instructions", [](const Kernels& self) { return self.bfloat16_instructions(); });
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
  module.def("page_out", [](const View& tensor, Index bytes) { page_out(tensor.data, bytes); });
  module.def("expect_to_fill", [](const View& tensor, Index bytes) { expect_to_fill(tensor.data, bytes); });
}
