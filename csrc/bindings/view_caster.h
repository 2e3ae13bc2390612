// Lets a bound function take a torch tensor, or None, as a View, without linking libtorch.
#pragma once

#include <pybind11/pybind11.h>

#include <string>
#include <utility>
#include <vector>

#include "view.h"

namespace pybind11::detail {

template <>
struct type_caster<fastrl::View> {
  PYBIND11_TYPE_CASTER(fastrl::View, const_name("torch.Tensor | None"));

  bool load(handle tensor, bool) {
    value = {};
    if (tensor.is_none()) return true;
    // Never freed: static destructors run after the interpreter has gone.
    static const handle data_ptr = intern("data_ptr"), dtype = intern("dtype"), shape = intern("shape"),
                        stride = intern("stride");
    const tuple sizes = tensor.attr(shape), strides = tensor.attr(stride)();
    if (sizes.size() > fastrl::View::kMaxRank) throw value_error("a kernel got a tensor of too high a rank");
    value.data = reinterpret_cast<void*>(tensor.attr(data_ptr)().cast<std::uintptr_t>());
    value.dtype = to_dtype(tensor.attr(dtype));
    bool empty = false;
    for (size_t i = 0; i < sizes.size(); ++i) {
      value.size[i] = sizes[i].cast<fastrl::Index>();
      value.stride[i] = strides[i].cast<fastrl::Index>();
      empty |= value.size[i] == 0;
    }
    if (!value.data && !empty) throw value_error("a kernel got a tensor that has no memory behind it");
    return true;
  }

 private:
  static handle intern(const char* name) { return PyUnicode_InternFromString(name); }

  static fastrl::DType to_dtype(const object& dtype) {
    using fastrl::DType;
    static std::vector<std::pair<PyObject*, DType>>
        seen;  // torch's dtypes are singletons; the GIL guards this
    for (const auto& [key, known] : seen)
      if (key == dtype.ptr()) return known;
    const std::string name = str(dtype);
    const std::pair<const char*, DType> names[] = {
        {"torch.float32", DType::kFloat32}, {"torch.bfloat16", DType::kBFloat16},
        {"torch.float16", DType::kFloat16}, {"torch.int64", DType::kInt64},
        {"torch.int32", DType::kInt32},     {"torch.int8", DType::kInt8},
        {"torch.bool", DType::kBool}};
    for (const auto& [key, known] : names)
      if (name == key) return seen.emplace_back(dtype.ptr(), known).second;
    throw type_error("kernels do not take " + name);
  }
};

}  // namespace pybind11::detail
